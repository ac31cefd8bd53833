"""`check`: tries what the service would do as it starts, and lists all that stands in its way."""

import asyncio
import contextlib
import os
from collections.abc import Iterator
from pathlib import Path
from typing import NamedTuple

import psutil

from gridmanager.access_point.requests import (
    Conflict,
    Describe,
    FindConflicts,
    FindLocalName,
    LocalSchedd,
    Neighbour,
    Survey,
)
from gridmanager.access_point.spool_lock import LockError, SpoolLock
from gridmanager.core.failures import Cause, Failure
from gridmanager.core.releases import WITHOUT_BINDING
from gridmanager.core.text import left_out, plural, printable
from gridmanager.drivers import stock_settings
from gridmanager.report.drain_file import DrainFile, UnreadableDrains
from gridmanager.service import exposure
from gridmanager.service.api.protocol import Exit, RefusalError
from gridmanager.service.audit import observing
from gridmanager.service.calls import Calls
from gridmanager.service.manage.takeover import second_manager
from gridmanager.service.other_jobs import OtherJobs
from gridmanager.settings.schema import Settings

FIND_THE_SCHEDD = (
    "Check that it runs (`condor_q`), that CONDOR_CONFIG names its configuration, that local.schedd is its name or"
    " null, and that its ALLOW_READ admits this account."
)
_UNBOUND = (
    "This HTCondor predates FS channel binding, so a site on this host that authenticates by FS will refuse the"
    f" service. Upgrade HTCondor, or add {WITHOUT_BINDING} to its configuration and reload the service."
)


class Finding(NamedTuple):
    status: Exit
    text: str


def check(settings: Settings, path: Path | None) -> list[Finding]:
    # Another account may well check the settings of a service that runs as root.
    own = [*_state_problems(settings), *reload_problems(settings, path)] if os.geteuid() == 0 else []
    return own + asyncio.run(_check(settings))


def _state_problems(settings: Settings) -> list[Finding]:
    folder = settings.state_folder().absolute()
    nearest = next(each for each in (folder, *folder.parents) if os.path.lexists(each))
    if nearest.is_dir() and os.access(nearest, os.W_OK):
        return [Finding(Exit.USAGE, each) for each in exposure.of_state(folder)] or _drain_problems(folder)
    return [Finding(Exit.USAGE, f"state_dir: can't use {folder}: {nearest} is not a folder that can be written to")]


def _drain_problems(folder: Path) -> list[Finding]:
    try:
        DrainFile(folder, lambda _: None)
    except UnreadableDrains as error:
        return [Finding(Exit.USAGE, str(error))]
    return []


def reload_problems(settings: Settings, path: Path | None) -> list[Finding]:
    return [Finding(Exit.USAGE, each) for each in exposure.of_settings(settings, path)] + _log_problems(settings)


def _log_problems(settings: Settings) -> list[Finding]:
    if (file := settings.log.file) is None:
        return []
    exists = os.path.exists(file)
    if os.access(place := file if exists else file.parent, os.W_OK) and place.is_dir() != exists:
        return []
    return [Finding(Exit.USAGE, f"log.file: can't open {file} for writing")]


async def _check(settings: Settings) -> list[Finding]:
    async with observing(settings) as (runtime, observe):
        if not await observe.local.read() or not (schedd := observe.local.state.schedd):
            reason = (observe.local.state.reason or "").rstrip(".")
            return [Finding(Exit.UNKNOWN, f"the local schedd can't be read: {reason}. {FIND_THE_SCHEDD}")]
        jobs = plural(len(observe.fleet.jobs), "job")
        findings = [Finding(Exit.FINE, f"The local schedd {schedd.name} answers, and has {jobs} of ours.")]
        if not schedd.journal:
            note = "This account can't read its job queue log, so each look at the queue will be a full, slower read."
            findings.append(Finding(Exit.FINE, note))
        others = await OtherJobs(runtime).by_grid_type(patience=None)
        findings += [Finding(Exit.FINE, left_out(*each)) for each in others.items()]
        host = await runtime.calls.ask_locally(Survey(settings.local.schedd), runtime.calls.limiters.requests)
        if not isinstance(host, Failure) and host[0].lacks_channel_binding:
            findings.append(Finding(Exit.FINE, _UNBOUND))
        findings += await _stock_settings(settings, runtime.calls)
        if settings.mode == "manage":
            findings += await _check_managing(settings, schedd, host, runtime.calls)
    return findings


async def _stock_settings(settings: Settings, calls: Calls) -> list[Finding]:
    request = Describe(settings.local.schedd, settings.grid_types, unused_too=True)
    if isinstance(schedd := await calls.ask_locally(request, calls.limiters.requests), Failure):
        return [Finding(Exit.UNKNOWN, f"the schedd's configuration can't be read: {schedd.reason}")]
    if (given := schedd.stock_settings) is None:
        return [Finding(Exit.FINE, "The schedd does not reveal its settings, so none for its gridmanager apply here.")]
    effects = list(stock_settings.effects(given, settings.own, settings.grid_types))
    lines = [f"{name} = {given[name]} applies {how}." for name, applies, how in effects if applies]
    lines += [f"{name} = {given[name]} has no effect here: {why}." for name, applies, why in effects if not applies]
    return [Finding(Exit.FINE, printable(each)) for each in lines]


async def _check_managing(
    settings: Settings, schedd: LocalSchedd, host: list[Neighbour] | Failure, calls: Calls
) -> list[Finding]:
    local, limiter = settings.local, calls.limiters.requests
    conflicts = await calls.ask_locally(FindConflicts(local.schedd, local.constraint, settings.grid_types), limiter)
    if isinstance(conflicts, Failure):
        return [Finding(Exit.UNKNOWN, f"the schedd's configuration can't be read: {conflicts.reason}")]
    findings = [
        Finding(Exit.BAD_NEWS if each.passing else Exit.USAGE, f"manage mode would be refused: {each.reason}")
        for each in (*conflicts, *_lock_conflicts(schedd, settings.state_folder()))
    ] or [Finding(Exit.FINE, "The stock gridmanager leaves these jobs alone.")]
    if isinstance(host, Failure):
        return [*findings, Finding(Exit.UNKNOWN, f"this host's other schedds can't be listed: {host.reason}")]
    for grid_type in sorted({*host[0].leaves} - {*settings.grid_types}):
        unserved = f"the stock gridmanager leaves {grid_type} jobs to gridmanager, and grid_types lacks {grid_type}"
        findings.append(
            Finding(Exit.BAD_NEWS, f"{unserved}. Add it, or use what `gridmanager condor-config` prints now.")
        )
    return findings + [Finding(Exit.BAD_NEWS, _stranded(each)) for each in host[1:] if _is_stranded(each)]


def _lock_conflicts(schedd: LocalSchedd, state_folder: Path) -> Iterator[Conflict]:
    try:
        with contextlib.closing(SpoolLock(schedd.spool, managing=False)) as lock:
            yield from (second_manager(pid, schedd) for pid in lock.managers() if not _may_use(pid, state_folder))
    except LockError as error:
        yield Conflict(str(error))


def _may_use(pid: int, state_folder: Path) -> bool:
    """Whether it may be the very service that these settings are for."""
    try:
        return os.path.realpath(state_folder / "lock") in (each.path for each in psutil.Process(pid).open_files())
    except psutil.Error:
        return True


def _is_stranded(schedd: Neighbour) -> bool:
    try:
        with contextlib.closing(SpoolLock(schedd.spool, managing=False)) as lock:
            return bool(schedd.leaves) and not lock.managers(anyone=True)
    except LockError:
        return bool(schedd.leaves)


def _stranded(schedd: Neighbour) -> str:
    return (
        f"the schedd {schedd.name} also leaves jobs to gridmanager, and no service is managing it. Start its own, or"
        " replace the lines in HTCondor's configuration with what `gridmanager condor-config` prints now, which"
        " changes one schedd only."
    )


def local_name(settings: Settings) -> str:
    """The `-local-name` of the schedd that the settings are for."""

    async def ask() -> str | Failure:
        async with observing(settings) as (runtime, _):
            return await runtime.calls.ask_locally(
                FindLocalName(settings.local.schedd), runtime.calls.limiters.requests
            )

    if isinstance(found := asyncio.run(ask()), Failure):
        if found.cause is Cause.NOT_LISTED:
            raise RefusalError(Exit.USAGE, f"local.schedd: {found.reason}")
        raise RefusalError(Exit.UNKNOWN, f"can't tell which schedd these settings are for: {found.reason}")
    return found
