"""Makes sure that the stock gridmanager won't claim the jobs that we manage, and that the schedd lets us."""

import contextlib
import os
import pwd
from collections.abc import Iterator
from itertools import pairwise
from typing import Any, NamedTuple

import htcondor2
import psutil

from gridmanager.access_point import stock_wrapper
from gridmanager.access_point.processes import belongs_to
from gridmanager.access_point.reader import location, running_settings, runs_here
from gridmanager.access_point.requests import Conflict, FindConflicts, Neighbour
from gridmanager.bindings import confinement, handshake
from gridmanager.bindings.ads import Ad, text
from gridmanager.bindings.configuration import configured, is_on, override
from gridmanager.bindings.expressions import operand
from gridmanager.bindings.queue import Queue
from gridmanager.core.failures import CallError, Cause, Failure
from gridmanager.core.releases import BINDING, WITHOUT_BINDING, binds_channels
from gridmanager.drivers import GRID_TYPES

_MEND = "Add the output of `gridmanager condor-config` to HTCondor's configuration, then run condor_reconfig."


class _Schedd(NamedTuple):
    """Its gridmanagers keep its real ids while they act as an owner. Its jobs don't."""

    name: str
    pid: int
    uid: int
    gid: int


def find_conflicts(request: FindConflicts) -> list[Conflict]:
    where = location(request.name)
    settings = running_settings(where)
    program, arguments = (_setting(settings, name) for name in ("GRIDMANAGER", "GRIDMANAGER_ARGS"))
    if not program:
        Queue(text(where, "MyAddress") or "").answers()
        return [Conflict("the schedd does not reveal its GRIDMANAGER setting, so a second manager can't be ruled out.")]
    found = []
    if os.path.basename(program) == stock_wrapper.NAME:
        needed = {stock_wrapper.leave_option(request.constraint, each) for each in request.grid_types}
        if not needed <= set(arguments.split()):
            other = (
                "another local.constraint" if set(request.grid_types) <= set(_left(settings)) else "other grid_types"
            )
            found.append(Conflict(f"the schedd's GRIDMANAGER_ARGS was made for {other}. {_MEND}"))
    elif os.path.basename(program) not in ("true", "false"):  # With one of these there is no stock gridmanager at all.
        found.append(Conflict(f"the schedd gives these jobs to {program} too. {_MEND}"))
    found += _write_problem(where, settings)
    if any(GRID_TYPES[each].needs_confinement for each in request.grid_types) and (
        unconfined := confinement.obstacle()
    ):
        found.append(Conflict(f"{unconfined}."))
    pid, uid, gid = (int(_setting(settings, name) or 0) for name in ("PID", "REAL_UID", "REAL_GID"))
    exclusions = [stock_wrapper.exclusion(request.constraint, each) for each in request.grid_types]
    if rivals := _rivals(_Schedd(text(where, "Name") or "", pid, uid, gid), exclusions):
        stop = "When all else is mended, stop it" if found else "Stop it"
        reason = (
            "a condor_gridmanager that started before the change still claims these jobs."
            f" {stop} with `kill {' '.join(rivals)}`: its jobs carry on, and the schedd starts one for the rest."
        )
        found.append(Conflict(reason, passing=True))
    return found


def _setting(settings: Any, name: str) -> str:
    """The bindings know a setting only by the name that it is defined under."""
    prefixes = (f"{settings.get('LOCALNAME')}.", "SCHEDD.", "")
    spellings = {each.lower(): each for each in settings}
    defined = (spellings.get(f"{prefix}{name}".lower()) for prefix in prefixes)
    return next((str(settings[each] or "") for each in defined if each), "")


def _left(settings: Any) -> list[str]:
    """The grid types of which the stock gridmanager leaves some jobs to a service."""
    if os.path.basename(_setting(settings, "GRIDMANAGER")) != stock_wrapper.NAME:
        return []
    return list(filter(None, map(stock_wrapper.left_type, _setting(settings, "GRIDMANAGER_ARGS").split())))


def _rivals(schedd: _Schedd, exclusions: list[str]) -> list[str]:
    """This schedd's stock gridmanagers, and any that its last run left behind, that don't leave our jobs alone."""
    found = []
    for process in psutil.process_iter():
        with contextlib.suppress(psutil.Error):
            if not _is_gridmanager_of(schedd, process):
                continue
            # As it starts and as it exits, a process shows no arguments.
            command = " ".join(process.cmdline())
            if command and not all(each in command for each in exclusions):
                found.append(str(process.pid))
    return found


def _is_gridmanager_of(schedd: _Schedd, process: psutil.Process) -> bool:
    # The ids come first: all else is what the process says of itself, and even reading that can be made to hang.
    if not belongs_to(process.pid, [schedd.uid]) or process.gids().real != schedd.gid:
        return False
    if not process.name().startswith("condor_gridmana"):
        return False
    if (parent := process.parent()) and parent.name() == "condor_schedd":
        return bool(parent.pid == schedd.pid)
    # Newer releases pass the schedd's name. With older ones, schedds that share a configuration can't be told apart.
    name = dict(pairwise(process.cmdline())).get("-n", schedd.name)
    return bool(name == schedd.name and process.environ().get("CONDOR_CONFIG") == os.environ.get("CONDOR_CONFIG"))


def _write_problem(where: Ad, settings: Any) -> Iterator[Conflict]:
    override("SEC_CLIENT_AUTHENTICATION", "REQUIRED")
    if (problem := _why_no_writes(where, settings)) is None:
        return
    if _lacks_channel_binding(where):
        yield Conflict(
            "the schedd predates FS channel binding, which these bindings insist on, so no write would be accepted."
            f" Upgrade HTCondor, or accept the weaker check with {WITHOUT_BINDING} in its configuration."
        )
    else:
        yield Conflict(f"the schedd refuses writes from this host: {problem}.")


def _lacks_channel_binding(where: Ad) -> bool:
    return is_on(BINDING, True) and not binds_channels(text(where, "CondorVersion") or "")


def _why_no_writes(where: Ad, settings: Any) -> str | None:
    """Asks as the service's own account, which makes all the changes to the local queue."""
    try:
        user = text(handshake.ping(where, "WRITE", local=True), "MyRemoteUserName") or ""
    except CallError as error:
        if error.failure.cause is not Cause.DENIED:
            raise
        return f"{error}. Check ALLOW_WRITE and FS authentication"
    if os.geteuid() != 0 or _setting(settings, "QUEUE_ALL_USERS_TRUSTED").lower() == "true":
        return None
    listed = _setting(settings, "QUEUE_SUPER_USERS").replace(",", " ").split() or ["root"]
    if {user, user.partition("@")[0]} & {*listed, "condor", *_condor_account(settings)}:
        return None
    return f"it takes root for {user}, which can't change other owners' jobs. Add that to QUEUE_SUPER_USERS"


def _condor_account(settings: Any) -> list[str]:
    uid = _setting(settings, "CONDOR_IDS").partition(".")[0]
    try:
        return [pwd.getpwuid(int(uid)).pw_name]
    except (KeyError, ValueError):  # Unless CONDOR_IDS names another, it is `condor`.
        return []


def survey(name: str | None) -> list[Neighbour]:
    """The schedd that we serve, and after it the others on this host that its collector lists."""
    own = location(name)
    try:
        same_host = f"Machine == {operand(text(own, 'Machine') or str(configured('FULL_HOSTNAME')))}"
        listed = htcondor2.Collector().query(htcondor2.AdType.Schedd, same_host, ["Name", "MyAddress", "MyType"])
    except htcondor2.HTCondorException:  # A schedd can do without one.
        listed = []
    found = {}
    for where in (own, *listed):
        try:
            settings = running_settings(where)
            pid, spool = _setting(settings, "PID"), _setting(settings, "SPOOL")
            leaves, is_here = _left(settings), runs_here(settings)
        except (CallError, htcondor2.HTCondorException):
            if where is own:
                raise
            continue  # Its ad has outlived it.
        if pid not in found and (where is own or is_here):
            found[pid] = Neighbour(text(where, "Name") or "", spool, leaves, _lacks_channel_binding(where))
    return list(found.values())


def _configured_schedds() -> dict[str, str]:
    """The `-local-name` under which the configuration gives each schedd its name, by that name."""
    host = str(configured("FULL_HOSTNAME"))
    own = host if os.geteuid() == 0 else f"{configured('USERNAME')}@{host}"
    default = configured("SCHEDD.SCHEDD_NAME") or configured("SCHEDD_NAME")
    names = [(str(each), stock_wrapper.UNNAMED) for each in ([default] if default else [host, own])]
    for setting in htcondor2.param:
        prefix, _, last = setting.rpartition(".")
        if prefix and last.upper() == "SCHEDD_NAME" and configured(setting):
            names.append((str(configured(setting)), prefix.rpartition(".")[2]))
    return {_full_name(name): local for name, local in reversed(names)}


def _full_name(name: str) -> str:
    """As a schedd makes it from its SCHEDD_NAME."""
    name, host = name.lower(), str(configured("FULL_HOSTNAME")).lower()
    if name in (host, host.partition(".")[0]):
        return host
    return name if "@" in name else f"{name}@{host}"


def local_name(name: str | None) -> str:
    """Raises CallError with the cause NOT_LISTED if this host neither runs such a schedd nor is configured to."""
    schedds = _configured_schedds()
    on_disk = schedds.get(_full_name(name)) if name else stock_wrapper.UNNAMED
    with contextlib.suppress(CallError, htcondor2.HTCondorException):
        settings = running_settings(location(name))
        if name is None or runs_here(settings):
            return _setting(settings, "LOCALNAME") or on_disk or stock_wrapper.UNNAMED
    if on_disk:
        return on_disk
    known = set(schedds)
    with contextlib.suppress(CallError, htcondor2.HTCondorException):
        known.update(each.name.lower() for each in survey(None))
    reason = f"this host has no schedd named {name}. Its schedds are {', '.join(sorted(known))}"
    raise CallError(Failure(Cause.NOT_LISTED, reason, local=True))
