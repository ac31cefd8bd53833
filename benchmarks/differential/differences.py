"""The differences from stock that are meant, and the comparison that finds all others."""

import copy
import difflib
import re
from collections.abc import Callable, Iterable
from dataclasses import fields
from itertools import pairwise

from benchmarks.differential.results import AFTER_ONE_ATTEMPT, Result
from benchmarks.differential.scenarios import SCHEDDS, Scenario

Allowance = Callable[[Scenario, Result, Result], None]
"""Takes one difference out of stock's result and ours, and nothing else."""
LISTED: dict[str, Allowance] = {}
"""By the words with which docs/compatibility.md begins its row."""
STOPS = ("9", "15")  # The signals with which a site stops a run.
OF_A_RUNS_END = {
    "lastremotewallclocktime",
    "memoryusage",
    "residentsetsize",
    "residentsetsize_raw",
    "scratchdirfilecount",
}
OF_HOLDS = (
    *("numholds", "numholdsbyreason", "numsystemholds", "lastholdreason", "lastholdreasoncode"),
    *("lastholdreasonsubcode", "releasereason", "lastreleasereason"),
)


def listed(name: str) -> Callable[[Allowance], Allowance]:
    return lambda allowance: LISTED.setdefault(name, allowance)


def _forget(names: Iterable[str], *results: Result) -> None:
    for name in list(names):
        for result in results:
            result.attributes.pop(name, None)


def _rewrite(result: Result, pattern: str, replacement: str) -> None:
    result.attributes = {name: re.sub(pattern, replacement, each) for name, each in result.attributes.items()}
    result.logs = {name: [re.sub(pattern, replacement, each) for each in log] for name, log in result.logs.items()}


def _has(scenario: Scenario, text: str) -> bool:
    return any(text in line.splitlines() for line in scenario.lines)


@listed("Further attributes")
def _further_attributes(scenario: Scenario, stock: Result, ours: Result) -> None:
    _forget((name for name in ours.attributes if name.startswith("gridmanager")), ours)
    _forget(
        {"delegatedproxyexpiration", "jobaborteventlogged", "lastremotewallclocktime"} - stock.attributes.keys(), ours
    )
    if stock.attributes.get("currentstatusunknown") == "false":
        ours.attributes.setdefault("currentstatusunknown", "false")


@listed("A removal at the end")
def _removal_at_the_end(scenario: Scenario, stock: Result, ours: Result) -> None:
    """Stock has then lost the race with its own policy, and only its runs are left to compare."""
    stays = _has(scenario, "leave_in_queue = JobStatus == 4") or scenario.spooled  # Then policy removes it later.
    statuses = (ours.attributes["jobstatus"], stays and ours.attributes.get("lastjobstatus"))
    completed = "4" in statuses and ours.attributes.get("exitcode") == "42"
    if completed and "PeriodicRemove expression 'ExitCode =?= 42" in stock.attributes.get("removereason", ""):
        stock.attributes, stock.files, stock.logs, stock.mail = copy.deepcopy(
            (ours.attributes, ours.files, ours.logs, ours.mail)
        )


@listed("Mail")
def _mail(scenario: Scenario, stock: Result, ours: Result) -> None:
    if int(ours.attributes.get("numsystemholds", 0)) or int(stock.attributes.get("numsystemholds", 0)):
        ours.mail = [letter for letter in ours.mail if " put on hold\n" not in letter]


@listed("Retries")
def _retries(scenario: Scenario, stock: Result, ours: Result) -> None:
    _forget(["numjobcompletions"], stock, ours)
    for log in stock.logs.values():
        while found := [index for index, event in enumerate(log) if event[:3] == "012" and AFTER_ONE_ATTEMPT in event]:
            released = [event[:3] for event in log[found[0] + 1 : found[0] + 2]] == ["013"]
            del log[found[0] : found[0] + 1 + released]
            _forget(OF_HOLDS, stock, ours)


@listed("An eviction of a held job")
def _eviction_of_a_held_job(scenario: Scenario, stock: Result, ours: Result) -> None:
    if scenario.site not in SCHEDDS and any("restart" in run.during for run in scenario.runs):
        for log in stock.logs.values():
            log[:] = [event for last, event in pairwise(["", *log]) if (last[:3], event[:3]) != ("012", "004")]


@listed("Longer hold reasons")
def _longer_reasons(scenario: Scenario, stock: Result, ours: Result) -> None:
    _rewrite(ours, r'(Job disappeared from remote schedd): [^"<\n]*', r"\1")


@listed("Stale values")
def _stale_values(scenario: Scenario, stock: Result, ours: Result) -> None:
    _forget(["shadowbday"], stock, ours)
    if "numholds" in ours.attributes:
        _forget(OF_A_RUNS_END - stock.attributes.keys(), ours)
    if "gridjobid" not in stock.attributes:
        _forget({"delegatedproxyexpiration", "jobleaseexpiration"} - ours.attributes.keys(), stock)
    if ours.attributes["jobstatus"] == "3" and ours.attributes.get("gridjobstatus") in (None, '"REMOVED"'):
        _forget(["gridjobstatus"], stock, ours)
    # An ARC CE's word for a job that it has cleaned away, which one more poll may bring. The exit code tells the last.
    if (scenario.site, *map(stock.attributes.get, ("jobstatus", "gridjobstatus"))) == ("arc", "4", '"None"'):
        stock.attributes["gridjobstatus"] = '"FINISHED"' if stock.attributes.get("exitcode") == "0" else '"FAILED"'


@listed("The record of a removed job")
def _record_of_a_removed_job(scenario: Scenario, stock: Result, ours: Result) -> None:
    if ours.attributes["jobstatus"] == "3":
        _forget({"userlog", "dagmannodeslog"} - ours.attributes.keys(), stock)
        only_if_completed = stock.attributes.get("leavejobinqueue", "").startswith("JobStatus == 4")
        if only_if_completed and ours.attributes.get("leavejobinqueue") == "false":
            stock.attributes["leavejobinqueue"] = "false"


@listed("Exit status")
def _exit_status(scenario: Scenario, stock: Result, ours: Result) -> None:
    was_stopped = re.match(r'"died on signal (9|15) ', stock.attributes.get("exitreason", ""))
    if was_stopped and ours.attributes.get("exitreason") in (None, '"Exited normally"'):
        _forget(["exitreason"], stock, ours)
    if stock.attributes.get("exitsignal") in STOPS and "exitsignal" not in ours.attributes:
        _forget(["exitsignal"], stock)
        if stock.attributes["jobstatus"] != "4":
            stock.attributes["exitbysignal"] = "false"
    if stock.attributes["jobstatus"] != "4" and not stock.attributes.keys() & {"exitcode", "exitsignal"}:
        _forget(["exitcode", "exitsignal", "exitbysignal"], stock, ours)


@listed("A forced removal")
def _forced_removal(scenario: Scenario, stock: Result, ours: Result) -> None:
    """Whether a manager hears of the removal before the job is forced out is a matter of timing, for either."""
    if "force_remove" not in (action for run in scenario.runs for action in run.during):
        return
    if went_on := [note for note in stock.notes if note.endswith("went on")]:
        stock.notes = [note for note in stock.notes if note not in went_on]
        # In Slurm on this host, the run that goes on has its working folder in the job's.
        stock.files = {name: text for name, text in stock.files.items() if not name.startswith("home_bl_")}
    for log in stock.logs.values():
        for again in [event for event in log if event[:3] == "009"][1:2]:
            log.remove(again)
    for result in (stock, ours):
        _rewrite(result, "condor_rm -forcex", "condor_rm")
        _forget(["managed", "leavejobinqueue", "jobfinishedhookdone", "jobaborteventlogged"], result)


@listed("Output")
def _output(scenario: Scenario, stock: Result, ours: Result) -> None:
    if _has(scenario, "success_exit_code = 1") and scenario.site != "arc" and ours.attributes.get("exitcode") != "1":
        _forget(["spooledoutputfiles"], stock, ours)
        for files in (stock.files, ours.files):  # Stock has at most those of an earlier run that succeeded.
            for name in [name for name, text in files.items() if re.fullmatch(r"(first|second|third) \d\n", text)]:
                del files[name]
    if int(ours.attributes.get("numjobstarts", 0)) > 1 and ours.attributes["jobstatus"] == "3":
        _forget({"spooledoutputfiles"} - stock.attributes.keys(), ours)
    was_killed = any("site_remove" in run.during for run in scenario.runs[: len(ours.runs)])
    if scenario.site == "arc" and was_killed and ours.attributes["jobstatus"] == "3":
        stock.files |= {name: "" for name, text in ours.files.items() if not text and name.endswith((".out", ".err"))}
    for option, name in (("transfer_output", "job.out"), ("transfer_error", "job.err")):
        if _has(scenario, f"{option} = false") and name not in ours.files:
            stock.files.pop(name, None)
    if _has(scenario, "error = job.out") and (both := re.fullmatch(r"(?s)(.+\n)(.+\n)", ours.files.get("job.out", ""))):
        out, err = both.groups()
        if stock.files.get("job.out") in (err, err + out[len(err) :]):
            stock.files["job.out"] = ours.files["job.out"]


def compare(scenario: Scenario, stock: Result, ours: Result) -> tuple[list[str], list[str]]:
    """The listed differences that the two results have, by name, and a line for each difference that is not listed."""
    stock, ours, used = copy.deepcopy(stock), copy.deepcopy(ours), []
    if any(run.quick for run in scenario.runs):  # Only stock is helped to see such a run.
        _forget(["lastjobstatus"], stock, ours)
        for result in (stock, ours):
            _rewrite(result, r'(?s)(\A001.*(?:JobStatus = |"JobStatus"><i>))\d', r"\1")
    for name, allow in LISTED.items():
        before = _lines(stock, ours)
        allow(scenario, stock, ours)
        if _lines(stock, ours) != before:
            used.append(name)
    return used, _lines(stock, ours) or [f"both: {note}" for note in ours.notes]


def _lines(stock: Result, ours: Result) -> list[str]:
    found = []
    for part in fields(Result):
        theirs, mine = getattr(stock, part.name), getattr(ours, part.name)
        if isinstance(theirs, list):
            theirs, mine = {"": theirs}, {"": mine}
        for key in sorted(theirs.keys() | mine.keys()):
            one, other = theirs.get(key), mine.get(key)
            if one != other and isinstance(one, list) and isinstance(other, list):
                changes = difflib.unified_diff(one, other, n=0, lineterm="")
                signs = {"-": "only stock", "+": "only ours"}
                found += (
                    f"{part.name} {key}: {signs[each[0]]} {each[1:]!r}"
                    for each in list(changes)[2:]
                    if each[0] in signs
                )
            elif one != other:
                found.append(f"{part.name} {key}: stock {one!r}, ours {other!r}")
    return found
