"""`diagnose` as people read it."""

import time

from gridmanager.cli.tables import Json, wrapped
from gridmanager.core.times import local_time

_MARKS = {True: "ok", False: "FAILS", None: "-"}


def diagnosis(heading: str, stages: list[Json]) -> list[str]:
    lines = wrapped(f"{heading} Tried at {local_time(time.time())}.")
    for each in stages:
        lead = f"{_MARKS[each['ok']]:<6}{each['stage'].replace('_', ' '):<13}"
        lines += wrapped(each["detail"], lead, " " * len(lead))
    return lines
