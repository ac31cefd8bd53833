"""Turns local job ads into the submit description of their remote copies."""

import os
import re
from collections.abc import Mapping, Sequence
from typing import Any

from gridmanager.bindings import attributes
from gridmanager.bindings.ads import Ad, source, text
from gridmanager.bindings.expressions import in_plain_ascii, literal
from gridmanager.bindings.queue import submit_description
from gridmanager.core.ids import submitter_of
from gridmanager.core.jobs import LocalJob
from gridmanager.drivers import files

STAGE_IN_LIMIT = 8 * 3600  # Seconds after which a copy that never got its input removes itself.
SHADOW_LEASE = 2400  # Seconds. Without one, the site's shadow can't reconnect to a running job.

_NOT_SENT = frozenset(name.lower() for name in attributes.NOT_SENT)
_ALTERNATIVE_SPELLINGS = ({"args", "arguments"}, {"env", "envdelim", "environment"})
# Macro expansion rescans what it has put in, and then trips over these.
_UNSPELLABLE = re.compile(r"\$\$\$|(?<!\$)\$(\(DOLLAR|\w*\([^()]*[($])", re.IGNORECASE)
_UNSTAGED = "(StageInFinish > 0) =!= true"
_FIXED = {
    **dict.fromkeys(attributes.ZEROED_AT_SITE, "0"),
    **dict.fromkeys(("RemoteWallClockTime", "RemoteUserCpu", "RemoteSysCpu"), "0.0"),
    "ExitBySignal": "false",
    "JobUniverse": "5",
    "JobLeaseDuration": str(SHADOW_LEASE),
    "PeriodicRemove": f"{_UNSTAGED} && time() > QDate + {STAGE_IN_LIMIT}",
}
# A site removes a copy whose input was cut off. Keeping it in the queue is what tells us that it never ran.
_KEEP = f"(JobStatus == 4 || (JobStatus == 3 && {_UNSTAGED} && time() < QDate + {STAGE_IN_LIMIT}))"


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


def build(job: LocalJob, ad: Ad, lease_expiry: int | None) -> dict[str, str]:
    """The copy's attributes, as expressions."""
    local = source(ad)
    copy = {name.lower(): (name, "undefined") for name in attributes.SUBMIT_DEFAULTS}
    overrides = {}
    for name, expression in local.items():
        lower = name.lower()
        if lower.startswith("remote_") and len(name) > 7:
            overrides[lower[7:]] = (name[7:], expression)
        elif lower not in _NOT_SENT and not lower.startswith("submit_"):
            copy[lower] = (name, expression)

    ours = {**_FIXED, "LeaveJobInQueue": _KEEP, "Cmd": literal(files.executable(ad))}
    ours.update((name, literal(path)) for name, path in output_paths(ad).items())
    if (inputs := files.expanded_inputs(ad)) is not None:
        ours["TransferInput"] = literal(inputs)
    if lease_expiry:
        ours.update(TimerRemove=str(lease_expiry), LeaveJobInQueue=f"{_KEEP} && time() < TimerRemove")
    copy.update((name.lower(), (name, expression)) for name, expression in ours.items())

    for spellings in _ALTERNATIVE_SPELLINGS:
        if spellings & overrides.keys():
            copy.update((lower, (copy[lower][0], "undefined")) for lower in spellings & copy.keys())
    copy.update((lower, (copy.get(lower, pair)[0], pair[1])) for lower, pair in overrides.items())
    # These come last. Whatever the job asks, the copy must be known for ours, and must wait for its input.
    copy["submitterid"] = ("SubmitterId", literal(submitter_of(job.global_id)))
    copy["submitterglobaljobid"] = ("SubmitterGlobalJobId", literal(job.global_id))
    for lower in ("jobstatus", "holdreasoncode", "stageinfinish", "clusterid", "procid"):
        copy.pop(lower, None)
    return {name: expression for name, expression in copy.values() if name.isascii() and name.isidentifier()}


def _carried(expression: str) -> str:
    """The expression as a submit description must spell it to leave it unchanged."""
    if not expression.isprintable() or _UNSPELLABLE.search(expression):
        return in_plain_ascii(expression)
    # A pair passes through as it is, and must: the site fills in `$$(Name)` only where it sees it written.
    return re.sub(r"(?<!\$)\$(?!\$)", "$(DOLLAR)", expression)


def description(copies: Sequence[Mapping[str, str]]) -> tuple[Any, list[dict[str, str]]]:
    """One cluster for copies that have the same attribute names: what they share, and a row for each."""
    first = copies[0]
    varying = [name for name, shared in first.items() if any(copy[name] != shared for copy in copies)]
    lines = {f"MY.{name}": _carried(expression) for name, expression in first.items()}
    lines.update((f"MY.{name}", f"$(item{column})") for column, name in enumerate(varying))
    rows = [
        {"item": "job", **{f"item{column}": _carried(copy[name]) for column, name in enumerate(varying)}}
        for copy in copies
    ]
    return submit_description({"executable": "/bin/true", **lines}), rows  # `MY.Cmd` takes the executable's place.
