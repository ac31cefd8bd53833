"""The control socket, through which the commands reach the daemon."""

import asyncio
import contextlib
import os
import socket
from collections import Counter
from pathlib import Path
from typing import Any

import msgspec

from gridmanager.core import stray_bytes
from gridmanager.report.history import History
from gridmanager.service.api import protocol
from gridmanager.service.api.commands import Caller, Commands
from gridmanager.service.api.drains import Drains
from gridmanager.service.api.failures import Failures
from gridmanager.service.api.peer import peer_uid
from gridmanager.service.api.protocol import LARGEST_REQUEST, SOCKET_NAME, Exit, RefusalError
from gridmanager.service.api.queries import Queries
from gridmanager.service.api.reports import Reports, event_filter
from gridmanager.service.api.tail import Tails
from gridmanager.service.tasks import Tasks

REQUEST_TIMEOUT = 10.0  # Seconds for a client to send its request.
REPLY_TIMEOUT = 120.0  # Seconds for it to take the reply, which is held in memory meanwhile.
CONNECTIONS_PER_USER = 256  # For users other than root and the service's own.
CONNECTIONS_OF_ALL_USERS = 2048  # One user can have thousands of ids, for containers.
REPLIES_PER_USER = 4  # Being built or sent at once, since one can be tens of megabytes.
EVENTS_PER_WRITE = 500
BYTES_PER_WRITE = 2**18  # The transport copies what it can't send at once.
# What a hook writes as it fails may hold its secrets, and so may a quotation from the settings.
_PRIVATE = {"hook_failed": "stderr", "reload_failed": "reason"}
_decode = msgspec.json.Decoder(protocol.AnyCommand).decode


class ControlSocket:
    def __init__(
        self,
        queries: Queries,
        commands: Commands,
        reports: Reports,
        drains: Drains,
        failures: Failures,
        tails: Tails,
        history: History,
        tasks: Tasks,
    ) -> None:
        self._queries, self._commands, self._history, self._tasks = queries, commands, history, tasks
        self._reports, self._drains = reports, drains
        self._failures, self._tails = failures, tails
        self._connections: Counter[int] = Counter()
        self._turns: dict[int, asyncio.Semaphore] = {}
        self._server: asyncio.Server | None = None
        self._path: Path | None = None

    async def open(self, folder: Path) -> None:
        """The caller holds the folder's lock, so a socket that is there is a dead one."""
        self._path = folder / SOCKET_NAME
        self._path.unlink(missing_ok=True)
        listener = socket.socket(socket.AF_UNIX)
        with protocol.socket_path(folder) as path:
            listener.bind(path)
        os.chmod(self._path, 0o666)
        self._server = await asyncio.start_unix_server(self._accept, sock=listener, limit=LARGEST_REQUEST, backlog=512)

    def close(self) -> None:
        if self._server and self._path:
            self._server.close()
            self._path.unlink(missing_ok=True)

    def _accept(self, reader: asyncio.StreamReader, writer: asyncio.StreamWriter) -> None:
        self._tasks.spawn(self._serve(reader, writer))

    async def _serve(self, reader: asyncio.StreamReader, writer: asyncio.StreamWriter) -> None:
        caller = Caller(peer_uid(writer.get_extra_info("socket")))
        counted = Counter(() if caller.privileged else [caller.uid])
        self._connections += counted
        try:
            await self._converse(caller, reader, writer)
        except RefusalError as refusal:
            await _refuse(writer, refusal)
        except OSError:
            pass  # The client has gone, or does not read.
        except Exception as error:
            self._tasks.report_bug(error)
            await _refuse(writer, RefusalError(Exit.UNKNOWN, "the daemon met a bug of its own; see its log"))
        finally:
            self._connections -= counted
            writer.transport.abort()

    async def _converse(self, caller: Caller, reader: asyncio.StreamReader, writer: asyncio.StreamWriter) -> None:
        if self._connections[caller.uid] > CONNECTIONS_PER_USER:
            raise RefusalError(Exit.BAD_NEWS, f"{caller.name} has {CONNECTIONS_PER_USER} connections open already")
        if not caller.privileged and self._connections.total() > CONNECTIONS_OF_ALL_USERS:
            raise RefusalError(Exit.BAD_NEWS, f"users have {CONNECTIONS_OF_ALL_USERS:,} connections open already")
        request = await _receive(reader)
        if isinstance(request, protocol.Events):
            stream = self._tasks.spawn(self._stream(request, caller, writer))
            hang_up = self._tasks.spawn(_until_closed(reader))
            await asyncio.wait([stream, hang_up] if request.follow else [stream], return_when=asyncio.FIRST_COMPLETED)
            stream.cancel()
            hang_up.cancel()
        elif caller.privileged and not isinstance(request, protocol.Jobs):  # The rest may wait long, and hold little.
            await _send(writer, {"result": await self._answer(request, caller)})
        else:
            async with self._turns.setdefault(caller.uid, asyncio.Semaphore(REPLIES_PER_USER)):
                await _send(writer, {"result": await self._answer(request, caller)})

    async def _answer(self, request: protocol.Command, caller: Caller) -> Any:
        match request:
            case protocol.Status():
                return await self._failures.add_to_status(await self._queries.status(request), caller)
            case protocol.Jobs():
                return await self._queries.jobs(request)
            case protocol.Why():
                return await self._queries.why(request)
            case protocol.History():
                return await self._queries.history(request)
            case protocol.Progress():
                return await self._queries.progress(request)
            case protocol.Report():
                return await self._failures.add_to_report(await self._reports.report(request), request, caller)
            case protocol.Incidents():
                return await self._reports.incidents(request)
            case protocol.Forget():
                return await self._commands.forget(request, caller)
            case protocol.Failures():
                return await self._failures.listed(request, caller)
            case protocol.Tail():
                return await self._tails.tail(request, caller)
            case protocol.Downtimes():
                return self._drains.listed() + (self._drains.feeds() if request.feeds else [])
            case protocol.Poll():
                return await self._commands.poll(request, caller)
            case protocol.Drain():
                return await self._commands.drain(request, caller)
            case protocol.Move():
                return await self._commands.move(request, caller)
            case protocol.Abandon():
                return await self._commands.abandon(request, caller)
            case protocol.Orphans():
                return await self._commands.orphans(request, caller)

    async def _stream(self, request: protocol.Events, caller: Caller, writer: asyncio.StreamWriter) -> None:
        """Each subscriber reads the database at its own pace, so a slow one holds up nothing but itself."""
        try:
            await self._send_events(request, caller, writer)
        except RefusalError as refusal:
            await _refuse(writer, refusal)
        except OSError:
            pass

    async def _send_events(self, request: protocol.Events, caller: Caller, writer: asyncio.StreamWriter) -> None:
        seq, wanted, found = request.after, event_filter(request), False
        await self._history.flush()
        last = self._history.last_seq if request.until is None else await self._reports.last_event_before(request.until)
        while request.follow or seq < last:
            rows = await self._history.after(seq, EVENTS_PER_WRITE, request.since, wanted)
            if rows:
                seq = rows[-1][0]
                lines = [line for number, line in rows if line and (request.follow or number <= last)]
                found = found or bool(lines)
                writer.write(b"".join((line if caller.privileged else _public(line)) + b"\n" for line in lines))
                await writer.drain()
            elif request.follow:
                await self._history.wait_after(seq)
            else:
                break
        if not found:  # A drain's events may name a site that was never used.
            await self._reports.require_known(request.resource)
        await _send(writer, {"result": None})


def _public(line: bytes) -> bytes:
    if b'_failed"' not in line or (event := msgspec.json.decode(line))["event"] not in _PRIVATE:
        return line
    return msgspec.json.encode({**event, _PRIVATE[event["event"]]: ""})


async def _receive(reader: asyncio.StreamReader) -> protocol.Command:
    try:
        async with asyncio.timeout(REQUEST_TIMEOUT):
            request: protocol.Command = _decode(await reader.readuntil(b"\n"))
    except asyncio.LimitOverrunError:
        raise RefusalError(Exit.USAGE, f"the request is larger than {LARGEST_REQUEST:,} bytes") from None
    except (asyncio.IncompleteReadError, TimeoutError):
        raise RefusalError(Exit.USAGE, "the request is incomplete: it must be one line of JSON") from None
    except (msgspec.DecodeError, UnicodeDecodeError, RecursionError) as error:
        raise RefusalError(Exit.USAGE, f"the request is malformed: {error}") from None
    return request


async def _send(writer: asyncio.StreamWriter, reply: dict[str, Any]) -> None:
    writer.transport.set_write_buffer_limits(0)
    text = memoryview(stray_bytes.shown_in_json(msgspec.json.encode(reply)))
    reply.clear()
    async with asyncio.timeout(REPLY_TIMEOUT):
        for start in range(0, len(text), BYTES_PER_WRITE):
            writer.write(text[start : start + BYTES_PER_WRITE])
            await writer.drain()
        writer.write(b"\n")
        await writer.drain()


async def _refuse(writer: asyncio.StreamWriter, refusal: RefusalError) -> None:
    with contextlib.suppress(OSError):
        await _send(writer, {"error": str(refusal), "status": refusal.status})


async def _until_closed(reader: asyncio.StreamReader) -> None:
    with contextlib.suppress(OSError):
        await reader.read(1)
