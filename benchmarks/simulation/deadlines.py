"""The promise that a well-behaved owner's jobs are on time, whatever another owner does.

Each bound is a sum of settings, of the product's constants, and of the simulation's own latencies.
"""

from collections.abc import Iterator

from benchmarks.chaos.checker import Violation
from benchmarks.simulation.children import LATENCY
from benchmarks.simulation.plan import OWNERS
from benchmarks.simulation.schedd import POLICY_INTERVAL
from benchmarks.simulation.service import SETTINGS
from benchmarks.simulation.sites import LONGEST_WAIT, ROUND_TRIP
from benchmarks.simulation.world import TimedRecord, World
from gridmanager.core.batches import gathering
from gridmanager.core.lifecycle import START_SETTLES

_POLL, _PING = SETTINGS.poll, SETTINGS.ping

# One stage of a job's life: a read of the local queue, a batch that gathers, and 20 calls of two round trips.
STAGE = SETTINGS.local.interval + gathering(1, 0.0, _POLL.interval) + 20 * 2 * (LATENCY + ROUND_TRIP)
# All that a neighbour may cost a stage: one shared call that hangs, and one that finds out whose fault that was.
NEIGHBOUR = 2 * _POLL.timeout

TO_REACH_SITE = STAGE + NEIGHBOUR  # From its submission.
TO_COMPLETE = 1.5 * _POLL.interval + STAGE + NEIGHBOUR  # From the end of its run. A poll's slot may be left out.
TO_BE_REMOVED = TO_COMPLETE + POLICY_INTERVAL  # By its policy, from its arrival at the site.

# After the last fault: a call that it left hanging, the pings' longest back-off, the wait for a copy's lost input,
# and a poll.
RECOVERY = _POLL.timeout + _PING.max_interval + START_SETTLES + _POLL.interval + NEIGHBOUR


def allowed(record: TimedRecord) -> float:
    """Seconds for a job to be over, once the faults and its user have left it alone."""
    job = record.job
    retries = SETTINGS.submit.retry_delay * 2**job.attempts
    attempt = TO_REACH_SITE + LONGEST_WAIT + job.seconds + TO_COMPLETE
    return RECOVERY + retries + job.attempts * attempt + SETTINGS.failover.max_moves * job.fails_over * TO_REACH_SITE


def deadline(record: TimedRecord, calm_from: float) -> float:
    return max(calm_from, record.touched_at) + allowed(record)


def check(world: World, timed_from: float, timed_until: float) -> Iterator[Violation]:
    """Between these two times, the neighbour was the only trouble."""
    for record in world.records.values():
        if record.account in OWNERS and not record.job.pilot:
            for what, took, most in _spans(record, world.calm_from):
                if took > most:
                    yield Violation("late", f"it took {took:.0f} s {what}, and {most:.0f} s are allowed", record.id)
    for event in world.evidence.events:
        if timed_from <= event["at"] <= timed_until and _blames_the_innocent(event):
            yield Violation("falsely down", f"{event['time']} {event['message']} {event.get('reason')}")


def _spans(record: TimedRecord, calm_from: float) -> Iterator[tuple[str, float, float]]:
    if not record.job.name.startswith("timed"):
        yield "after its last trouble", record.over_at - max(calm_from, record.touched_at), allowed(record)
        return
    yield f"to reach {record.job.site}", record.arrived_at - record.touched_at, TO_REACH_SITE
    if record.job.withdrawn:
        yield "to be removed by its policy", record.over_at - record.arrived_at, TO_BE_REMOVED
    else:
        yield f"to complete after its run at {record.job.site}", record.over_at - record.ended_at, TO_COMPLETE


def _blames_the_innocent(event: dict) -> bool:
    """With only the neighbour's credentials, the service can't know better than to call a site down."""
    if event["event"] == "resource_down":
        return any(owner in OWNERS for owner in event["owners"])
    return event["event"] == "local_down" or (event["event"] == "resource_denied" and event["owner"] in OWNERS)
