"""The promises, as pure rules over the evidence."""

from collections.abc import Collection, Iterator
from typing import Any, NamedTuple

from benchmarks.chaos.event_order import disorder, miscounts
from benchmarks.chaos.evidence import (
    ABORTED_EVENT,
    COMPLETED,
    DISAPPEARED,
    EXECUTE_EVENT,
    HELD,
    IDLE,
    REMOVED,
    RUNNING,
    STAGING,
    TERMINATED_EVENT,
    WARNING,
    Evidence,
    Record,
)
from benchmarks.chaos.leaks import trends
from benchmarks.chaos.plan import PARTNERS

Finding = tuple[str, str]
# Seconds for a timed job. They leave room for a busy machine, on which the service also spaces its policy passes out.
SENT_WITHIN, POLICY_WITHIN = 20.0, 60.0


class Violation(NamedTuple):
    rule: str
    detail: str
    job: str | None = None


def check(evidence: Evidence) -> list[Violation]:
    found = [
        Violation(rule, detail, record.id)
        for record in evidence.jobs.values()
        for rules in (
            _ending,
            _runs,
            _places,
            _killings,
            _output,
            _final_event,
            _events,
            _holds,
            _proxy,
            _lease,
            _delay,
        )
        for rule, detail in rules(record)
    ]
    by_id = {record.id: record for record in evidence.jobs.values()}
    for event in evidence.events:
        found += (Violation(rule, detail, event.get("job")) for rule, detail in _announcement(event, by_id))
    found += (Violation("left at a site", each) for each in evidence.leftovers)
    found += (Violation("service crashed", each) for each in evidence.crashes)
    found += (Violation("file changed", str(path)) for path in evidence.changed_files)
    for path in evidence.unasked_files:
        found.append(Violation("staging left" if path.name.startswith(STAGING) else "unasked file", str(path)))
    leaks = (trend for trend in trends(evidence.samples) if trend.last - trend.first > trend.allowed)
    return found + [Violation("leak", str(trend)) for trend in leaks]


def _ending(record: Record) -> Iterator[Finding]:
    if record.status is None:
        yield "job lost", "it is in neither the queue nor the history"
    elif record.removed and record.status != REMOVED:
        yield "removal undone", f"its status is {record.status}"
    elif record.queued:
        yield "job stuck", f"it is still in the queue, with status {record.status}"
    elif not record.removed and not record.expired and record.status != COMPLETED:
        yield "job lost", f"nobody removed it, yet it left with status {record.status}"
    elif record.status == COMPLETED and record.exit_code not in _exit_codes(record):
        yield "wrong result", f"its exit code is {record.exit_code}"


def _exit_codes(record: Record) -> set[int]:
    """The payload counts copies, so one that was destroyed can use up a failure that the job never hears of."""
    return {record.job.exit_code, 0} if len(record.ran) > record.job.failures else {record.job.exit_code}


def _runs(record: Record) -> Iterator[Finding]:
    """A site may start one copy again, after a hold or its schedd's death. Making a further copy is our doing.

    A move may replace a copy that was destroyed, or whose run was cut short so that it waited again. A hold ends
    the copy that the job has at a site that can't hold one.
    """
    waiting = [copy for copy in record.copies if copy.name in record.ran and copy.removed_while in (IDLE, HELD)]
    withdrawn = _moves(
        record, {copy.remote_id for copy in waiting if copy.name not in record.stopped} - set(record.destroyed)
    )
    replaced = min(len(record.destroyed), record.releases + _moves(record, record.destroyed))
    stopped = len(record.stopped.intersection(record.ran))
    entitled = record.job.attempts + withdrawn + replaced + stopped
    if len(record.ran) > entitled:
        yield "ran twice", f"it was entitled to {entitled} and ran as {', '.join(record.ran)}"
    if record.status == COMPLETED and len(record.ran) < record.job.attempts:
        yield "attempt skipped", f"it completed after {len(record.ran)} of {record.job.attempts} attempts"


def _moves(record: Record, copies: Collection[str]) -> int:
    """Those that were made, and left one of these copies behind."""
    return sum(move.left in copies for move in record.moves)


def _places(record: Record) -> Iterator[Finding]:
    site = record.job.site
    named = {site, PARTNERS[site]} if record.moves_asked or record.job.fails_over else {site}
    visited = {site, *(move.to for move in record.moves)}
    for other in sorted(visited - named):
        yield "wrong site", f"it was for {site} and was moved to {other}"
    for copy in record.ran:
        if copy.partition("@")[0] not in visited:
            yield "wrong site", f"it was for {site} and ran as {copy}"


def _killings(record: Record) -> Iterator[Finding]:
    """A removal may stop one running copy. A move, which is never forced here, may stop none."""
    killed = [copy for copy in record.copies if copy.removed_while == RUNNING and copy.name not in record.stopped]
    if len(killed) > (record.removed or record.expired):
        yield "killed while running", f"{killed[0].name} was removed, and nobody had removed the job"
    # The policy may rightly meet a job that has only just started, for the first time or again.
    known_to_run = EXECUTE_EVENT in record.log and not record.destroyed
    if record.expired and known_to_run and len(killed) == 1 and not killed[0].restarted:
        yield "reset to idle", f"its policy took it for idle, though {killed[0].name} had run all along"


def _proxy(record: Record) -> Iterator[Finding]:
    if record.stale_proxy:
        yield "stale proxy", "its site never got the renewed proxy"


def _lease(record: Record) -> Iterator[Finding]:
    """No lapse is excused: while a job has a lease, no fault keeps the service from its site."""
    if record.lapsed:
        yield "lease lapsed", "it ran out at the site before the output was fetched"


def _delay(record: Record) -> Iterator[Finding]:
    if (record.waited or 0) > (POLICY_WITHIN if record.job.withdrawn else SENT_WITHIN):
        what = "to be removed by its policy" if record.job.withdrawn else f"to reach {record.job.site}"
        yield "late", f"with no trouble but another owner's, it waited {record.waited:.0f} s {what}"


def _output(record: Record) -> Iterator[Finding]:
    # A destroyed copy that was already on its way to a slot can sign the ledger after its successor.
    last = record.ran[-1 - len(record.destroyed) :]
    if record.status == COMPLETED and (len(set(record.outputs)) != 1 or record.outputs[0] not in last):
        yield "output missing", f"its files are from {record.outputs}, and it ran as {record.ran}"


def _final_event(record: Record) -> Iterator[Finding]:
    finals = [code for code in record.log if code in (TERMINATED_EVENT, ABORTED_EVENT)]
    expected = {COMPLETED: [TERMINATED_EVENT], REMOVED: [ABORTED_EVENT]}.get(record.status or 0)
    if record.status == REMOVED and record.dropped_by_schedd:
        # A schedd logs the event and then drops the job. If it is killed in between, it does both again.
        expected = [ABORTED_EVENT] * max(1, min(len(finals), 1 + record.interruptions))
    if expected and not record.queued and finals != expected:
        yield "final event", f"its event log has {finals} in place of {expected}"


def _events(record: Record) -> Iterator[Finding]:
    """The log of a job that is still queued may have events to come."""
    yield from (("event order", each) for each in disorder(record.log, early_releases=record.releases))
    if not record.queued:
        yield from (("event count", each) for each in miscounts(record.log, record.called_for))


def _holds(record: Record) -> Iterator[Finding]:
    if record.undone_holds:
        yield "hold undone", "its user found it no longer held as they had left it"
    if record.status == COMPLETED and record.stopped.intersection(record.outputs):
        yield "hold ignored", "its output is from a copy that its user's hold was to stop"
    for reason in record.awaited_holds:
        if WARNING not in reason:
            yield "no warning", f"its hold does not say that a release {WARNING}: {reason}"
    lost = [reason for reason in record.unasked_holds if reason.startswith(DISAPPEARED)]
    if len(lost) > len(record.destroyed):
        yield "falsely missing", f"{len(lost)} holds for {len(record.destroyed)} destroyed copies"
    for reason in dict.fromkeys(record.unasked_holds):
        if reason not in lost:
            yield "release undone" if record.releases > len(record.unasked_holds) else "needless hold", reason


def _announcement(event: dict[str, Any], by_id: dict[str, Record]) -> Iterator[Finding]:
    if event["event"] == "job_missing":
        record, copy = by_id[event["job"]], event.get("remote_id")
        if copy in record.hidden and copy not in record.destroyed:
            return  # The site denied it. That entitles the job to no further run.
        if not record.destroyed or (copy and copy not in record.destroyed):
            yield "falsely missing", f"no fault destroyed or hid its copy {copy}"
        elif record.status == COMPLETED and not record.releases and not _moves(record, record.destroyed):
            yield "resubmitted unasked", f"its copy {copy} was lost and might have run, and its user never released it"
    elif event["event"] == "orphan":
        yield "false orphan", f"{event.get('remote_id')} at {event.get('schedd')}, a copy of {event.get('global_id')}"
    elif event["event"] == "internal_error" or "internal error" in str(event.get("reason")):
        yield "internal error", str(event)
