"""The XML of the two feeds."""

import re
from collections.abc import Callable, Iterable, Iterator
from datetime import datetime
from typing import NamedTuple
from xml.etree.ElementTree import Element

from defusedxml import DefusedXmlException, ElementTree

from gridmanager.core.failures import clipped
from gridmanager.feeds.requests import Entry, Format, Reading

LATEST = 2**36  # Seconds since the epoch. Some write the year 9999 for "until further notice".
_CE_SERVICES = frozenset({"ce", "arc-ce", "org.opensciencegrid.htcondorce"})
_HOST = re.compile(r"[a-z0-9_][a-z0-9_.-]{0,252}")
_HTML = re.compile(rb"<(!doctype\s+)?html\b", re.IGNORECASE)
_TOPOLOGY_SECTIONS = ("PastDowntimes", "CurrentDowntimes", "FutureDowntimes")


class BrokenFeedError(Exception):
    """The message says what is wrong with it."""


class Page(NamedTuple):
    """`next_link` leads on from every page of GOCDB's that isn't empty. Only one that `is_full` need have a next."""

    reading: Reading
    next_link: str | None = None
    is_full: bool = False


class _Record(NamedTuple):
    """Its texts as the feed has them. A service is a host and a type."""

    id: str
    services: list[tuple[str, str]]
    start: str
    end: str
    severity: str
    description: str


def parse(format: Format, data: bytes, now: float) -> Page:
    """Takes the downtimes of CEs that are not over. Raises BrokenFeedError."""
    if format == "topology":
        return Page(_read(_topology(_root(data, "Downtimes", _TOPOLOGY_SECTIONS)), _topology_time, now))
    root = _root(data, "results", ("meta", "DOWNTIME"))
    link = root.find("meta/link[@rel='next']") if root.find("DOWNTIME") is not None else None
    is_full = _text(root, "meta/count") == _text(root, "meta/max_page_size")
    return Page(_read(_gocdb(root), int, now), None if link is None else link.get("href"), is_full)


def _root(data: bytes, tag: str, children: tuple[str, ...]) -> Element:
    """Well-formed XML of another kind must not pass for a feed with no downtimes."""
    if _HTML.search(data[:200]):
        raise BrokenFeedError("it is an HTML page, not the feed")
    try:
        root = ElementTree.fromstring(data, forbid_dtd=True)
    except DefusedXmlException:
        raise BrokenFeedError("it has a document type declaration, which no feed needs") from None
    except (ElementTree.ParseError, ValueError, LookupError) as error:
        raise BrokenFeedError(f"it is not XML, or is cut short: {error}") from None
    if root.tag.lower() == "error":
        raise BrokenFeedError(f"it is an error message: {_text(root, '.')}")
    if root.tag != tag:
        raise BrokenFeedError(f"it begins with <{root.tag}>, not <{tag}>; check the feed's source and format")
    if strange := next((each.tag for each in root if each.tag not in children), None):
        raise BrokenFeedError(f"it lists <{strange}>, not downtimes; check the feed's source")
    return root


def _text(element: Element, path: str) -> str:
    return " ".join(element.findtext(path, "")[:2000].split())


def _topology(root: Element) -> Iterator[_Record]:
    """A downtime's times count, and not its section: a copy of the feed may be days old."""
    for each in root.iterfind("*/*"):
        host = _text(each, "ResourceFQDN")
        services = [(host, _text(service, "Name")) for service in each.iterfind("Services/Service")]
        texts = (_text(each, name) for name in ("StartTime", "EndTime", "Severity", "Description"))
        yield _Record(_text(each, "ID"), services, *texts)


def _topology_time(text: str) -> float:
    """The clock has 24 hours, although AM or PM follows it."""
    plain = re.sub(r" [AP]M\b", "", text).replace("UTC", "+0000")
    return datetime.strptime(plain, "%b %d, %Y %H:%M %z").timestamp()


def _gocdb(root: Element) -> Iterator[_Record]:
    for each in root.iterfind("DOWNTIME"):
        nested = each.findall("SERVICES/SERVICE")
        services = [(_text(service, "HOSTNAME"), _text(service, "SERVICE_TYPE")) for service in nested or [each]]
        texts = (_text(each, name) for name in ("START_DATE", "END_DATE", "SEVERITY", "DESCRIPTION"))
        yield _Record(each.get("ID", "").strip(), services, *texts)


def _read(records: Iterable[_Record], read_time: Callable[[str], float], now: float) -> Reading:
    reading = Reading()
    for record in records:
        record = record._replace(id=clipped(record.id[:40]))
        try:
            reading.entries += _entries(record, read_time, now)
        except ValueError as error:
            reading.unreadable[record.id] = clipped(str(error))
    return reading


def _entries(record: _Record, read_time: Callable[[str], float], now: float) -> list[Entry]:
    def moment(name: str, text: str) -> float:
        try:
            return min(max(read_time(text), 1), LATEST)
        except (ValueError, OverflowError):
            raise ValueError(f"its {name}, {text[:40]!r}, is not a time") from None

    hosts = [host.lower().removesuffix(".") for host, kind in record.services if kind.lower() in _CE_SERVICES]
    names_services = any(kind for _, kind in record.services)
    if (names_services and not hosts) or (until := moment("end", record.end)) <= now:
        return []
    needed = {"id": record.id, "service": names_services, "host": all(hosts), "severity": record.severity}
    if lacking := next((name for name, value in needed.items() if not value), None):
        raise ValueError(f"it has no {lacking}")
    if (start := moment("start", record.start)) > until:
        raise ValueError("it ends before it begins")
    severity, description = clipped(record.severity[:40].lower()), clipped(record.description)
    # What is no host name, such as `*`, is the name of no site of ours.
    return [Entry(record.id, host, start, until, severity, description) for host in hosts if _HOST.fullmatch(host)]
