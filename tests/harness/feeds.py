"""Made-up feeds of downtimes, in the shapes of the real ones, and a server for them on loopback."""

import threading
from contextlib import contextmanager, suppress
from datetime import UTC, datetime
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer
from types import SimpleNamespace
from xml.sax.saxutils import escape

HOUR = 3600


def topology_record(id, host, start, end, severity="Outage", services=("CE",), description="new disks"):
    def when(moment):
        return moment if isinstance(moment, str) else f"{datetime.fromtimestamp(moment, UTC):%b %d, %Y %H:%M %p %Z}"

    names = "".join(f"<Service><ID>1</ID><Name>{s}</Name><Description>A</Description></Service>" for s in services)
    return (
        f"<Downtime><ID>{id}</ID><ResourceFQDN>{escape(host)}</ResourceFQDN><StartTime>{when(start)}</StartTime>"
        f"<EndTime>{when(end)}</EndTime><Severity>{severity}</Severity><Services>{names}</Services>"
        f"<Description>{escape(description)}</Description></Downtime>"
    )


def topology(*records):
    current = f"<CurrentDowntimes>{''.join(records)}</CurrentDowntimes>"
    return f'<?xml version="1.0" encoding="utf-8"?><Downtimes><PastDowntimes/>{current}</Downtimes>'.encode()


def gocdb_record(id, host, start, end, severity="OUTAGE", service="ARC-CE"):
    return (
        f'<DOWNTIME ID="{id}"><HOSTNAME>{host}</HOSTNAME><SERVICE_TYPE>{service}</SERVICE_TYPE>'
        f"<SEVERITY>{severity}</SEVERITY><START_DATE>{start}</START_DATE><END_DATE>{end}</END_DATE></DOWNTIME>"
    )


def gocdb(*records, next_link=None, page_size=1):
    link = f'<link rel="next" href="{escape(next_link)}"/>' if next_link else ""
    meta = f"<meta>{link}<count>{len(records)}</count><max_page_size>{page_size}</max_page_size></meta>"
    return f"<results>{meta if next_link else ''}{''.join(records)}</results>".encode()


@contextmanager
def feed_server(reply=b"", tls=None):
    """`reply` is a body, or a status, headers and chunks, or a function from a path to either. It may be changed."""
    feed = SimpleNamespace(reply=reply, asked=[])

    class Handler(BaseHTTPRequestHandler):
        def do_GET(self):
            feed.asked.append(self.path)
            reply = feed.reply(self.path) if callable(feed.reply) else feed.reply
            status, headers, chunks = (200, {}, [reply]) if isinstance(reply, bytes) else reply
            with suppress(OSError):
                self.send_response(status)
                for header in headers.items():
                    self.send_header(*header)
                self.end_headers()
                for chunk in chunks:
                    self.wfile.write(chunk)

        def log_message(self, *_):
            pass

    with ThreadingHTTPServer(("127.0.0.1", 0), Handler) as server:
        feed.url = f"http://127.0.0.1:{server.server_port}/feed"
        if tls:
            server.socket = tls.wrap_socket(server.socket, server_side=True)
            feed.url = f"https://localhost:{server.server_port}/feed"
        threading.Thread(target=server.serve_forever, args=(0.02,), daemon=True).start()
        try:
            yield feed
        finally:
            server.shutdown()
