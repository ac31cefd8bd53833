"""What `diagnose` prints: a ticket for the site's administrators, with nothing in it that only this host can use."""

import re
import time

from gridmanager.cli.failure_commands import nodes_text, sample_table
from gridmanager.cli.tables import Json, wrapped
from gridmanager.core.diagnose_stage import Stage
from gridmanager.core.text import epoch, plural, span
from gridmanager.core.times import local_time
from gridmanager.core.verdicts import BAD, Verdict, in_words
from gridmanager.service.diagnosis import Diagnosis

MOST_OTHER_CAUSES = 2
_LABEL_WIDTH = 12
_PATH = re.compile(r"(?<![\w:/.>=-])/[\w.-][^\s:,;']*")


def ticket(found: Diagnosis, failures: list[Json]) -> list[str]:
    """`failures` are the site's recent ones, as `failures --json` has them."""
    failed = [each for each in found.stages if each.ok is False]
    lines = [*wrapped(_finding(found, failed)), ""]

    def add(label: str, text: str) -> None:
        lines.extend(wrapped(text, f"{label + ':':<{_LABEL_WIDTH}}", " " * _LABEL_WIDTH))

    add("Site", str(found.site))
    bad = found.judged if found.judged and found.judged.verdict in BAD else None
    if since := found.down_since if failed else bad and bad.since:
        add("Since", _when(since))
    if failed and found.jobs:
        add("Affected", f"{plural(found.jobs, 'job')} of ours")
    if failed and bad:
        add("Verdict", f"It is {in_words(bad.verdict)}: {bad.reason}")
    total = sum(each["count"] for each in failures)
    if failures:
        commonest, first = failures[0], min(each["first"] for each in failures)
        add("How many", f"{plural(total, 'attempt')} went wrong, the first at {local_time(epoch(first))}")
        lines += ["", *sample_table(commonest["jobs"], ours=False), ""]
        add("Cause", _cause(commonest, total))
        if commonest["nodes"]:
            add("Nodes", nodes_text(commonest))
        for each in failures[1 : 1 + MOST_OTHER_CAUSES]:
            add("Also", _cause(each, total))
    elif bad and (ids := [each["remote_id"] for each in bad.samples if each["remote_id"]]):
        add("Jobs", f"{', '.join(ids)} at the site, among others")
    lines.append("")
    for stage in failed[1:]:
        add("Fails too", f"{_name(stage)}: {_detail(stage, found)}")
    if any(each.stage in ("read", "write") for each in failed):
        for stage in (each for each in found.stages if each.stage == "credential" and each.ok):
            add("Credential", _detail(stage, found))
    if passed := [_name(each) for each in found.stages if each.ok and each.stage != "round_trip"]:
        lines.append(f"OK: {', '.join(passed)}")
    access = "".join(f": {_detail(each, found)}" for each in found.stages if each.stage == "write" and each.ok)
    return [*lines, *wrapped(f"Tried for {found.identity.owner} at {local_time(time.time())}{access}.")]


def _finding(found: Diagnosis, failed: list[Stage]) -> str:
    name, judged = found.site.schedd, found.judged
    if failed:
        return f"We can't use {name}. The {_name(failed[0])} check fails: {_detail(failed[0], found).rstrip('.')}."
    if judged is None:
        return f"{name} can be reached, and has no verdict: {found.unjudged}."
    if judged.verdict is Verdict.BAD_JOBS:
        return f"{name} is not to blame, since our jobs go wrong elsewhere too: {judged.reason}."
    scope = f" for {judged.group or f'the jobs of {judged.owner}'}" if judged.owner else ""
    return f"{name} is {in_words(judged.verdict)}{scope}: {judged.reason}."


def _cause(row: Json, total: int) -> str:
    """In the words of its latest attempt, which the site can search for."""
    share = f"{row['count']:,} of {total:,}"
    if row["source"] == "exit":
        return f"{row['cause']} ({share}; we have nothing from their stderr)"
    source = "from the job's stderr" if row["source"] == "stderr" else "in the site's words"
    return f"{row['jobs'][0]['text']} ({share}, {source}; {row['outcome']})"


def _name(stage: Stage) -> str:
    return stage.stage.replace("_", " ")


def _detail(stage: Stage, found: Diagnosis) -> str:
    detail = stage.detail
    for path in filter(None, (found.identity.token, found.identity.proxy)):
        detail = detail.replace(f" {path}", "")
    is_of_a_url = stage.stage in ("read", "write") and detail.startswith("HTTP ")
    return detail if is_of_a_url else _PATH.sub("a local path", detail)


def _when(moment: str) -> str:
    return f"{local_time(epoch(moment))} ({span(time.time() - epoch(moment))} ago)"
