"""Reads a dead schedd's queue from its transaction log, to know exactly what a wipe destroys."""

from collections import defaultdict
from collections.abc import Iterator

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
