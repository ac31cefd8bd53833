"""Turns local job ads into the submit description of their remote copies."""

import os
import re
from collections.abc import Hashable, Mapping, Sequence
from functools import lru_cache
from typing import Any

from gridmanager.bindings import attributes
from gridmanager.bindings.ads import Ad, number, source, text, value
from gridmanager.bindings.configuration import override
from gridmanager.bindings.expressions import in_plain_ascii, literal
from gridmanager.bindings.queue import submit_description
from gridmanager.core.ids import submitter_of
from gridmanager.core.jobs import LocalJob
from gridmanager.drivers import files
from gridmanager.drivers.condor import usage

STAGE_IN_LIMIT = 8 * 3600  # Seconds for which a copy that never got its input is kept as proof of that.
SHADOW_LEASE = 2400  # Seconds. Without one, the site's shadow can't reconnect to a running job.

# A copy keeps these twice, so that one edit can point all copies at a staging folder: see redirection.py.
KEPT_AS = {"Iwd": "GridManagerOutputFolder", "TransferOutputRemaps": "GridManagerOutputRemaps"}

_NOT_SENT = frozenset(name.lower() for name in attributes.NOT_SENT)
_ALTERNATIVE_SPELLINGS = ({"args", "arguments"}, {"env", "envdelim", "environment"})
# Macro expansion rescans what it has put in, and then trips over these.
_UNSPELLABLE = re.compile(r"\$\$\$|(?<!\$)\$(\(DOLLAR|\w*\([^()]*[($])", re.IGNORECASE)
_ESCAPED_FOR_THE_SITE = re.compile(r"\\044\\044(\([^()\\]+\))")  # `$$(Name)`, as `in_plain_ascii` spells it.
UNSTAGED = "(StageInFinish > 0) =!= true"
_FIXED = {
    **dict.fromkeys(attributes.ZEROED_AT_SITE, "0"),
    **dict.fromkeys(("RemoteWallClockTime", "RemoteUserCpu", "RemoteSysCpu"), "0.0"),
    **dict.fromkeys(("CumulativeRemoteUserCpu", "CumulativeRemoteSysCpu"), "0.0"),
    "ExitBySignal": "false",
    "JobUniverse": "5",
    "PeriodicRemove": f"{UNSTAGED} && time() > QDate + {STAGE_IN_LIMIT}",
}
# A site removes a copy whose input was cut off. Keeping it in the queue is what tells us that it never ran.
KEEP = f"(JobStatus == 4 || (JobStatus == 3 && {UNSTAGED} && time() < QDate + {STAGE_IN_LIMIT}))"
# condor_submit gives none of these to a job for a batch system, and no slot would match one that has moved from there.
_REQUESTS = {"RequestCpus": "1", "RequestMemory": "128", "RequestDisk": "DiskUsage"}
_LEASE_TO_COME = "GridManagerLeaseToCome"
_SHADOW_RECONNECTS = (5, 10, 11, 13)  # Universes: vanilla, java, parallel and vm.
# HTCondor takes an empty one of these for the name of a file.
_WHEN_EMPTY = {
    **dict.fromkeys(("x509userproxy", "scitokensfile", "outputdestination", "transferplugins"), "undefined"),
    **dict.fromkeys(("in", "out", "err"), literal(os.devnull)),
}
# The options whose files we open here, where `$$(...)` is never filled in.
_LOCAL_FILES = {
    "Cmd": "executable",
    "In": "input",
    "Out": "output",
    "Err": "error",
    "Iwd": "initialdir",
    "TransferInput": "transfer_input_files",
    "TransferOutputRemaps": "transfer_output_remaps",
}

# A schedd keeps one value of these for a whole cluster.
_OF_THE_CLUSTER = ("jobuniverse", "projectname", "owner", "user", "osuser", "jobsetname")
# With these, a cluster's jobs run as one or share their input, or the submit engine treats the first one differently.
_NEEDS_OWN_CLUSTER = re.compile(
    r"wantparallelscheduling|commoninput|requestedcatalog|containeriscommon|ocuwanted|cron(minute|hour|day|month)"
    r"|deferraltime|successcheckpointexitcode|outputdirectory|jobmaterialize"
)
_OWN_ID = re.compile(r"\b(ClusterId|ProcId)\b", re.IGNORECASE)

# This host's settings for condor_submit have had their say when the user submitted the job.
_SUBMIT_SETTINGS = {
    **dict.fromkeys(("SUBMIT_ATTRS", "SUBMIT_EXPRS", "SYSTEM_SUBMIT_ATTRS", "PROTECTED_URL_TRANSFER_MAPFILE"), ""),
    **{f"JOB_DEFAULT_{each}": "" for each in ("REQUESTCPUS", "REQUESTDISK", "REQUESTGPUS", "REQUESTMEMORY")},
    **dict.fromkeys(("JOB_DEFAULT_LEASE_DURATION", "JOB_DEFAULT_NOTIFICATION"), ""),
    **dict.fromkeys(("DEFAULT_RANK", "DEFAULT_RANK_VANILLA", "APPEND_RANK", "APPEND_RANK_VANILLA"), ""),
    **dict.fromkeys(("APPEND_REQUIREMENTS", "APPEND_REQ_VANILLA"), ""),
    **dict.fromkeys(("SUBMIT_FACTORY_JOBS_BY_DEFAULT", "SUBMIT_INSERT_DEFAULT_POLICY_EXPRS"), "false"),
    "SUBMIT_SYNTHESIZE_COMMON_INPUT_FILES": "false",
}
# With these given, the engine derives nothing from a cluster's first job. The copy's own attributes replace them all.
_NEUTRAL_JOB = {
    "universe": "vanilla",
    "executable": "/bin/true",
    "should_transfer_files": "YES",
    "when_to_transfer_output": "ON_EXIT",
    **dict.fromkeys(("input", "output", "error"), os.devnull),
}


def output_paths(ad: Ad) -> dict[str, str]:
    """`Out`, `Err` and the remaps as the site needs them: it would put every file that comes back into `Iwd`."""
    paths: dict[str, str] = {}
    remaps = [text(ad, "TransferOutputRemaps") or ""]
    out = text(ad, "Out")
    for name, stand_in in (("Out", "_condor_stdout"), ("Err", "_condor_stderr")):
        path = text(ad, name)
        if not path or "/" not in path or path == os.devnull:
            continue
        if name == "Err" and path == out:
            paths[name] = paths["Out"]  # Under two names, one stream would overwrite the other.
            continue
        paths[name] = stand_in
        remaps.append(f"{stand_in}=" + path.replace(";", "\\;"))
    if any(remaps):
        # The space, which is trimmed, keeps a backslash at the end of a path from escaping the separator.
        paths["TransferOutputRemaps"] = " ;".join(filter(None, remaps))
    return paths


def output_settings(ad: Ad) -> dict[str, str]:
    """`Iwd`, `Out`, `Err` and the remaps as the job's copy is given them."""
    paths = output_paths(ad)
    names = ("Iwd", "Out", "Err", "TransferOutputRemaps")
    return {name: text(ad, f"remote_{name}") or paths.get(name) or text(ad, name) or "" for name in names}


def unsupported(ad: Ad) -> str | None:
    """A hold reason, if the job asks for what can't work at a site."""
    for name, option in _LOCAL_FILES.items():
        if value(ad, files.sent_as(ad, "TransferExecutable" if name == "Cmd" else f"Transfer{name}")) is False:
            continue
        paths = (text(ad, files.sent_as(ad, name)) or "").split("," if name == "TransferInput" else "\0")
        if any("$$(" in path and files.is_file(path.strip()) for path in paths):
            return (
                f"$$() in {option} would be filled in only at the site, and the job's files are here."
                " Correct the job, then release it."
            )
    return None


def only_on_success(ad: Ad) -> bool:
    return (text(ad, files.sent_as(ad, "WhenToTransferOutput")) or "").upper().replace("_", "") == "ONSUCCESS"


def build(job: LocalJob, ad: Ad, spool: str | None) -> dict[str, str]:
    """The copy's attributes, as expressions. `spool` is that of the job's schedd. A lease is begun by `with_lease`."""
    copy = {name.lower(): (name, "undefined") for name in attributes.SUBMIT_DEFAULTS}
    copy |= {name.lower(): (name, each) for name, each in _REQUESTS.items() if job.origin}
    overrides = {}
    for name, expression in usage.as_submitted(ad, source(ad)).items():
        if lower := _sent_under(name):
            copy[lower] = (name, expression)
        elif len(name) > 7 and name[:7].lower() == "remote_":
            overrides[name[7:].lower()] = (name[7:], expression)
    copy.update((name.lower(), (name, each)) for name, each in _defaults(ad, bool(job.lease), spool).items())

    for spellings in _ALTERNATIVE_SPELLINGS:
        if spellings & overrides.keys():
            copy.update((lower, (copy[lower][0], "undefined")) for lower in spellings & copy.keys())
    copy.update((lower, (copy.get(lower, pair)[0], pair[1])) for lower, pair in overrides.items())

    # These come last. Whatever the job asks, the copy must be known for ours, and must wait for its input.
    last = {"SubmitterId": literal(submitter_of(job.global_id)), "SubmitterGlobalJobId": literal(job.global_id)}
    last.update((KEPT_AS[name], literal(each)) for name, each in output_settings(ad).items() if name in KEPT_AS)
    if text(ad, files.sent_as(ad, "TransferInput")):
        last["TransferInput"] = literal(",".join(files.inputs(ad)))
    # A site streams only as far as its own spool, and then leaves that file out of what it sends back.
    last.update((name, "false") for name in ("StreamIn", "StreamOut", "StreamErr") if name.lower() in copy)
    copy.update((name.lower(), (name, expression)) for name, expression in last.items())
    for lower in ("jobstatus", "holdreasoncode", "stageinfinish", "clusterid", "procid"):
        copy.pop(lower, None)
    return {
        name: _WHEN_EMPTY.get(lower, expression) if expression == '""' else expression
        for lower, (name, expression) in copy.items()
        if name.isascii() and name.isidentifier()
    }


def with_lease(copy: Mapping[str, str], expiry: int) -> dict[str, str]:
    """`expiry` is on the site's clock."""
    return {**copy, "TimerRemove": str(expiry)} if copy.get("TimerRemove") == _LEASE_TO_COME else dict(copy)


@lru_cache(maxsize=4096)
def _sent_under(name: str) -> str | None:
    """The name in lower case, if the copy gets that attribute as it is."""
    lower = name.lower()
    is_override = lower.startswith("remote_") and len(name) > 7
    is_ours = lower in _NOT_SENT or lower.startswith(("submit_", "gridmanager")) or name.endswith("_RAW")
    return None if is_override or is_ours else lower


def _defaults(ad: Ad, has_lease: bool, spool: str | None) -> dict[str, str]:
    """What replaces the job's own attributes, unless it has `remote_` ones."""
    ours = {**_FIXED, **usage.earlier(ad), "LeaveJobInQueue": KEEP, "Cmd": literal(files.executable(ad, spool))}
    ours.update((name, literal(path)) for name, path in output_paths(ad).items())
    if has_lease:
        ours.update(TimerRemove=_LEASE_TO_COME, LeaveJobInQueue=f"{KEEP} && time() < TimerRemove")
    if (number(ad, "remote_JobUniverse") or 5) in _SHADOW_RECONNECTS:
        ours["JobLeaseDuration"] = str(SHADOW_LEASE)
    if only_on_success(ad):  # Otherwise this would make the site drop the output of a job that fails.
        ours["JobSuccessExitCode"] = str(number(ad, "JobSuccessExitCode") or 0)
    return ours


def cluster_key(copy: Mapping[str, str]) -> Hashable:
    """Copies with equal keys mean the same in one remote cluster as each would in its own."""
    values = {name.lower(): expression for name, expression in copy.items()}
    names = frozenset(copy)
    alone = (
        values["jobuniverse"] not in ("5", "9") or _need_own_cluster(names) or any(map(_reads_own_id, copy.values()))
    )
    return copy["SubmitterGlobalJobId"] if alone else (names, *map(values.get, _OF_THE_CLUSTER))


@lru_cache(maxsize=16)
def _need_own_cluster(names: frozenset[str]) -> bool:
    return any(_NEEDS_OWN_CLUSTER.match(name.lower()) for name in names)


@lru_cache(maxsize=256)
def _reads_own_id(expression: str) -> bool:
    is_text = expression.startswith('"') and expression.count('"') == 2 and "$$(" not in expression
    return not is_text and bool(_OWN_ID.search(expression))


def _carried(expression: str) -> str:
    """The expression as a submit description must spell it to leave it unchanged."""
    if not expression.isprintable() or _UNSPELLABLE.search(expression):
        return _ESCAPED_FOR_THE_SITE.sub(r"$$\1", in_plain_ascii(expression))
    # A pair passes through as it is, and must: the site fills in `$$(Name)` only where it sees it written.
    return re.sub(r"(?<!\$)\$(?!\$)", "$(DOLLAR)", expression)


def description(copies: Sequence[Mapping[str, str]]) -> tuple[Any, list[dict[str, str]]]:
    """One cluster for copies that have the same `cluster_key`: what they share, and a row for each."""
    for setting, neutral in _SUBMIT_SETTINGS.items():
        override(setting, neutral)
    first = copies[0]
    varying = [name for name, shared in first.items() if any(copy[name] != shared for copy in copies)]
    lines = {f"MY.{name}": _carried(expression) for name, expression in first.items()}
    lines.update((f"MY.{name}", f"$(item{column})") for column, name in enumerate(varying))
    rows = [
        {"item": "job", **{f"item{column}": _carried(copy[name]) for column, name in enumerate(varying)}}
        for copy in copies
    ]
    return submit_description({**_NEUTRAL_JOB, **lines}), rows
