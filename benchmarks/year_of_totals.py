"""`python -m benchmarks.year_of_totals`: how long `report` takes over a year of 200 sites, each busy in every hour."""

import asyncio
import json
import sqlite3
import tempfile
import time
from contextlib import closing
from pathlib import Path

import msgspec

from gridmanager.core.totals import MOST_REASONS, Totals
from gridmanager.report.history import History
from gridmanager.report.periods import HOUR
from gridmanager.report.stored_totals import SPANS

SITES, OWNERS, DAYS = 200, 3, 366
PERIODS = (1, 7, 30, 120, 365)  # Days.
FILL = """
WITH RECURSIVE starts (start) AS (SELECT :first UNION ALL SELECT start + :span FROM starts WHERE start + :span <= :last)
INSERT INTO totals SELECT :span, start, id, iif(owner = '', :watched, :busy) FROM starts CROSS JOIN places ORDER BY 2, 3
"""


def fill(path: Path, now: float) -> None:
    """A longer span has more kinds of wait and of reason, up to all that a row can hold."""
    with closing(sqlite3.connect(path)) as connection, connection:
        connection.execute("PRAGMA journal_mode = OFF")
        owners = ["", *(f"owner{number}" for number in range(OWNERS))]
        places = [(f"condor ce{site}.example.org ce{site}.example.org", o) for site in range(SITES) for o in owners]
        connection.executemany("INSERT INTO places VALUES (NULL, ?, ?, '')", places)
        for tier, span in enumerate(SPANS):
            busy = Totals(submitted=60 * span, succeeded=50 * span, failed=10 * span, judged=60 * span, blamed=span)
            busy.waits = dict.fromkeys(range(40, 50 + 25 * tier), span)
            busy.total_waits = busy.waits
            busy.reasons = {f"exit code {code}": span for code in range(min(1 + 4 * tier, MOST_REASONS))}
            bodies = {"busy": busy, "watched": Totals(HOUR * span, HOUR * span)}
            hours = {"span": span, "first": int(now // HOUR - 24 * DAYS) // span * span, "last": now // HOUR}
            connection.execute(FILL, hours | {name: msgspec.msgpack.encode(each) for name, each in bodies.items()})


async def measure(folder: Path) -> dict[str, float]:
    now = time.time()
    await History(folder, print).close()
    fill(folder / "history.db", now)
    history, results = History(folder, print), {"gigabytes": round((folder / "history.db").stat().st_size / 1e9, 2)}
    for days in PERIODS:
        began = time.perf_counter()
        rows = await history.report(now - days * 86400, now, "site", lambda _: True)
        results[f"seconds_for_{days}d"] = round(time.perf_counter() - began, 2)
        assert [row.totals.submitted for row in rows] == [60 * OWNERS * (24 * days + 1)] * SITES
    await history.close()
    return results


if __name__ == "__main__":
    with tempfile.TemporaryDirectory() as scratch:
        print(json.dumps(asyncio.run(measure(Path(scratch)))))
