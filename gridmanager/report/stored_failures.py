"""The attempts that went wrong, in the history's file. Their text is private, so every read says whose it may see."""

import hashlib
import sqlite3
from collections import Counter, defaultdict
from collections.abc import Callable, Collection
from dataclasses import dataclass, field
from typing import Any, NamedTuple

from msgspec.structs import astuple

from gridmanager.core.causes import FailedAttempt, standing_out
from gridmanager.core.text import iso
from gridmanager.drivers import parse_resource
from gridmanager.report.sql import Value

MOST_ROWS = 100_000
ROW_BYTES = 1000  # About the most that one takes.
MOST_SAMPLES = 5
MOST_CAUSES = 1000  # In one answer. A job may well say something new each time.

_COLUMNS = (
    "time, resource, owner, account, job_group, job, remote_id, kind, outcome, blamed, run_seconds, node, source,"
    " text, cause"
)
_STORE = f"INSERT OR REPLACE INTO failures (name, {_COLUMNS}) VALUES (?{', ?' * len(FailedAttempt.__struct_fields__)})"
DROP_OLDER = "DELETE FROM failures WHERE time < ?"
# Each account's newest come first, so the one that has the most is the one that loses any.
DROP_BEYOND = """
DELETE FROM failures WHERE (SELECT count(*) FROM failures) > ?1 AND rowid IN (
    SELECT rowid FROM failures ORDER BY row_number() OVER (PARTITION BY account ORDER BY time DESC) LIMIT -1 OFFSET ?1
)
"""


def storing(attempt: FailedAttempt) -> tuple[Any, ...]:
    """The statement and its values. Storing an attempt again replaces it."""
    name = repr((attempt.time, attempt.resource, attempt.job, attempt.remote_id, attempt.kind)).encode()
    return _STORE, int.from_bytes(hashlib.blake2b(name, digest_size=7).digest()), *astuple(attempt)


class Wanted(NamedTuple):
    """`account` is whose attempts the caller may see, or None for everyone's. `site` tests a GridResource."""

    account: str | None
    since: float
    until: float
    site: Callable[[str], bool] = lambda resource: True
    owner: str | None = None
    group: str | None = None
    only_blamed: bool = False


_WHERE = """
time >= ?1 AND time <= ?2 AND (?3 IS NULL OR account = ?3) AND (?4 IS NULL OR owner = ?4)
AND (?5 IS NULL OR job_group = ?5) AND blamed >= ?6
"""


def _values(wanted: Wanted) -> tuple[Value, ...]:
    return wanted.since, wanted.until, wanted.account, wanted.owner, wanted.group, wanted.only_blamed


@dataclass
class _Group:
    first: float = 0.0
    samples: list[FailedAttempt] = field(default_factory=list)
    sites: Counter[str] = field(default_factory=Counter)
    owners: Counter[str] = field(default_factory=Counter)
    outcomes: Counter[str] = field(default_factory=Counter)
    nodes: defaultdict[str, Counter[str]] = field(default_factory=lambda: defaultdict(Counter))  # By site.


def by_cause(file: sqlite3.Connection, wanted: Wanted) -> list[dict[str, Any]]:
    """As `failures --json` has them, the commonest first."""
    counts = Counter[str]()
    for resource, cause in file.execute(f"SELECT resource, cause FROM failures WHERE {_WHERE}", _values(wanted)):
        counts[cause] += wanted.site(resource)
    groups = {cause: _Group() for cause, count in counts.most_common(MOST_CAUSES) if count}
    for row in file.execute(f"SELECT {_COLUMNS} FROM failures WHERE {_WHERE} ORDER BY time DESC", _values(wanted)):
        if (attempt := FailedAttempt(*row)).cause in groups and wanted.site(attempt.resource):
            group, site = groups[attempt.cause], parse_resource(attempt.resource).schedd
            group.first = attempt.time
            group.sites[site] += 1
            group.owners[attempt.owner] += 1
            group.outcomes[attempt.outcome] += 1
            if attempt.node:
                group.nodes[site][attempt.node] += 1
            if len(group.samples) < MOST_SAMPLES:
                group.samples.append(attempt)
    return [_described(*each) for each in groups.items()]


def _described(cause: str, group: _Group) -> dict[str, Any]:
    return {
        "cause": cause,
        "count": group.sites.total(),
        "source": group.samples[0].source,
        "outcome": group.outcomes.most_common(1)[0][0],
        "first": iso(group.first),
        "last": iso(group.samples[0].time),
        "sites": [site for site, _ in group.sites.most_common()],
        "owners": [owner for owner, _ in group.owners.most_common()],
        "nodes": [
            {"site": site, "node": node, "count": count}
            for site, counts in group.nodes.items()
            for node, count in standing_out(counts)
        ],
        "jobs": [_sample(each) for each in group.samples],
    }


def _sample(attempt: FailedAttempt) -> dict[str, Any]:
    return {
        "job": attempt.job,
        "owner": attempt.owner,
        "site": parse_resource(attempt.resource).schedd,
        "remote_id": attempt.remote_id or None,
        "time": iso(attempt.time),
        "run_seconds": attempt.run_seconds,
        "node": attempt.node,
        "kind": attempt.kind,
        "outcome": attempt.outcome,
        "text": attempt.text,
    }


def counted(file: sqlite3.Connection, wanted: Wanted, column: str) -> list[tuple[str, str, int]]:
    """Each value of the column with each of its causes, and how often that was. It leaves out bare outcomes."""
    query = f"SELECT resource, {column}, cause, count(*) FROM failures WHERE {_WHERE} AND source != 'exit'"
    rows = file.execute(f"{query} GROUP BY 1, 2, 3", _values(wanted))
    return [(key, cause, count) for resource, key, cause, count in rows if wanted.site(resource)]


def latest(file: sqlite3.Connection, wanted: Wanted, resources: Collection[str], most: int) -> list[tuple[str, str]]:
    """The causes of each GridResource's last attempts, less the bare outcomes."""
    query = f"SELECT resource, cause, source FROM failures WHERE resource = ?7 AND {_WHERE} ORDER BY time DESC LIMIT ?8"
    rows = (row for each in resources for row in file.execute(query, (*_values(wanted), each, most)))
    return [(resource, cause) for resource, cause, source in rows if source != "exit"]
