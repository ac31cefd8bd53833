"""`diagnose` and drains as people read them."""

import time
from datetime import datetime

from gridmanager.cli.tables import Json, wrapped
from gridmanager.core.downtimes import Drain, describe
from gridmanager.core.times import local_time

_MARKS = {True: "ok", False: "FAILS", None: "-"}


def _epoch(moment: str | None) -> float | None:
    return datetime.fromisoformat(moment).timestamp() if moment else None


def drain_text(row: Json, now: float) -> str:
    times = _epoch(row["start"]), _epoch(row["until"])
    return describe(Drain("", row.get("owner"), row.get("group"), *times, row["by"], row["reason"]), now)


def diagnosis(heading: str, stages: list[Json]) -> list[str]:
    lines = wrapped(f"{heading} Tried at {local_time(time.time())}.")
    for each in stages:
        lead = f"{_MARKS[each['ok']]:<6}{each['stage'].replace('_', ' '):<13}"
        lines += wrapped(each["detail"], lead, " " * len(lead))
    return lines
