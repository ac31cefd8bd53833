"""JSON objects as CSV, in which no text from a job or a site can become a formula."""

import csv
import json
import re
import sys

from gridmanager.cli.tables import Json
from gridmanager.core.text import printable

# Where the comma is the decimal sign, a spreadsheet also begins a cell after a semicolon. Some take full-width signs.
_FORMULA = re.compile('(^|;)(?=[\\s"]*[-=+@\uff0d\uff1d\uff0b\uff20])')


def show(model: Json, rows: list[Json]) -> None:
    """`model` gives the header, which is there even with no rows."""
    writer = csv.writer(sys.stdout, lineterminator="\n")
    writer.writerow(_flat(model))
    writer.writerows(map(cell, _flat(row).values()) for row in rows)


def _flat(row: Json, prefix: str = "") -> Json:
    flat: Json = {}
    for name, value in row.items():
        flat |= _flat(value, f"{prefix}{name}_") if isinstance(value, dict) else {f"{prefix}{name}": value}
    return flat


def cell(value: object) -> object:
    if isinstance(value, list):
        reasons = [f"{each['count']} x {each['reason']}" for each in value if isinstance(each, dict)]
        value = " | ".join(reasons) if reasons or not value else json.dumps(value, separators=(",", ":"))
    return _FORMULA.sub(r"\1'", printable(value)) if isinstance(value, str) else value
