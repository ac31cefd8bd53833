"""Submits copies to an ARC CE. A copy waits there for its input, and the last file is what starts it."""

import os
import re
import time
from collections import deque
from collections.abc import Collection
from typing import NamedTuple
from xml.etree.ElementTree import Element

from gridmanager.bindings.ads import parse_ad
from gridmanager.core import attributes
from gridmanager.core.batches import units_of
from gridmanager.core.events import Field
from gridmanager.core.failures import CallError, Cause, Failure, clipped
from gridmanager.core.jobs import LocalJob
from gridmanager.core.plans.facts import NEVER_DUE, WHOLE_LIFE, Result
from gridmanager.drivers import files, parse_resource, runs
from gridmanager.drivers.arc import adl, staging
from gridmanager.drivers.arc.connection import HttpError, in_parallel
from gridmanager.drivers.arc.rest import Rest, session_path
from gridmanager.drivers.interface import Effort, Results, Task
from gridmanager.drivers.transfers import File, UnfitError

INPUT_PER_UNIT = 500_000  # Bytes. A site gives up on a job whose input takes more than ten minutes.
LONGEST_REFUSAL = 500  # Characters, so that our own words fit in the hold reason.
_SITES_FAULT = re.compile(
    r"No more jobs|New job submission is not allowed|Failed (to (store|create|find|write|process|alloc|pass)|register)"
)


class _Draft(NamedTuple):
    local: LocalJob
    description: Element
    uploads: list[File]
    units: int
    values: dict[str, Field]


class Submission:
    """One batch on its way."""

    def __init__(self, rest: Rest, user: str) -> None:
        self._rest, self._user = rest, user
        self._waiting: deque[_Draft] = deque()
        self._made: dict[str, tuple[str, _Draft]] = {}  # By job, with the remote id.
        self._delegated = False
        self._no_room: Failure | None = None

    def prepare(self, tasks: Collection[Task], spool: str | None) -> Results:
        for task in tasks:
            ad = parse_ad(task.ad)
            try:
                inputs = staging.inputs(ad, spool)
                description = adl.describe(ad, task.local.global_id, inputs, spool)
                units = units_of(len(adl.printed(description))) + sum(each.size for each in inputs) // INPUT_PER_UNIT
            except UnfitError as error:
                heading = error.heading or "The job can't go to an ARC CE"
                yield task.local.id, Result(unfit=f"{heading}: {error}. Mend that, then release the job.")
            else:
                values = {attributes.SITE_USER: self._user, **runs.so_far(ad, None, 0)}
                uploads = [each for each in inputs if not each.is_url]
                self._waiting.append(_Draft(task.local, description, uploads, units, values))

    def create(self, budget: int, effort: Effort, delegation: str | None) -> Results:
        """One request. The copies that the site took are started before it is called full."""
        if self._no_room:
            raise CallError(self._no_room)
        drafts = [self._waiting.popleft()]
        effort.units = drafts[0].units
        while self._waiting and effort.units + self._waiting[0].units <= budget:
            drafts.append(self._waiting.popleft())
            effort.units += drafts[-1].units
        for draft in drafts if delegation else ():
            adl.delegate(draft.description, delegation or "")
        descriptions, began = [adl.printed(draft.description) for draft in drafts], time.monotonic()
        rows = self._rest.submit(descriptions)
        effort.seconds, self._made, self._delegated = time.monotonic() - began, {}, bool(delegation)
        for draft, row in zip(drafts, rows, strict=True):
            local = draft.local
            if row.code == "201":
                self._made[local.id] = row.id, draft
                values = {**draft.values, **(NEVER_DUE if local.proxy and not delegation else {})}
                grid_job_id = f"{parse_resource(local.grid_resource)} {row.id}"
                yield local.id, Result(values=values, remote_id=row.id, grid_job_id=grid_job_id)
            elif _SITES_FAULT.match(row.reason):
                self._no_room = Failure(Cause.FULL, clipped(row.reason))
            else:
                said = row.reason[:LONGEST_REFUSAL] or f"Error {row.code}"
                yield local.id, Result(unfit=f"{said}. The site refused the job: correct it, then release it.")

    def start(self, tasks: Collection[Task]) -> Results:
        began = time.monotonic()
        for task, trouble in in_parallel(self._upload, tasks):
            delegation, seconds = WHOLE_LIFE if self._delegated else None, time.monotonic() - began
            remote_id = self._made[task.local.id][0]
            sent = Result(remote_id=remote_id, site_status="ACCEPTING", delegation=delegation, seconds=seconds)
            yield task.local.id, Result(trouble=trouble) if trouble else sent

    def made_besides(self, jobs: Collection[str]) -> list[str]:
        return [self._made[job][0] for job in self._made.keys() - set(jobs)]

    def _upload(self, task: Task) -> str | None:
        """Returns the job's own trouble."""
        remote_id, draft = self._made[task.local.id]
        for file in draft.uploads:
            try:
                with open(files.open_to_read(file.place), "rb") as source:
                    content = source if os.fstat(source.fileno()).st_size else b""
                    self._rest.connection.ask("PUT", session_path(remote_id, file.name), content=content)
            except OSError as error:
                return clipped(f"can't read {file.place}: {error.strerror}")
            except HttpError as error:
                if error.failure.cause is not Cause.REJECTED:
                    raise
                return clipped(f"Transfer of {file.name} failed: {error.phrase}")
        return None
