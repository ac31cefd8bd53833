"""Points finished copies at the staging folder, since the bindings write where a copy's ad says.

Each value that we set is an expression that gives the staging folder only in our own children, which are told apart by
a ClassAd user map. So condor_gridmanager, if it takes over at any moment, fetches to where the job said.
"""

import os
from collections import defaultdict
from collections.abc import Mapping

from gridmanager.bindings.ads import Ad, has, is_blank, number, source, text, value
from gridmanager.bindings.expressions import Expression, literal, operand
from gridmanager.bindings.queue import Queue
from gridmanager.drivers.condor import copy as copies

# HTCondor reads its user maps only with its configuration, which the fork server does after it has set these.
ENVIRONMENT = {
    "_CONDOR_TOOL_CLASSAD_USER_MAP_NAMES": "gridmanager",
    "_CONDOR_CLASSAD_USER_MAPDATA_gridmanager": "* fetch staged",
}
_IN_OUR_CHILD = 'userMap("gridmanager", "fetch") =?= "staged"'
_STAGED = {"Iwd": 'strcat("./", ClusterId, ".", ProcId)', "TransferOutputRemaps": '""'}


def redirect(queue: Queue, jobs: Mapping[str, tuple[Ad, Ad]]) -> dict[str, str]:
    """Takes each local ad and its copy by remote id. Returns the reason for each copy that the site won't change."""
    edits: dict[tuple[str, str], list[str]] = defaultdict(list)
    for remote_id, (ad, copy) in jobs.items():
        for edit in changes(ad, copy).items():
            edits[edit].append(remote_id)
    refused: dict[str, str] = {}
    for (name, expression), remote_ids in edits.items():
        refused |= queue.set_each([each for each in remote_ids if each not in refused], name, Expression(expression))
    return refused


def changes(ad: Ad, copy: Ad) -> dict[str, str]:
    """The expressions to set in a finished copy. Most are the same for all copies, and so take one edit."""
    found, settings = {}, copies.output_settings(ad)
    for name, staged in _STAGED.items():
        if name == "Iwd" or not _is_unset(copy, name):
            kept = copies.KEPT_AS[name]
            usual = kept if text(copy, kept) == settings[name] else operand(settings[name])
            found[f"SUBMIT_{name}"] = f"ifThenElse({_IN_OUR_CHILD}, {staged}, {usual})"
    if not _is_unset(copy, "UserLog"):  # Its path would act as one more remap.
        found["SUBMIT_UserLog"] = literal(None)
    # The transfer fails for a file that the copy lacks.
    failed = value(copy, "ExitBySignal") is True or number(copy, "ExitCode") != number(copy, "JobSuccessExitCode")
    if copies.only_on_success(ad) and failed and not text(copy, "SpooledOutputFiles"):
        found["SpooledOutputFiles"] = literal("")
        # Older execute nodes keep not even the streams of such a job. That shows when a first fetch has failed.
        if number(copy, "StageOutStart") and "Cedar" not in source(copy).get("TransferOutputStats", ""):
            found.update(dict.fromkeys(("Out", "Err"), literal(os.devnull)))
    return found


def _is_unset(copy: Ad, name: str) -> bool:
    return is_blank(copy, f"SUBMIT_{name}" if has(copy, f"SUBMIT_{name}") else name)
