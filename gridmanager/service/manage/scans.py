"""Joins the scans of the local queue that small batches ask for at about the same time.

The bindings can't read a job by its id, nor guard a write by one, so each costs the schedd a walk of its whole queue.
Left alone, a change at each of many resources would cost the size of the queue times their number.
"""

import asyncio
import contextlib
from collections.abc import Callable
from dataclasses import dataclass, field
from typing import Any

import msgspec

from gridmanager.core.failures import Failure
from gridmanager.service.calls import Calls
from gridmanager.service.state.current import CurrentSettings
from gridmanager.service.state.fleet import Fleet
from gridmanager.service.tasks import Tasks
from gridmanager.workers.messages import ReadAds, Scan

REST_PER_JOB = 2e-6  # Seconds after a scan, which takes the schedd about 1.3e-6 a job. Meanwhile the next ones fill.
NO_REST_ABOVE = 8  # Scans in line. Many owners' writes can't be joined, and their batches have a deadline.
STEP_ASIDE_AFTER = 0.05  # Seconds. A batch that waits longer lets another start, which can then share its scans.


@dataclass(eq=False)
class _Joint:
    scans: list[Scan] = field(default_factory=list)
    begun: bool = False
    over: asyncio.Event = field(default_factory=asyncio.Event)
    reply: Any = None


class Scans:
    def __init__(self, fleet: Fleet, settings: CurrentSettings, calls: Calls, tasks: Tasks) -> None:
        self._fleet, self._settings, self._calls, self._tasks = fleet, settings, calls, tasks
        self._filling: dict[tuple[str | None, bytes], _Joint] = {}

    async def answer(self, owner: str, step_aside: Callable[[], None], scan: Scan) -> Any:
        """The answer from a scan that begins after this call, or None if that one fails."""
        account = None if isinstance(scan, ReadAds) else owner  # The service reads for all; each owner writes.
        key = account, msgspec.msgpack.encode(msgspec.structs.replace(scan, jobs=[]))
        if (joint := self._filling.get(key)) is None:
            joint = self._filling[key] = _Joint()
            self._tasks.spawn(self._make(key, joint)).add_done_callback(lambda _: joint.over.set())
        joint.scans.append(scan)
        timer = asyncio.get_running_loop().call_later(STEP_ASIDE_AFTER, step_aside)
        try:
            await joint.over.wait()
        except asyncio.CancelledError:
            # No write of a batch that was cut off may land later, when its jobs have gone on to another step.
            if not joint.begun:
                joint.scans.remove(scan)
            while joint.begun and account and not joint.over.is_set():
                with contextlib.suppress(asyncio.CancelledError):
                    await joint.over.wait()
            raise
        finally:
            timer.cancel()
        if isinstance(scan, ReadAds) and joint.reply is not None:
            return {job: joint.reply[job] for job in scan.jobs if job in joint.reply}
        return joint.reply

    async def _make(self, key: tuple[str | None, bytes], joint: _Joint) -> None:
        async with self._calls.lanes.scans.place():
            del self._filling[key]
            joint.begun = True
            if jobs := sorted({job for scan in joint.scans for job in scan.jobs}):
                request = msgspec.structs.replace(joint.scans[0], jobs=jobs)
                reply: Any = await self._calls.children.call(
                    request, key[0], None, self._settings().poll.timeout, "scans"
                )
                joint.reply = None if isinstance(reply, Failure) else reply
                joint.over.set()
                if len(self._filling) <= NO_REST_ABOVE:
                    await asyncio.sleep(len(self._fleet.jobs) * REST_PER_JOB)
