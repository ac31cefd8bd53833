"""Reads a schedd's transaction log, to know exactly what a wipe destroys, and which jobs were moved."""

from collections import defaultdict
from collections.abc import Iterable, Iterator
from pathlib import Path

from benchmarks.chaos.evidence import Move

SET, DESTROY, BEGIN, COMMIT = "103", "102", "105", "106"


def copies_in(log: str) -> list[tuple[str, str]]:
    """The name and the remote id of each of our jobs in the queue."""
    names: dict[tuple[int, int], str] = defaultdict(str)
    for operation, key, *rest in _committed(log):
        if operation in (SET, DESTROY):
            cluster, proc = map(int, key.split("."))
            if operation == DESTROY:
                names.pop((cluster, proc), None)
            else:
                names[cluster, proc] = rest[1].strip('"') if rest[0] == "ChaosName" else names[cluster, proc]
    # A job inherits from its cluster's ad, which has the proc id -1.
    named = ((name or names.get((cluster, -1)), cluster, proc) for (cluster, proc), name in names.items() if proc >= 0)
    return [(name, f"{cluster}.{proc}") for name, cluster, proc in named if name]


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
