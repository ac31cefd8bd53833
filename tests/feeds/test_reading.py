"""What a feed says, and all the ways in which it may be no feed."""

import gzip
import itertools
import os
import ssl
from datetime import UTC, datetime
from urllib.parse import parse_qs, urlsplit

import pytest

from gridmanager.core.failures import CallError
from gridmanager.feeds import fetch
from gridmanager.feeds.formats import LATEST, parse
from gridmanager.feeds.requests import Entry, ReadFeed
from gridmanager_sandbox.certificates import Authority
from tests.harness.feeds import HOUR, feed_server, gocdb, gocdb_record, topology, topology_record

NOW = int(datetime(2031, 3, 2, 12, tzinfo=UTC).timestamp())
SPAN = NOW - HOUR, NOW + HOUR
GOOD = topology(topology_record(1, "ce.example.org", *SPAN))
HOSTILE = "[red]$(id)\u009b2J\u202e\nerror forged"


def read(source, format="topology"):
    return fetch.read(ReadFeed(format, str(source), NOW))


def complaint(source, format="topology"):
    with pytest.raises(CallError) as caught:
        read(source, format)
    return caught.value.failure.reason


@pytest.mark.parametrize(
    ("written", "hour"), [("15:00 PM UTC", 15), ("12:00 PM UTC", 12), ("00:00 AM UTC", 0), ("03:00 -0500", 8)]
)
def test_topologys_clock_has_24_hours(written, hour):
    page = parse("topology", topology(topology_record(1, "ce", f"Mar 02, 2031 {written}", NOW + 9 * HOUR)), NOW)
    assert page.reading.entries[0].start == NOW + (hour - 12) * HOUR


def test_only_the_ces_of_topology_that_are_not_over_are_taken():
    feed = topology(
        topology_record(1, "CE.Example.org.", *SPAN, services=("Squid", "CE")),
        topology_record(2, "slow.example.org", *SPAN, "Intermittent Outage", description=HOSTILE),
        topology_record(3, "ever.example.org", NOW, "Dec 31, 9999 23:59 PM UTC"),
        topology_record(4, "squid.example.org", *SPAN, services=("Squid",)),
        topology_record(5, "over.example.org", "long ago", NOW),
        *(topology_record(6, host, *SPAN) for host in ("*", "ce?.example.org", "condor ce cm")),
    )
    reading = parse("topology", feed, NOW).reading
    assert not reading.unreadable
    assert reading.entries == [
        Entry("1", "ce.example.org", *SPAN, "outage", "new disks"),
        Entry("2", "slow.example.org", *SPAN, "intermittent outage", r"[red]$(id)\x9b2J\u202e error forged"),
        Entry("3", "ever.example.org", NOW, LATEST, "outage", "new disks"),
    ]


def test_gocdb_repeats_an_id_for_each_service_or_nests_them():
    services = [("a", "ARC-CE"), ("b", "org.opensciencegrid.htcondorce"), ("c", "SRM")]
    repeated = gocdb(*(gocdb_record(7, host, *SPAN, "WARNING", kind) for host, kind in services))
    inner = "".join(f"<SERVICE><HOSTNAME>{h}</HOSTNAME><SERVICE_TYPE>{k}</SERVICE_TYPE></SERVICE>" for h, k in services)
    times = f"<START_DATE>{SPAN[0]}</START_DATE><END_DATE>{SPAN[1]}</END_DATE>"
    nested = gocdb(f'<DOWNTIME ID="7"><SEVERITY>WARNING</SEVERITY>{times}<SERVICES>{inner}</SERVICES></DOWNTIME>')
    for feed in (repeated, nested):
        assert parse("gocdb", feed, NOW).reading.entries == [Entry("7", host, *SPAN, "warning", "") for host in "ab"]


@pytest.mark.parametrize(
    ("record", "unreadable"),
    [
        (gocdb_record(2, "ce", NOW, "nan"), {"2": "its end, 'nan', is not a time"}),
        (gocdb_record(2, "ce", NOW + 9, NOW + 1), {"2": "it ends before it begins"}),
        (gocdb_record(2, "", *SPAN), {"2": "it has no host"}),
        (gocdb_record(2, "ce", *SPAN, service=""), {"2": "it has no service"}),
        (gocdb_record(2, "ce", *SPAN, severity=""), {"2": "it has no severity"}),
        (gocdb_record("", "ce", *SPAN), {"": "it has no id"}),
    ],
)
def test_a_bad_record_is_named_and_spoils_no_other(record, unreadable):
    reading = parse("gocdb", gocdb(record, gocdb_record(1, "ce", *SPAN)), NOW).reading
    assert ([each.id for each in reading.entries], reading.unreadable) == (["1"], unreadable)


NO_FEEDS = {
    "empty": (b"", "is not XML, or is cut short"),
    "cut short": (GOOD[:-5], "is not XML, or is cut short"),
    "an error page": (b"<!DOCTYPE html><html><body>Back soon</body></html>", "an HTML page"),
    "an error in XML": (b"<error>No such method</error>", "an error message: No such method"),
    "the other format": (gocdb(), "<results>, not <Downtimes>"),
    "other things": (b"<Downtimes><Site/></Downtimes>", "lists <Site>"),
    "entities": (b'<!DOCTYPE d [<!ENTITY a "b">]><Downtimes>&a;</Downtimes>', "document type declaration"),
    "an unknown encoding": (b'<?xml version="1.0" encoding="odd"?><Downtimes/>', "is not XML"),
    "too many": (
        topology(*(topology_record(1, f"ce{n}", *SPAN) for n in range(11))),
        "more than 10 current and coming",
    ),
    "huge": (GOOD + b" " * 2**20, "is larger than"),
}


@pytest.mark.parametrize(("body", "reason"), NO_FEEDS.values(), ids=NO_FEEDS)
def test_what_is_no_feed_is_not_an_empty_one(tmp_path, monkeypatch, body, reason):
    monkeypatch.setattr(fetch, "LARGEST_FEED", 2**20)
    monkeypatch.setattr(fetch, "MOST_ENTRIES", 10)
    (tmp_path / "feed").write_bytes(body)
    with feed_server(body) as server:
        assert reason in complaint(server.url)
    assert reason in complaint(tmp_path / "feed")


BAD_REPLIES = {
    "an error with a good body": ((503, {}, [GOOD]), "answers 503 Service Unavailable"),
    "less than promised": ((200, {"Content-Length": str(len(GOOD) + 1)}, [GOOD]), "without sending complete message"),
    "endless": ((200, {}, itertools.repeat(b" " * 2**16)), "larger than 32 MiB"),
    "huge once unpacked": ((200, {"Content-Encoding": "gzip"}, [gzip.compress(b" " * 2**26, 1)]), "larger than 32 MiB"),
    "a circle": ((302, {"Location": "/feed"}, []), "redirects without end"),
}


@pytest.mark.parametrize(("reply", "reason"), BAD_REPLIES.values(), ids=BAD_REPLIES)
def test_a_bad_reply(reply, reason):
    with feed_server(reply) as server:
        assert reason in complaint(server.url)


def test_one_hosts_flood_of_downtimes_costs_no_outage_that_matters_now(tmp_path, monkeypatch):
    monkeypatch.setattr(fetch, "MOST_ENTRIES", 100)
    lesser = [topology_record(n, "loud", *SPAN, "Severe") for n in range(200)]
    coming = [topology_record(n, "loud", NOW + n * HOUR, NOW + 999 * HOUR) for n in range(400, 200, -1)]
    present = [topology_record("now", host, *SPAN) for host in ("loud", "quiet")]
    (tmp_path / "feed").write_bytes(topology(*lesser, *coming, *present))
    found = [(each.host, each.id) for each in read(tmp_path / "feed").entries]
    assert len(found) == fetch.MOST_FOR_A_HOST + 1
    assert {("loud", "now"), ("quiet", "now"), ("loud", "201")} < set(found)


def test_a_file_that_is_absent_or_a_pipe(tmp_path):
    assert complaint(tmp_path / "feed") == "No such file or directory"
    os.mkfifo(tmp_path / "feed")
    assert complaint(tmp_path / "feed") == "it is not a regular file"


def test_a_redirect_is_followed_only_on_the_same_host():
    with feed_server(lambda path: GOOD if path == "/new" else (301, {"Location": "/new"}, [])) as server:
        assert len(read(server.url).entries) == 1
        with feed_server(GOOD) as other:
            server.reply = (302, {"Location": other.url.replace("127.0.0.1", "localhost")}, [])
            assert "redirects to http://localhost" in complaint(server.url)
            assert not other.asked


def test_a_servers_certificate_must_be_trusted_and_may_be_a_grid_authoritys(tmp_path, monkeypatch):
    authority, tls = Authority(), ssl.SSLContext(ssl.PROTOCOL_TLS_SERVER)
    (tmp_path / "host.pem").write_bytes(authority.host())
    tls.load_cert_chain(tmp_path / "host.pem")
    monkeypatch.setenv("X509_CERT_DIR", str(tmp_path))
    with feed_server(GOOD, tls) as server:
        assert "certificate verify failed" in complaint(server.url)
        (tmp_path / authority.file_name).write_bytes(authority.certificate)
        assert len(read(server.url).entries) == 1


def paged(pages, link):
    def reply(path):
        number = int(parse_qs(urlsplit(path).query).get("next_cursor", [0])[0])
        records = [gocdb_record(number, f"ce{number}", *SPAN)] if number < pages else []
        return gocdb(*records, next_link=f"{link}?next_cursor={number + 1}")

    return reply


def test_gocdb_is_asked_from_yesterday_on_and_page_by_page_whatever_host_its_links_name():
    with feed_server() as other, feed_server(paged(3, other.url)) as server:
        assert [each.host for each in read(f"{server.url}?method=get_downtime", "gocdb").entries] == [
            "ce0",
            "ce1",
            "ce2",
        ]
        assert server.asked[-1] == "/feed?method=get_downtime&windowstart=2031-03-01&next_cursor=3"
        read(f"{server.url}?method=get_downtime&ongoing_only=yes", "gocdb")
        assert "windowstart" not in server.asked[-1]
        assert not other.asked


def test_pages_are_all_or_nothing(tmp_path, monkeypatch):
    first = paged(1, "")("/")
    with feed_server(lambda path: (500, {}, []) if "cursor" in path else first) as server:
        assert "answers 500" in complaint(server.url, "gocdb")
        server.reply = first
        assert "go round in a circle" in complaint(server.url, "gocdb")
        server.reply = paged(10**9, "")
        assert "more than 200 pages" in complaint(server.url, "gocdb")
        monkeypatch.setattr(fetch, "LARGEST_FEED", 10 * len(first))
        assert "is larger than" in complaint(server.url, "gocdb")
    (tmp_path / "feed").write_bytes(first)
    assert "only one page of several" in complaint(tmp_path / "feed", "gocdb")
