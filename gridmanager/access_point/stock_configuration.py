"""Reads what the administrator has set for the stock gridmanager from the running schedd.

That has the environment which its gridmanagers inherit, and takes in a change at condor_reconfig, as they do.
"""

import contextlib
import glob
import os
import re
from collections.abc import Collection
from functools import cache, partial
from pathlib import Path
from typing import Any

import classad2

from gridmanager.drivers import stock_settings
from gridmanager.drivers.stock_settings import GAHPS, MAX_JOBS

_FIRST_FILE = "/etc/condor/condor_config"
_LOCAL_PLACES = ("LOCAL_CONFIG_FILE", "LOCAL_CONFIG_DIR")
_EMPTY = "Not defined"  # What the schedd replies for a setting that has no value.


def read(settings: Any, grid_types: Collection[str], unused_too: bool) -> dict[str, str]:
    """Each value takes a call, so those that have no effect here are left out unless they are asked for."""
    local_name = str(settings.get("LOCALNAME") or "").upper()
    prefixes = [local_name or "SCHEDD", "SCHEDD", "GRIDMANAGER", *GAHPS, ""]
    spellings = {each.upper(): each for each in settings if each.upper().rpartition(".")[0] in prefixes}
    given, written = {}, cache(partial(_names_in_files, settings))
    for name in sorted(spellings, key=lambda each: prefixes.index(each.rpartition(".")[0])):
        row = stock_settings.row_of(name, grid_types)
        if row is None or not (row.ours or row.calls or unused_too):
            continue
        if any(f"{prefix}.{name}" in spellings for prefix in prefixes[:2]):
            continue  # Asked for it, the schedd would reply with its own.
        value = str(settings[spellings[name]] or "").strip()
        if row.ours and row.ours != MAX_JOBS:
            value = _evaluated(value)
        if value != _EMPTY and (stock_settings.is_set(name, value, row) or (row.ours and value and name in written())):
            given[name] = value
    return given


def _names_in_files(settings: Any) -> set[str]:
    """HTCondor forgets a line that gives a setting its default, but its author meant that value.

    A line that is not in force does no harm here: the value is the schedd's, which the stock gridmanager has too.
    """
    files, folders = (re.findall(r"[^\s,]+", settings.get(name) or "") for name in _LOCAL_PLACES)
    paths = [os.environ.get("CONDOR_CONFIG", _FIRST_FILE), *files]
    paths += [path for folder in folders for path in glob.glob(os.path.join(glob.escape(folder), "*"))]
    found: set[str] = set()
    for path in filter(os.path.isfile, paths):
        with contextlib.suppress(OSError):
            found.update(re.findall(r"(?m)^[ \t]*(\w+)[ \t]*=", Path(path).read_text("latin-1").upper()))
    return found


def _evaluated(text: str) -> str:
    """A number of seconds may be an expression, such as `5 * 60`."""
    with contextlib.suppress(classad2.ClassAdException, ValueError, TypeError, OverflowError):
        if type(value := classad2.ExprTree(text).eval()) in (int, float):
            return str(int(value))
    return text
