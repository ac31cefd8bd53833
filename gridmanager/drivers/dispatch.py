"""In a child: calls the driver's method that answers a question."""

from gridmanager.core.redaction import CONTEXT, end_of
from gridmanager.drivers import requests
from gridmanager.drivers.interface import Driver


def answer(request: requests.SiteQuestion, driver: Driver) -> object:
    match request:
        case requests.Locate():
            return driver.locate()
        case requests.Ping():
            return driver.ping(request.write)
        case requests.Verify():
            driver.ping(request.write)
            return driver.view()
        case requests.Diagnose():
            return driver.diagnose(request.stage)
        case requests.Probe():
            return driver.probe(request.submitters)
        case requests.ChangesSince():
            return driver.changes_since(request.submitters, request.cursor, request.limit)
        case requests.Poll():
            return driver.poll(request.submitters, request.limit, request.known)
        case requests.Look():
            return driver.look(request.remote_ids, request.known)
        case requests.RemoteEndings():
            return driver.endings(request.submitters, request.remote_ids)
        case requests.Nodes():
            return driver.nodes(request.submitters, request.remote_ids)
        case requests.Tail():
            return end_of(driver.tail(request.task, request.stream, request.most + CONTEXT), request.most)
        case requests.Discard():
            return driver.discard(request.submitters, request.copies, request.reason)
