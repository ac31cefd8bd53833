"""Makes sure that the stock gridmanager won't claim the jobs that we manage."""

import os

import htcondor2
import psutil

from gridmanager.access_point import stock_wrapper
from gridmanager.access_point.reader import location, running_settings
from gridmanager.bindings.ads import Ad, text
from gridmanager.bindings.errors import classify
from gridmanager.bindings.queue import Queue
from gridmanager.workers.messages import Conflict, FindConflict

_MEND = "Add the output of `gridmanager condor-config` to HTCondor's configuration, then run condor_reconfig."


def find_conflict(request: FindConflict) -> Conflict | None:
    where = location(request.name)
    try:
        settings = running_settings(where)
        program, arguments, pid = (settings.get(name) or "" for name in ("GRIDMANAGER", "GRIDMANAGER_ARGS", "PID"))
    except htcondor2.HTCondorException:
        program = ""
    if not program:
        Queue(text(where, "MyAddress") or "").answers()
        return Conflict("the schedd does not reveal its GRIDMANAGER setting, so a second manager can't be ruled out.")
    if os.path.basename(program) not in ("true", "false"):  # With one of these there is no stock gridmanager at all.
        if os.path.basename(program) != stock_wrapper.NAME:
            return Conflict(f"the schedd gives these jobs to {program} too. {_MEND}")
        if stock_wrapper.leave_option(request.constraint) not in arguments.split():
            return Conflict(f"the schedd's GRIDMANAGER_ARGS was made for another local.constraint. {_MEND}")
    if rivals := _rivals(pid, request.constraint):
        return Conflict(
            "a condor_gridmanager that started before the change still claims these jobs."
            f" Stop it with `kill {' '.join(rivals)}`: its jobs carry on, and the schedd starts one for the rest.",
            passing=True,
        )
    return _write_problem(where)


def _rivals(schedd: str, constraint: str) -> list[str]:
    """This schedd's stock gridmanagers, and any that its last run left behind, that don't leave our jobs alone."""
    found = []
    for process in psutil.process_iter():
        try:
            if not process.name().startswith("condor_gridmana") or process.status() == psutil.STATUS_ZOMBIE:
                continue
            # The schedd starts one every few seconds. As it starts and as it exits, a process shows no arguments.
            command = " ".join(process.cmdline())
            if not command or stock_wrapper.exclusion(constraint) in command:
                continue
            parent = process.parent()
            if parent and parent.name() == "condor_schedd":
                ours = str(parent.pid) == schedd
            else:
                ours = process.environ().get("CONDOR_CONFIG") == os.environ.get("CONDOR_CONFIG")
        except psutil.Error:
            continue
        if ours:
            found.append(str(process.pid))
    return found


def _write_problem(where: Ad) -> Conflict | None:
    htcondor2.param["SEC_CLIENT_AUTHENTICATION"] = "REQUIRED"
    if (problem := _ping_for_write(where)) is None:
        return None
    htcondor2.param["SEC_FS_ENFORCE_CHANNEL_BINDING"] = "false"  # For this one question, in this one child.
    Queue(text(where, "MyAddress") or "").answers()
    if _ping_for_write(where) is None:
        return Conflict(
            "the schedd predates FS channel binding, which these bindings insist on, so no write would be accepted."
            " Upgrade HTCondor, or accept the weaker check with SEC_FS_ENFORCE_CHANNEL_BINDING = false in its"
            " configuration."
        )
    return Conflict(f"the schedd refuses writes from this host: {problem}. Check ALLOW_WRITE and FS authentication.")


def _ping_for_write(where: Ad) -> str | None:
    try:
        htcondor2.ping(where, "WRITE")
    except htcondor2.HTCondorException as error:
        return classify(str(error)).reason
    return None
