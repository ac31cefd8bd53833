"""What a job's event log must look like, whatever has happened to the job and to the service."""

from collections import Counter
from collections.abc import Iterator, Sequence

from benchmarks.chaos.evidence import HELD, IDLE, RUNNING

EXECUTE, EVICTED, TERMINATED, HOLD, RELEASE, UP, DOWN, GRID_SUBMIT, UNKNOWN, KNOWN = 1, 4, 5, 12, 13, 25, 26, 27, 29, 30
WITH_EVENTS = ("GridJobId", "JobStatus", "GridResourceUnavailableTime", "CurrentStatusUnknown")


def called_for(name: str, old: object, new: object) -> list[int]:
    """The event for a change of one of the job's attributes."""
    if name == "GridJobId":
        return [GRID_SUBMIT] if new and new != old else []
    if name == "JobStatus" and new != old:
        return {RUNNING: [EXECUTE], HELD: [HOLD], IDLE: [EVICTED] if old == RUNNING else []}.get(new, [])
    if name in WITH_EVENTS[2:] and bool(new) != bool(old):
        return [(UP, DOWN)[bool(new)] if name == "GridResourceUnavailableTime" else (KNOWN, UNKNOWN)[bool(new)]]
    return []


def miscounts(log: Sequence[int], wanted: Counter[int]) -> Iterator[str]:
    """A run that no poll saw is logged too, though the job's status never showed it.

    A start that is logged only after a quick hold and release stands for the return to that run as well.
    """
    logged = Counter(log)
    for event in (GRID_SUBMIT, DOWN, UP, UNKNOWN, KNOWN, HOLD, EXECUTE, EVICTED) if wanted else ():
        least = min(wanted[event], max(wanted[event] - wanted[HOLD], 1)) if event == EXECUTE else wanted[event]
        if logged[event] < least or (logged[event] > wanted[event] and event not in (EXECUTE, EVICTED)):
            yield f"its queue calls for {wanted[event]} of event {event:03}, and its log is {list(log)}"


def disorder(log: Sequence[int], early_releases: int = 0) -> Iterator[str]:
    """Up to `early_releases` may come just before their hold, if they are repeated after it."""
    events = list(log)
    for beginning, end in ((DOWN, UP), (UNKNOWN, KNOWN), (HOLD, RELEASE)):
        is_open, pairs = False, [event for event in events if event in (beginning, end)]
        for place, event in enumerate(pairs):
            if event == RELEASE and not is_open and early_releases and pairs[place + 1 : place + 3] == [HOLD, RELEASE]:
                early_releases -= 1
            elif is_open == (event == beginning):
                yield f"event {event:03} is out of turn in {events}"
                break
            else:
                is_open = not is_open
    last = None
    for event in (each for each in events if each in (GRID_SUBMIT, EXECUTE, EVICTED, HOLD, RELEASE, TERMINATED)):
        if (event, last) in ((EXECUTE, EXECUTE), (EXECUTE, None), (EVICTED, EVICTED), (EVICTED, GRID_SUBMIT)):
            yield f"event {event:03} is out of turn in {events}"
        last = event
