"""The life of a child process: take one identity, answer calls, and die with the service.

After it gives up root it may be unable to read the Python installation, so everything is imported here first.
"""

import contextlib
import ctypes
import encodings.idna  # noqa: F401  (the socket module loads it late)
import gc
import os
import resource
import signal
import socket
import warnings
from dataclasses import dataclass
from typing import Any

import htcondor2
import msgspec

from gridmanager.access_point import accounts, policy, reader, takeover, writer
from gridmanager.access_point.eventlog import EventLog
from gridmanager.bindings import claims, confinement, credentials
from gridmanager.bindings.configuration import use_all_ports
from gridmanager.bindings.queue import Queue
from gridmanager.core.failures import CallError, clipped, where_raised
from gridmanager.core.plans.facts import Action
from gridmanager.drivers.interface import Driver
from gridmanager.drivers.output import staging
from gridmanager.workers import acting, messages
from gridmanager.workers.messages import GREETING, HEADER, REUSE_FOR, Call, Frame, framed

MEMORY_LIMIT = 2**30  # Bytes of heap. An endless reply ends here, in one child.
_PR_SET_PDEATHSIG = 1
_libc = ctypes.CDLL(None)
_prctl, _malloc_trim = _libc.prctl, _libc.malloc_trim
_decode = msgspec.msgpack.Decoder(Call).decode
warnings.simplefilter("ignore")


@dataclass
class _Kept:
    """Between calls. The global event log can be opened only before root is given up."""

    drivers: dict[str, type[Driver]]
    log: EventLog | None = None
    driver: Driver | None = None


def die_with(parent: int) -> None:
    """No call may outlive the service, or it could race with the next one's."""
    _prctl(_PR_SET_PDEATHSIG, int(signal.SIGKILL))
    if os.getppid() != parent:
        os._exit(1)


def serve(connection: socket.socket, server: int, drivers: dict[str, type[Driver]]) -> None:
    die_with(server)
    with contextlib.suppress(ValueError):  # The service was started with a lower limit.
        resource.setrlimit(resource.RLIMIT_DATA, (MEMORY_LIMIT, MEMORY_LIMIT))
    resource.setrlimit(resource.RLIMIT_CORE, (0, 0))  # A core would hold the credential.
    use_all_ports()
    connection.setblocking(True)
    connection.sendall(GREETING.pack(os.getpid()))
    incoming = connection.makefile("rb")
    owner: str | None = None
    kept = _Kept(drivers)
    while header := incoming.read(HEADER.size):
        call = _decode(incoming.read(HEADER.unpack(header)[1]))
        try:
            if isinstance(call.request, messages.LogEvents):
                kept.log = kept.log or EventLog()
            if call.owner is not None and call.owner != owner:
                with confinement.keeping_chroot():
                    credentials.become(call.owner)
                owner = call.owner
                die_with(server)  # A change of user clears the setting.
            htcondor2.param["Q_QUERY_TIMEOUT"] = str(int(min(call.timeout, 3600)) + 2)
            if call.reused:  # Others leave HTCondor's one minute, so that their sessions don't pile up at the schedd.
                htcondor2.param["SEC_TOOL_CLIENT_SESSION_DURATION"] = str(REUSE_FOR)
            reply = framed(Frame.REPLY, _answer(call, kept))
        except CallError as error:
            reply = framed(Frame.FAILURE, error.failure)
        except Exception as error:
            reply = framed(Frame.BUG, (clipped(repr(error)), where_raised(error)))
        connection.sendall(reply)
        if call.reused:
            gc.collect()  # It is off during a call, and looks at nothing that came from the fork server.
            if not isinstance(call.request, messages.Probe | messages.Poll):
                _malloc_trim(0)  # Or an idle child would keep the heap of its largest call.


def _answer(call: Call, kept: _Kept) -> Any:
    queue = Queue(call.local_address or "", maps_users=call.maps_users)
    match request := call.request:
        case messages.Describe():
            return reader.describe(request.name)
        case messages.FindConflicts():
            return takeover.find_conflicts(request)
        case messages.Survey():
            return takeover.survey(request.name)
        case messages.FindLocalName():
            return takeover.local_name(request.name)
        case messages.ReadLocal():
            return reader.read(queue, request)
        case messages.ReadJobs():
            return reader.read_jobs(queue, request.selectors, request.constraint)
        case messages.Write():
            return writer.Round(queue, request).write()
        case messages.LogEvents():
            assert kept.log is not None
            return kept.log.write_all(request.entries)
        case messages.ReadPolicy():
            return reader.read_policy(queue)
        case messages.ApplyPolicy():
            return policy.rulings(queue, request)
        case messages.ReadJobsAt():
            return reader.read_jobs_at(queue, request.name, request.constraint)
        case messages.ReadAccounts():
            return accounts.read(queue, request)
        case messages.LocalEndings():
            return reader.endings(queue, request.selectors)
        case messages.Advertise():
            return reader.advertise(request.ads)
        case messages.Inspect():
            return credentials.inspect_all(request)
        case messages.DescribeCredential():
            return claims.describe(request.identity)
        case messages.RemoveStaging():
            return staging.remove_left(request.name, map(os.fsdecode, request.folders))
        case messages.SiteRequest():
            goes_on = isinstance(request, messages.Act) and request.action in (Action.CREATE, Action.START)
            if kept.driver is None or not goes_on:
                kept.driver = kept.drivers[request.target.site.grid_type](request.target)
            return _ask_site(kept.driver, request)


def _ask_site(driver: Driver, request: messages.SiteRequest[Any]) -> Any:
    match request:
        case messages.Locate():
            return driver.locate()
        case messages.Ping():
            return driver.ping(request.write)
        case messages.Diagnose():
            return driver.diagnose(request.stage)
        case messages.Probe():
            return driver.probe(request.submitters)
        case messages.ChangesSince():
            return driver.changes_since(request.submitters, request.cursor, request.limit)
        case messages.Poll():
            return driver.poll(request.submitters, request.limit, request.known)
        case messages.Look():
            return driver.look(request.remote_ids, request.known)
        case messages.RemoteEndings():
            return driver.endings(request.submitters, request.remote_ids)
        case messages.Act():
            return acting.act(driver, request)
        case messages.Discard():
            return driver.discard(request.submitters, request.copies, request.reason)
