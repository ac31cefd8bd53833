"""The jobs whose event logs may lack an event. Each has a fact, which lists the events that were on their way."""

from collections.abc import Iterable

from gridmanager.core.jobs import DONE, ENDED, EXTERNAL, LocalJob, Status
from gridmanager.core.plans.changes import Kind
from gridmanager.core.plans.log_state import CopyAge
from gridmanager.service.state.facts import Facts
from gridmanager.service.state.fleet import Logged, TrackedJob

FACT = "unlogged"
OUR_HOLD_FACT = "our_hold"  # We have logged a hold, and the schedd may have logged its release first.
_NEW_COPY = "new"
_KEPT = ("event_logs", "followed")  # A database that lacks this fact is new, and knows nothing of earlier events.


def note(store: Facts, local: LocalJob, kinds: Iterable[Kind] = (), new_copy: bool = False) -> None:
    words = {*_words(store, local), *map(str, kinds), *([_NEW_COPY, _made_in(local)] if new_copy else [])}
    store.set_fact(FACT, local.global_id, " ".join(sorted(words)))


def expected(store: Facts, local: LocalJob) -> list[Kind]:
    return [Kind(int(word)) for word in _words(store, local) if word.isdigit()]


def take_new_copy(store: Facts, local: LocalJob) -> bool:
    """Whether nobody has yet tried to log its copy. A search can't tell if the site has handed an old id out again."""
    if is_new := _NEW_COPY in (words := _words(store, local)):
        store.set_fact(FACT, local.global_id, " ".join(word for word in words if word != _NEW_COPY))
    return is_new


def copy_age(store: Facts, local: LocalJob) -> CopyAge:
    return CopyAge.THIS_STATUS if _made_in(local) in _words(store, local) else CopyAge.ANY


def _made_in(local: LocalJob) -> str:
    """Names the stay in a status during which a copy was made."""
    return f"since:{local.entered}"


def _words(store: Facts, local: LocalJob) -> list[str]:
    return store.facts(FACT).get(local.global_id, "").split()


def clear(store: Facts, local: LocalJob) -> None:
    store.drop_fact(FACT, local.global_id)


def set_logged(store: Facts, job: TrackedJob, logged: Logged | None) -> None:
    """A hold is stored too, until the job is handed back, so that a restart still looks for an early release."""
    job.logged = logged
    if logged and logged.status is Status.HELD:
        store.set_fact(OUR_HOLD_FACT, job.local.global_id, "")
    else:
        store.drop_fact(OUR_HOLD_FACT, job.local.global_id)


def is_behind(store: Facts, job: TrackedJob) -> bool:
    """A job that has left our hold before it was handed back may have had its release logged first."""
    left_early = job.logged is not None and job.logged.status is Status.HELD and not job.logged.is_about(job.local)
    return left_early or job.local.global_id in store.facts(FACT)


def found(store: Facts, local: LocalJob) -> None:
    """For a job that is new to this process. Whoever had it before may have logged its hold or its end."""
    if local.status in ENDED:
        doubtful = local.managed == EXTERNAL or (local.managed != DONE and bool(local.grid_job_id))
    else:
        doubtful = local.status is Status.HELD and local.managed == EXTERNAL
    doubtful = doubtful or local.global_id in store.facts(OUR_HOLD_FACT)
    if doubtful or (local.claimed and _KEPT[1] not in store.facts(_KEPT[0])):
        note(store, local)


def all_found(store: Facts) -> None:
    store.set_fact(*_KEPT, "")
