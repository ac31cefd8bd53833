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
from dataclasses import dataclass, field

import htcondor2
import msgspec

from gridmanager.access_point import dispatch as local
from gridmanager.access_point.eventlog import EventLog
from gridmanager.access_point.recent_ads import RecentAds
from gridmanager.access_point.requests import LogEvents
from gridmanager.bindings import claims, confinement, credentials
from gridmanager.bindings.configuration import assume, use_all_ports
from gridmanager.bindings.queue import Queue
from gridmanager.bindings.requests import DescribeCredential, Inspect
from gridmanager.core import stray_bytes
from gridmanager.core.failures import CallError, clipped, where_raised
from gridmanager.core.plans.facts import Action
from gridmanager.drivers import dispatch as site
from gridmanager.drivers import streams
from gridmanager.drivers.interface import Driver
from gridmanager.drivers.output import staging
from gridmanager.drivers.requests import Act, FindCauses, Poll, Probe, ReadEnd, RemoveStaging, SiteRequest
from gridmanager.feeds.requests import ReadFeed
from gridmanager.workers import actions
from gridmanager.workers.protocol import GREETING, HEADER, REUSE_FOR, Call, Frame, framed

MEMORY_LIMIT = 2**30  # Bytes of heap. An endless reply ends here, in one child. It is a soft limit, for sbatch to lift.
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
    recent: RecentAds = field(default_factory=RecentAds)


def die_with(parent: int) -> None:
    """No call may outlive the service, or it could race with the next one's."""
    _prctl(_PR_SET_PDEATHSIG, int(signal.SIGKILL))
    if os.getppid() != parent:
        os._exit(1)


def serve(connection: socket.socket, server: int, drivers: dict[str, type[Driver]]) -> None:
    die_with(server)
    with contextlib.suppress(ValueError):  # The service was started with a lower limit.
        resource.setrlimit(resource.RLIMIT_DATA, (MEMORY_LIMIT, resource.getrlimit(resource.RLIMIT_DATA)[1]))
    resource.setrlimit(resource.RLIMIT_CORE, (0, 0))  # A core would hold the credential.
    connection.setblocking(True)
    connection.sendall(GREETING.pack(os.getpid()))
    incoming = connection.makefile("rb")
    owner: str | None = None
    kept, is_first = _Kept(drivers), True
    while header := incoming.read(HEADER.size):
        call = stray_bytes.unpack(incoming.read(HEADER.unpack(header)[1]), _decode)
        try:
            if is_first:
                assume(call.settings)
                use_all_ports()
                is_first = False
            if isinstance(call.request, LogEvents):
                kept.log = kept.log or EventLog()
            if call.owner is not None and call.owner != owner:
                with confinement.keeping_chroot():
                    credentials.become(call.owner)
                owner = call.owner
                die_with(server)  # A change of user clears the setting.
            htcondor2.param["Q_QUERY_TIMEOUT"] = str(int(min(call.timeout, 3600)) + 2)
            if call.reused:  # Others leave HTCondor's one minute, so that their sessions don't pile up at the schedd.
                htcondor2.param["SEC_TOOL_CLIENT_SESSION_DURATION"] = str(REUSE_FOR)
            answer = _answer(call, kept)
            reply = framed(Frame.LAST_REPLY if credentials.has_hung() else Frame.REPLY, answer)
            del answer
        except CallError as error:
            reply = framed(Frame.FAILURE, error.failure)
        except Exception as error:
            reply = framed(Frame.BUG, (clipped(repr(error)), where_raised(error)))
        connection.sendall(reply)
        if credentials.has_hung():  # Its thread may outlast a kill, and must not keep the service's lock meanwhile.
            os.closerange(0, resource.getrlimit(resource.RLIMIT_NOFILE)[0])
            os._exit(0)
        if call.reused:
            gc.collect()  # It is off during a call, and looks at nothing that came from the fork server.
            if not isinstance(call.request, Probe | Poll):
                _malloc_trim(0)  # Or an idle child would keep the heap of its largest call.


def _answer(call: Call, kept: _Kept) -> object:
    request = call.request
    if isinstance(request, Inspect):
        return credentials.inspect_all(request)
    if isinstance(request, DescribeCredential):
        return claims.describe(request.identity)
    if isinstance(request, FindCauses):
        return streams.find_causes(request)
    if isinstance(request, ReadEnd):
        return streams.read_end(request)
    if isinstance(request, RemoveStaging):
        return staging.remove_left(request.name, map(os.fsdecode, request.folders))
    if isinstance(request, ReadFeed):
        from gridmanager.feeds import fetch  # This child keeps its account, and the others are spared an HTTP client.

        return fetch.read(request)
    if not isinstance(request, SiteRequest):
        queue = Queue(call.local_address or "", maps_users=call.maps_users)
        return local.answer(request, queue, kept.log, kept.recent)
    goes_on = isinstance(request, Act) and request.action in (Action.CREATE, Action.START)
    if kept.driver is None or not goes_on:
        kept.driver = kept.drivers[request.target.site.grid_type](request.target)
    kept.driver.timeout = call.timeout
    return actions.act(kept.driver, request) if isinstance(request, Act) else site.answer(request, kept.driver)
