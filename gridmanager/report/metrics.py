"""The service's state as Prometheus metrics, labelled by site and owner."""

from collections import Counter as Tally
from collections import defaultdict
from collections.abc import Iterator, Sequence
from contextlib import suppress
from typing import get_args

from prometheus_client import (
    CollectorRegistry,
    Counter,
    Histogram,
    ProcessCollector,
    disable_created_metrics,
    generate_latest,
)
from prometheus_client.core import GaugeMetricFamily, Metric

from gridmanager.core.events import LEVELS, Event
from gridmanager.core.outcomes import Count, Outcome
from gridmanager.core.text import printable
from gridmanager.report.samples import ResourceSample, SiteSample, Snapshot

SITE = ("schedd", "pool")
OWNER = (*SITE, "owner")
RESOURCE_STATES = ("unknown", "up", "down", "denied")
POLL_BUCKETS = (0.1, 0.5, 2, 10, 30)  # Seconds. Few, because each is a series for every site.
WAIT_BUCKETS = (60, 600, 3600, 6 * 3600, 24 * 3600)
OUTCOMES: tuple[str, ...] = get_args(Count)


class Metrics:
    """What accumulates between scrapes."""

    def __init__(self) -> None:
        disable_created_metrics()  # type: ignore[no-untyped-call]
        self._registry = CollectorRegistry()
        ProcessCollector(registry=self._registry)
        self._durations = Histogram(
            "gridmanager_poll_duration_seconds",
            "How long good polls took.",
            SITE,
            buckets=POLL_BUCKETS,
            registry=self._registry,
        )
        self._failures = Counter(
            "gridmanager_poll_failures", "Failed polls, by cause.", (*SITE, "cause"), registry=self._registry
        )
        self._outcomes = Counter(
            "gridmanager_outcomes", "Attempts, by what became of them.", (*SITE, "outcome"), registry=self._registry
        )
        self._core_seconds = Counter(
            "gridmanager_core_seconds", "The wall time of attempts, times their cores.", SITE, registry=self._registry
        )
        self._cpu_seconds = Counter(
            "gridmanager_cpu_seconds", "The processor time of attempts.", SITE, registry=self._registry
        )
        self._waits = Histogram(
            "gridmanager_wait_seconds",
            "How long attempts waited at their site before they started.",
            SITE,
            buckets=WAIT_BUCKETS,
            registry=self._registry,
        )
        events = Counter("gridmanager_events", "Events, by name.", ("event",), registry=self._registry)
        self._events = {name: events.labels(name) for name in LEVELS}
        self._causes: defaultdict[tuple[str, ...], set[str]] = defaultdict(set)

    def observe(self, event: Event) -> None:
        self._events[event.name].inc()
        if event.name == "poll" and isinstance(seconds := event.fields.get("seconds"), int | float):
            self._durations.labels(*_labels(*(str(event.fields.get(name) or "") for name in SITE))).observe(seconds)

    def count_failure(self, schedd: str, pool: str, cause: str) -> None:
        """`cause` is one of a few fixed words, never an error's text."""
        site = _labels(schedd, pool)
        self._causes[site].add(cause)
        self._failures.labels(*site, cause).inc()

    def add_site(self, schedd: str, pool: str) -> None:
        """Its counters begin at 0, or Prometheus would miss their first increase."""
        site = _labels(schedd, pool)
        for outcome in OUTCOMES:
            self._outcomes.labels(*site, outcome)
        for family in (self._core_seconds, self._cpu_seconds, self._waits):
            family.labels(*site)

    def count_outcome(self, schedd: str, pool: str, outcome: Outcome) -> None:
        site = _labels(schedd, pool)
        if outcome.count:
            self._outcomes.labels(*site, outcome.count).inc()
        if outcome.wait is not None:
            self._waits.labels(*site).observe(outcome.wait)
        for family, seconds in ((self._core_seconds, outcome.core_seconds), (self._cpu_seconds, outcome.cpu_seconds)):
            if seconds > 0:
                family.labels(*site).inc(round(seconds))

    def forget(self, schedd: str, pool: str) -> None:
        site = _labels(schedd, pool)
        for family in (self._durations, self._core_seconds, self._cpu_seconds, self._waits):
            with suppress(KeyError):
                family.remove(*site)
        for outcome in OUTCOMES:
            with suppress(KeyError):
                self._outcomes.remove(*site, outcome)
        for cause in self._causes.pop(site, ()):
            self._failures.remove(*site, cause)

    def render(self, snapshot: Snapshot) -> bytes:
        """The page for `/metrics`. Any thread may call it."""
        return generate_latest(_Gauges(snapshot)) + generate_latest(self._registry)


class _Gauges:
    def __init__(self, snapshot: Snapshot) -> None:
        self._snapshot = snapshot

    def collect(self) -> Iterator[Metric]:
        yield from _service_gauges(self._snapshot)
        yield from _site_gauges(self._snapshot.sites)
        yield from _resource_gauges(self._snapshot.resources)
        yield from _quality_gauges(self._snapshot.resources)


def _labels(*values: str) -> tuple[str, ...]:
    return tuple(map(printable, values))


def _gauge(name: str, meaning: str, labels: Sequence[str]) -> GaugeMetricFamily:
    return GaugeMetricFamily(f"gridmanager_{name}", meaning, labels=labels)


def _service_gauges(snapshot: Snapshot) -> Iterator[Metric]:
    mode = _gauge("mode", "1 for the mode in force.", ("mode",))
    mode.add_metric((snapshot.mode,), 1)
    yield mode
    feeds = _gauge("downtime_feed_up", "Whether the last reading of a feed of downtimes worked.", ("format", "source"))
    failing = {(each.format, each.source) for each in snapshot.feeds if not each.up}
    for feed in dict.fromkeys((each.format, each.source) for each in snapshot.feeds):
        feeds.add_metric(_labels(*feed), feed not in failing)
    yield feeds
    for name, meaning, value in (
        ("local_up", "Whether the local schedd answers.", snapshot.local_up),
        ("last_reload_successful", "Whether the last reload of the settings worked.", snapshot.reload_ok),
        ("invalid_jobs", "Jobs with no usable site.", snapshot.invalid_jobs),
    ):
        yield GaugeMetricFamily(f"gridmanager_{name}", meaning, value)


def _site_gauges(sites: Sequence[SiteSample]) -> list[Metric]:
    last_poll = _gauge("last_poll_timestamp_seconds", "When the last good poll was.", SITE)
    interval = _gauge("poll_interval_seconds", "The site's poll.interval.", SITE)
    verdict = _gauge("site_verdict", "1 for the verdict on the whole site, if it has one.", (*SITE, "verdict"))
    for labels, site in {_labels(each.schedd, each.pool): each for each in sites}.items():
        if site.verdict:
            verdict.add_metric((*labels, site.verdict), 1)
        interval.add_metric(labels, site.poll_interval)
        if site.last_poll is not None:
            last_poll.add_metric(labels, site.last_poll)
    return [last_poll, interval, verdict]


def _resource_gauges(resources: Sequence[ResourceSample]) -> list[Metric]:
    up = _gauge("resource_up", "Whether all of the owner's resources at the site are up.", OWNER)
    states = _gauge("resources", "Resources, by state.", (*OWNER, "state"))
    drained = _gauge("resource_drained", "Whether new submissions are stopped.", OWNER)
    jobs = _gauge("jobs", "Jobs, by state and remote status.", (*OWNER, "state", "remote_status"))
    missing = _gauge("missing_jobs", "Jobs that the site has lost.", OWNER)
    orphans = _gauge("orphan_jobs", "Remote jobs of ours that no local job owns.", OWNER)
    expiry = _gauge("credential_expiry_timestamp_seconds", "When the first credential with jobs expires.", OWNER)
    for labels, group in _by_owner(resources).items():
        counts = sum((Tally(each.jobs) for each in group), Tally[tuple[str, str | None]]())
        up.add_metric(labels, all(each.state == "up" for each in group))
        drained.add_metric(labels, any(each.drained for each in group))
        missing.add_metric(labels, sum(count for (state, _), count in counts.items() if state == "missing"))
        orphans.add_metric(labels, sum(each.orphans for each in group))
        for state in RESOURCE_STATES:
            states.add_metric((*labels, state), sum(each.state == state for each in group))
        for (state, status), count in counts.items():
            jobs.add_metric((*labels, state, status or "none"), count)
        if (earliest := _earliest_expiry(group)) is not None:
            expiry.add_metric(labels, earliest)
    return [up, states, drained, jobs, missing, orphans, expiry]


def _quality_gauges(resources: Sequence[ResourceSample]) -> list[Metric]:
    unused = _gauge("unused_resources", "Resources with no jobs left, by state.", (*OWNER, "state"))
    verdicts = _gauge("verdicts", "Resources, by verdict.", (*OWNER, "verdict"))
    groups = _gauge("degraded_groups", "Groups that have a bad verdict, and are not drained.", OWNER)
    throttled = _gauge("resource_throttled", "Whether some jobs get only trials.", OWNER)
    held = _gauge("held_jobs", "Jobs that are held, here or at the site.", OWNER)
    outcomes = _gauge("recent_outcomes", "Outcomes within quality.window.", (*OWNER, "outcome"))
    for labels, group in _by_owner(resources).items():
        groups.add_metric(labels, sum(each.degraded_groups for each in group))
        throttled.add_metric(labels, any(each.throttled for each in group))
        held.add_metric(labels, sum(each.held for each in group))
        for family, counts in (
            (unused, Tally(each.state for each in group if not any(each.jobs.values()))),
            (verdicts, Tally(each.verdict for each in group if each.verdict)),
            (outcomes, sum((Tally(each.outcomes) for each in group), Tally[str]())),
        ):
            for name, count in counts.items():
                family.add_metric((*labels, name), count)
    return [unused, verdicts, groups, throttled, held, outcomes]


def _by_owner(resources: Sequence[ResourceSample]) -> dict[tuple[str, ...], list[ResourceSample]]:
    groups = defaultdict(list)
    for resource in resources:
        groups[_labels(resource.schedd, resource.pool, resource.owner)].append(resource)
    return groups


def _earliest_expiry(group: Sequence[ResourceSample]) -> float | None:
    expiries = (each.credential_expiry for each in group if any(each.jobs.values()))
    return min((expiry for expiry in expiries if expiry is not None), default=None)
