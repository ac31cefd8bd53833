"""ARC's names for a job's state, and when to believe them."""

from functools import lru_cache

from gridmanager.core.jobs import Status

BEFORE_INPUT = ("ACCEPTING", "ACCEPTED", "PREPARING")  # In these, a job may still lack its input.
BEFORE_BATCH = (*BEFORE_INPUT, "PREPARED")
IN_BATCH_QUEUE = ("QUEUING", "HELD")
_WAITING = (*BEFORE_BATCH, "SUBMITTING", *IN_BATCH_QUEUE)
_STARTED = ("RUNNING", "EXITINGLRMS", "EXECUTED", "FINISHING")
OVER = ("FINISHED", "FAILED", "KILLED", "WIPED")

STATUSES = {
    **dict.fromkeys(_WAITING, Status.IDLE),
    **dict.fromkeys(_STARTED, Status.RUNNING),
    **dict.fromkeys(OVER, Status.COMPLETED),
}
_RANKS = {site_status: rank for rank, site_status in enumerate((*_WAITING, *_STARTED))}


def needs_proof(known: str | None, said: str) -> bool:
    """Until its information system has seen a job, a site calls it RUNNING in the queue, and has no exit code."""
    return said != known and STATUSES.get(said, Status.IDLE) is not Status.IDLE


@lru_cache(maxsize=1024)
def without_proof(known: str | None, said: str) -> str | None:
    """The status to go by, if the site's bare status is enough."""
    return None if needs_proof(known, said) else believed(known, said, False)


def believed(known: str | None, said: str, proven: bool) -> str:
    """The status to go by, after `known`. A site's answers come from a cache, and now and then step back.

    KILLING, OTHER and statuses that we don't know say nothing of whether the job has started.
    """
    if said not in STATUSES or (needs_proof(known, said) and not proven):
        return known if known in STATUSES else "SUBMITTING"
    if known in _RANKS and said in _RANKS and said not in IN_BATCH_QUEUE:  # A batch system can requeue a job.
        return max(known, said, key=_RANKS.__getitem__)
    return said
