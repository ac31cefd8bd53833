"""In a child: reads a feed whole, from a file or page by page from a URL. The service keeps the deadline."""

import os
from collections import defaultdict
from contextlib import closing
from datetime import UTC, datetime

import httpx

from gridmanager import __version__
from gridmanager.core.failures import CallError, Cause, Failure, clipped
from gridmanager.drivers.trust import trusting
from gridmanager.feeds.formats import BrokenFeedError, parse
from gridmanager.feeds.requests import Entry, ReadFeed, Reading

LARGEST_FEED = 2**25  # Bytes in all of its pages. Topology's, with every past downtime, has a tenth of that.
MOST_PAGES = 200
MOST_ENTRIES = 10_000
MOST_FOR_A_HOST = 50  # Each job at a site is checked against all of its drains.
MOST_REDIRECTS = 5
_TOO_LARGE = f"it is larger than {LARGEST_FEED >> 20} MiB"
_GOCDB_PERIODS = ("ongoing_only", "startdate", "enddate", "windowstart", "windowend", "all_lastmonth")


def read(request: ReadFeed) -> Reading:
    try:
        reading = _read_file(request) if os.path.isabs(request.source) else _read_url(request)
        reading.entries = _most_pressing(reading.entries, request.now)
        if len(reading.entries) + len(reading.unreadable) > MOST_ENTRIES:
            raise BrokenFeedError(f"it has more than {MOST_ENTRIES:,} current and coming downtimes of CEs")
    except MemoryError:
        reason = _TOO_LARGE
    except OSError as error:
        reason = error.strerror or str(error)
    except (BrokenFeedError, httpx.HTTPError, httpx.InvalidURL, UnicodeError) as error:
        reason = str(error) or type(error).__name__
    else:
        return reading
    raise CallError(Failure(Cause.REJECTED, clipped(reason)))


def _most_pressing(entries: list[Entry], now: float) -> list[Entry]:
    """Each host keeps its outages first, and of those the soonest. The others come in at a later reading."""
    entries, by_host = list(dict.fromkeys(entries)), defaultdict(list)
    for entry in sorted(entries, key=lambda each: (each.severity != "outage", max(each.start, now), -each.until)):
        by_host[entry.host].append(entry)
    kept = {entry for its_own in by_host.values() for entry in its_own[:MOST_FOR_A_HOST]}
    return [entry for entry in entries if entry in kept]


def _read_file(request: ReadFeed) -> Reading:
    if os.path.exists(request.source) and not os.path.isfile(request.source):
        raise BrokenFeedError("it is not a regular file")
    with open(request.source, "rb") as file:
        data = file.read(LARGEST_FEED + 1)
    if len(data) > LARGEST_FEED:
        raise BrokenFeedError(_TOO_LARGE)
    page = parse(request.format, data, request.now)
    if page.next_link and page.is_full:
        raise BrokenFeedError("it is only one page of several")
    return page.reading


def _read_url(request: ReadFeed) -> Reading:
    url, whole, room = _first_page(request), Reading(), LARGEST_FEED
    headers, asked = {"User-Agent": f"gridmanager/{__version__}"}, set[httpx.URL]()
    with httpx.Client(verify=trusting(), headers=headers, timeout=None) as client:
        while len(asked) < MOST_PAGES:
            asked.add(url)
            data = _get(client, url, room)
            room -= len(data)
            page = parse(request.format, data, request.now)
            whole.entries += page.reading.entries
            whole.unreadable |= page.reading.unreadable
            if not page.next_link:
                return whole
            # The link says which page. It doesn't choose whom we call.
            url = url.copy_merge_params(httpx.URL(page.next_link).params)
            if url in asked:
                if page.is_full:
                    raise BrokenFeedError("its pages go round in a circle")
                return whole
    raise BrokenFeedError(f"it has more than {MOST_PAGES} pages")


def _first_page(request: ReadFeed) -> httpx.URL:
    """Unless it is given a period, GOCDB sends every downtime that it has ever had."""
    url = httpx.URL(request.source)
    if url.params.get("method", "").startswith("get_downtime") and not any(map(url.params.get, _GOCDB_PERIODS)):
        return url.copy_add_param("windowstart", f"{datetime.fromtimestamp(request.now - 86400, UTC):%Y-%m-%d}")
    return url


def _get(client: httpx.Client, url: httpx.URL, room: int) -> bytes:
    request = client.build_request("GET", url)
    for _ in range(MOST_REDIRECTS + 1):
        with closing(client.send(request, stream=True)) as response:
            if response.next_request is None:
                return _body(response, room)
            request = response.next_request
        if request.url.host != url.host or request.url.scheme not in (url.scheme, "https"):
            elsewhere = f"{request.url.scheme}://{request.url.host}"
            raise BrokenFeedError(f"it redirects to {elsewhere}; if it has moved there, change its source")
    raise BrokenFeedError("it redirects without end")


def _body(response: httpx.Response, room: int) -> bytes:
    if response.status_code != httpx.codes.OK:
        raise BrokenFeedError(f"the server answers {response.status_code} {response.reason_phrase}")
    data = bytearray()
    for chunk in response.iter_bytes():
        data += chunk
        if len(data) > room:
            raise BrokenFeedError(_TOO_LARGE)
    return bytes(data)
