"""Reads a schedd's transaction log, to know what a wipe destroys, what a kill cuts short, and which jobs were moved."""

from collections import Counter, defaultdict
from collections.abc import Iterable, Iterator
from pathlib import Path

from benchmarks.chaos.event_order import WITH_EVENTS, called_for
from benchmarks.chaos.evidence import REMOVED, Move

DESTROY, SET, UNSET, BEGIN, COMMIT = "102", "103", "104", "105", "106"


def copies_in(log: str) -> list[tuple[str, str]]:
    """The name and the remote id of each of our jobs in the queue."""
    return [(ad["ChaosName"].strip('"'), job) for job, ad in _queue(log).items() if "ChaosName" in ad]


def being_dropped(log: str) -> list[str]:
    """The names of the removed jobs in the queue whose end is the schedd's own to log: no manager has or had it."""
    return [
        ad["ChaosName"].strip('"')
        for ad in _queue(log).values()
        if "ChaosName" in ad
        and ad.get("JobStatus") == str(REMOVED)
        and not any(word in ad.get("Managed", "") for word in ('"External"', '"ScheddDone"'))
        and not ad.get("GridJobId", "").startswith('"')
    ]


def _queue(log: str) -> dict[str, dict[str, str]]:
    """Each job's expressions as they are at the end of the log, by its id."""
    ads: dict[tuple[int, int], dict[str, str]] = defaultdict(dict)
    for operation, key, *rest in _committed(log):
        if operation in (SET, UNSET, DESTROY):
            cluster, proc = map(int, key.split("."))
            if operation == SET:
                ads[cluster, proc][rest[0]] = rest[1]
            elif operation == UNSET:
                ads[cluster, proc].pop(rest[0], None)
            else:
                ads.pop((cluster, proc), None)
    # A job inherits from its cluster's ad, which has the proc id -1.
    return {f"{cluster}.{proc}": ads.get((cluster, -1), {}) | ad for (cluster, proc), ad in ads.items() if proc >= 0}


def all_logs(spool: Path) -> list[str]:
    """Oldest first. A schedd begins a new one when it restarts."""
    old = sorted(spool.glob("job_queue.log.[0-9]*"), key=lambda path: int(path.suffix[1:]))
    return [path.read_text(errors="replace") for path in (*old, spool / "job_queue.log")]


def moves_in(logs: Iterable[str]) -> dict[str, list[Move]]:
    """By job id. A job is submitted with its cluster's GridResource, and each log begins by repeating the queue."""
    moves: dict[str, list[Move]] = defaultdict(list)
    resources: dict[tuple[int, int], str] = {}
    copies: dict[str, str] = {}
    for operation, key, *rest in (record for log in logs for record in _committed(log)):
        if operation != SET or not rest[1].startswith('"'):
            continue
        (cluster, proc), name, text = map(int, key.split(".")), rest[0], rest[1].strip('"')
        if name == "GridJobId" and text:
            copies[key] = text.split()[-1]
        elif name == "GridResource":
            if proc >= 0 and text != resources.get((cluster, proc), resources[cluster, -1]):
                moves[key].append(Move(text, copies.pop(key, None)))
            resources[cluster, proc] = text
    return moves


def events_called_for(logs: Iterable[str]) -> dict[str, Counter[int]]:
    """By job id. Each log begins by repeating the queue, which changes nothing."""
    found: dict[str, Counter[int]] = defaultdict(Counter)
    values: dict[tuple[str, str], object] = {}
    for operation, key, *rest in (record for log in logs for record in _committed(log)):
        if operation == SET and rest[0] in WITH_EVENTS and not key.endswith(".-1"):
            new = {"undefined": None, "true": True, "false": False}.get(rest[1], rest[1])
            new = int(rest[1]) if rest[1].isdigit() else new
            found[key].update(called_for(rest[0], values.get((key, rest[0])), new))
            values[key, rest[0]] = new
    return found


def _committed(log: str) -> Iterator[list[str]]:
    pending: list[list[str]] | None = None
    for line in log.split("\n")[:-1]:
        record = line.split(" ", 3)
        if record[0] == BEGIN:
            pending = []
        elif record[0] == COMMIT:
            yield from pending or ()
            pending = None
        elif pending is None:
            yield record
        else:
            pending.append(record)
