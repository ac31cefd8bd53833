"""Builds ClassAd expressions in which text stays text.

Edits, constraints and submit descriptions all use the old syntax: a backslash escapes only a quote.
"""

import os
import re
from collections.abc import Iterable, Sequence
from itertools import groupby
from typing import NamedTuple

from gridmanager.core.ids import split_id
from gridmanager.core.jobs import Status

_MOST_IN_A_TABLE = 250  # Ids.
_AWKWARD = re.compile(r'\\"(?!\Z)|[^ -#%-\[\]-~]')  # An escaped quote; `$`, `\`, and all that isn't printable ASCII.


def _octal(found: re.Match[str]) -> str:
    return "".join(f"\\{byte:03o}" for byte in os.fsencode(found[0][-1]))


def in_plain_ascii(expression: str) -> str:
    """An expression with the same value, written without the characters that a submit description can't carry."""
    return 'eval("{}")'.format(_AWKWARD.sub(_octal, expression).replace('"', '\\"'))


class Expression(NamedTuple):
    """Text that is to be evaluated, such as the name of another attribute."""

    text: str


def literal(value: str | float | bool | Expression | None) -> str:
    """A whole attribute value."""
    if isinstance(value, Expression):
        return value.text
    if value is None:
        return "undefined"
    if isinstance(value, bool):
        return str(value).lower()
    if not isinstance(value, str):
        return repr(value)
    quoted = '"{}"'.format(value.replace('"', '\\"'))
    return quoted if value.isprintable() else in_plain_ascii(quoted)


def operand(value: str) -> str:
    """A string inside a larger expression, where a backslash at its end would swallow the closing quote."""
    return in_plain_ascii(literal(value)) if value.endswith("\\") and value.isprintable() else literal(value)


def status_in(*statuses: Status | None) -> str:
    return "(" + " || ".join(f"JobStatus =?= {literal(status and int(status))}" for status in statuses) + ")"


def submitted_by(submitters: Iterable[str]) -> str:
    return "(" + (" || ".join(f"SubmitterId =?= {operand(each)}" for each in sorted(submitters)) or "false") + ")"


def among(jobs: Iterable[str]) -> str:
    """True for these job ids.

    A schedd evaluates it for every job in its queue, so it is a search tree, not a list.
    """
    return _among(jobs, "{}", "")


def acting_among(jobs: Iterable[str]) -> str:
    """The same, for edits, actions and transfers.

    For those a schedd also visits every node of the constraint once per job, except the nodes inside a nested ad.
    Outside one, 2,000 scattered ids stall a queue of 100,000 jobs for minutes. Queries do without, because an absence
    must never rest on how a site's version of HTCondor scopes names.
    """
    return _among(jobs, "[Among = {}].Among", ".")


def in_clusters(clusters: Iterable[int]) -> str:
    runs = _runs([(cluster, "true") for cluster in sorted(set(clusters))])
    return _search("ClusterId", runs) if runs else "false"


def _among(jobs: Iterable[str], frame: str, scope: str) -> str:
    pairs = sorted({split_id(job) for job in jobs})
    if not pairs:
        return "false"
    if len(pairs) == 1:
        return f"(ClusterId == {pairs[0][0]} && ProcId == {pairs[0][1]})"
    clusters = []
    for cluster, members in groupby(pairs, key=lambda pair: pair[0]):
        procs = _search(f"{scope}ProcId", _runs([(proc, "true") for _, proc in members]))
        clusters.append((cluster, procs))
    tree, first = _search(f"{scope}ClusterId", runs := _runs(clusters)), pairs[0][0]
    if len(runs) > 1 and len(pairs) <= _MOST_IN_A_TABLE:
        return f"(ClusterId >= {first} && {frame.format(f'{_table(pairs, scope)} && {tree}')})"
    return f"(ClusterId >= {first} && ClusterId <= {pairs[-1][0]} && {frame.format(tree)})"


def _table(pairs: Sequence[tuple[int, int]], scope: str) -> str:
    """False for most other jobs, for the price of two steps of the search."""
    size = 8 * len(pairs) + 1
    taken = {sum(pair) % size for pair in pairs}
    table = ",".join("01"[place in taken] for place in range(size))
    return f"{{{table}}}[({scope}ClusterId + {scope}ProcId) % {size}] == 1"


def _runs(items: Sequence[tuple[int, str]]) -> list[tuple[int, int, str]]:
    """Joins consecutive numbers that have the same condition into (first, last, condition)."""
    runs: list[tuple[int, int, str]] = []
    for number, condition in items:
        if runs and runs[-1][1:] == (number - 1, condition):
            runs[-1] = (runs[-1][0], number, condition)
        else:
            runs.append((number, number, condition))
    return runs


def _search(name: str, runs: Sequence[tuple[int, int, str]]) -> str:
    if len(runs) > 1:
        middle = len(runs) // 2
        return f"({name} < {runs[middle][0]} ? {_search(name, runs[:middle])} : {_search(name, runs[middle:])})"
    first, last, condition = runs[0]
    within = f"{name} == {first}" if first == last else f"{name} >= {first} && {name} <= {last}"
    return f"({within})" if condition == "true" else f"({within} && {condition})"
