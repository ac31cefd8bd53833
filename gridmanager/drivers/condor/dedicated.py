"""Spares a schedd whose dedicated scheduler crashes when one of its jobs starts while another waits."""

import htcondor2

from gridmanager.bindings.ads import Ad, number, text, value
from gridmanager.bindings.expressions import status_in
from gridmanager.bindings.queue import Queue
from gridmanager.core.jobs import AWAITS_INPUT, Status
from gridmanager.core.releases import release_of
from gridmanager.drivers import files

ONE_AT_A_TIME = "a parallel job waits there, and a second would crash its release of HTCondor"
# The first release with the fault, and the first without it, in each series.
_FAULTY = (((10, 2), (23, 0, 25)), ((23, 1), (23, 10, 25)), ((24, 0), (24, 0, 8)), ((24, 1), (24, 8)))
_WAITING = (
    "(JobUniverse == 11 || WantParallelScheduling)"
    f" && ({status_in(Status.IDLE)} || {status_in(Status.HELD)} && HoldReasonCode =?= {AWAITS_INPUT})"
)


def is_parallel(ad: Ad) -> bool:
    return number(ad, "remote_JobUniverse") == 11 or bool(value(ad, files.sent_as(ad, "WantParallelScheduling")))


def must_wait(queue: Queue, submitter: str) -> bool:
    """`submitter` is a copy's `SubmitterId`, as an expression. Others' jobs don't count: they might never let up."""
    if not queue.query(f"SubmitterId =?= {submitter} && {_WAITING}", ["ClusterId"], limit=1):
        return False
    with queue.calling(reading=True):
        try:
            [own] = htcondor2.Collector(queue.address).query(htcondor2.AdType.Schedd, None, ["CondorVersion"])
        except (htcondor2.HTCondorException, ValueError):  # A site may keep its own ad to itself.
            return True
    release = release_of(text(own, "CondorVersion") or "")
    return any(first <= release < mended for first, mended in _FAULTY)
