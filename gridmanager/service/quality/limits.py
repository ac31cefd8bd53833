"""Which waiting jobs may go to their site now: drains of a group, `max_idle`, `max_held`, `site_max_jobs` and trials.

A resource with none of these in force costs nothing here. For the others, a site's jobs are counted when a batch is
picked, and shortly after they change.
"""

import asyncio
from collections import Counter, defaultdict
from collections.abc import Callable, Collection, Iterable

from gridmanager.core import admission
from gridmanager.core.admission import Allowance, Claim, Limit
from gridmanager.core.jobs import ENDED, Status
from gridmanager.core.lifecycle import Step
from gridmanager.core.text import plural, span
from gridmanager.core.verdicts import DEGRADED, Standing, in_words
from gridmanager.service.listeners import Listener
from gridmanager.service.state.fleet import Resource, SiteState, TrackedJob

RECOUNT_AFTER = 0.5  # Seconds from a change. More changes come meanwhile, and share the count.


def is_throttled(resource: Resource) -> bool:
    return resource.site.settings.quality.throttle and resource.degraded


def is_limited(resource: Resource) -> bool:
    submit, site = resource.site.settings.submit, resource.site
    capped = submit.max_idle or submit.max_held or submit.site_max_jobs or _shares_stock_limit(resource)
    return bool(capped or resource.early_limit or any(drain.group for drain in site.drains) or is_throttled(resource))


def _shares_stock_limit(resource: Resource) -> bool:
    """The stock gridmanager counts an owner's jobs by their proxy's holder, whatever file that is in."""
    return bool(resource.site.settings.stock_limit and resource.identity.proxy and len(resource.site.resources) > 1)


def obstacle(resource: Resource, group: str | None) -> str | None:
    """Why no job of the group can be submitted here now."""
    found = resource.obstacle() or ("drained" if resource.drain(group) else None)
    return found or next((limit.reason for limit in _limits(resource, group) if limit.capacity <= 0), None)


def capacity(resource: Resource, group: str | None) -> int:
    return min([resource.capacity, *(limit.capacity for limit in _limits(resource, group))])


def waiting_ahead(resource: Resource, group: str | None) -> int:
    """The waiting jobs that would take the room before another of this group."""
    return (
        resource.allowance.wanted[group] if _limits(resource, group) and resource.allowance else _waiting_jobs(resource)
    )


def has_capacity(resource: Resource, waiting: Iterable[TrackedJob]) -> bool:
    """For any of these jobs, which are in one of its queues."""
    if resource.obstacle():
        return False
    if not is_limited(resource):
        return True
    if resource.allowance is None or resource.allowance.waiting != _waiting_jobs(resource):
        _survey(resource)
    assert resource.allowance is not None
    free = {group for group in resource.allowance.wanted if obstacle(resource, group) is None}
    return bool(free) and any(job.group in free for job in waiting)


def pick(resource: Resource, waiting: Iterable[TrackedJob], most: int) -> list[TrackedJob]:
    """The first of the jobs that may go. Those that do must be in `work.submitting` before the next `await`."""
    picked: list[TrackedJob] = []
    if limited := is_limited(resource):
        _survey(resource)
    open_groups = set(resource.allowance.wanted) if limited and resource.allowance else set()
    for job in waiting:
        if len(picked) >= most or (limited and not open_groups):
            break
        if limited and job.group not in open_groups:
            continue
        limits = _limits(resource, job.group) if limited else ()
        if limited and (resource.drain(job.group) or any(limit.capacity <= 0 for limit in limits)):
            open_groups.remove(job.group)
            continue
        for limit in limits:
            limit.capacity -= 1
            if limit.trials is not None:
                limit.trials[job.local.id] = resource.site.clock.wall()
        picked.append(job)
    if limited:
        resource.served_at = resource.site.clock.now()
        for each in _sharing_with(resource):
            each.allowance = None
    return picked


def forget(site: SiteState) -> None:
    for resource in site.resources.values():
        resource.allowance = None


def _limits(resource: Resource, group: str | None) -> list[Limit]:
    if not is_limited(resource):
        return []
    if resource.allowance is None:
        _survey(resource)
    assert resource.allowance is not None
    return resource.allowance.of(group)


def _waiting_jobs(resource: Resource) -> int:
    return sum(len(jobs) for queue, jobs in resource.work.queues.items() if queue.step is Step.SUBMIT)


def _sharing_with(resource: Resource) -> Collection[Resource]:
    """Those whose room may depend on this one's."""
    everyone = resource.site.resources.values()
    if resource.site.settings.submit.site_max_jobs:
        return everyone
    if _shares_stock_limit(resource):
        return [each for each in everyone if each.identity.owner == resource.identity.owner]
    return [resource]


def _survey(resource: Resource) -> None:
    allowances = {each: _allowance(each) for each in sorted(_sharing_with(resource), key=lambda each: each.served_at)}
    if resource.site.settings.stock_limit:
        _share_among_proxies(allowances)
    if most := resource.site.settings.submit.site_max_jobs:
        _share_site(allowances, most)
    for each, allowance in allowances.items():
        each.allowance = allowance


def _allowance(resource: Resource) -> Allowance:
    submit = resource.site.settings.submit
    allowance = Allowance(Counter(job.group for job in resource.work.to_submit), _waiting_jobs(resource))
    allowance.shared += [resource.early_limit] if resource.early_limit else []
    if submit.max_idle or submit.max_held:
        for group, (idle, held) in _count(resource).items():
            place = f"group {group} has" if group else "it has"
            if submit.max_idle:
                reason = f"full: {place} {plural(idle, 'job')} waiting (submit.max_idle)"
                allowance.add(group, Limit(submit.max_idle - idle, reason))
            if submit.max_held and held >= submit.max_held:
                allowance.add(group, Limit(0, f"paused: {place} {plural(held, 'job')} held (submit.max_held)"))
    if is_throttled(resource):
        trials: dict[int, Limit] = {}  # Groups that share a standing share its trials.
        for group in {*allowance.wanted, *resource.standings}:
            if (standing := resource.standing_for(group)) and standing.verdict in DEGRADED:
                if id(standing) not in trials:
                    trials[id(standing)] = _trials(resource, standing)
                allowance.add(group, trials[id(standing)])
    return allowance


def _count(resource: Resource) -> dict[str | None, list[int]]:
    """The jobs that are waiting at the site or are on their way, and those held there, by group."""
    counts: defaultdict[str | None, list[int]] = defaultdict(lambda: [0, 0])
    submitting = resource.work.submitting
    for job in resource.jobs.values():
        count, status = counts[job.group], job.local.status
        if status in ENDED or (job.remote_id is None and job not in submitting):
            continue
        remote = None if job.ad and job.ad.never_started else job.remote_status
        if Status.HELD in (status, remote):
            count[1] += 1
        elif remote is Status.IDLE or (remote is None and status is Status.IDLE):
            count[0] += 1
    return counts


def _trials(resource: Resource, standing: Standing) -> Limit:
    settings, now, on_trial = resource.site.settings, resource.site.clock.wall(), 0
    for name in standing.trials:
        job = resource.jobs.get(name)  # One that has left, or has another credential, counts until its outcome.
        under_way = job and (job.remote_id or job in resource.work.submitting or job.local.status in ENDED)
        on_trial += job is None or bool(under_way and job.local.status is not Status.HELD)
    pause = (settings.submit.retry_delay, settings.quality.window)
    rest = admission.next_trial(standing, *pause) - now
    waits_for = f"the next trial jobs go in {span(rest)}" if rest > 0 else f"{plural(on_trial, 'trial job')} under way"
    reason = (
        f"throttled: it is {in_words(standing.verdict)}, and gets its full flow when trial jobs succeed ({waits_for})"
    )
    return Limit(admission.trial_capacity(standing, on_trial, now, *pause), reason, standing.trials)


def _share_among_proxies(allowances: dict[Resource, Allowance]) -> None:
    limits: dict[object, Limit] = {}
    for resource, allowance in allowances.items():
        if holder := resource.inspection and resource.inspection.proxy_holder:
            key = resource.identity.owner, resource.identity.token, holder
            limit = limits.setdefault(key, Limit(resource.site.settings.submit.max_jobs, resource.why_full))
            limit.capacity -= resource.against_limit
            allowance.shared.append(limit)


def _share_site(allowances: dict[Resource, Allowance], most: int) -> None:
    """First among the owners, and then among each one's credentials."""
    claims: defaultdict[str, dict[Resource, Claim]] = defaultdict(dict)
    for resource, allowance in allowances.items():
        has = resource.submitted + sum(not job.counts_at_site for job in resource.work.submitting)
        wants = 0 if resource.obstacle() else allowance.demand(resource.drain)
        claims[resource.identity.owner][resource] = Claim(has, min(wants, resource.capacity))
    owners = {owner: Claim(*map(sum, zip(*some.values(), strict=True))) for owner, some in claims.items()}
    there = sum(claim.has for claim in owners.values())
    shares = admission.share(max(most - there, 0), owners)
    spare = max(most - there - sum(shares.values()), 0)
    reason = f"full: it has its {most:,} (submit.site_max_jobs)"
    if there < most:
        reason = f"full: what is left of its {most:,} goes to others who have fewer there (submit.site_max_jobs)"
    for owner, some in claims.items():
        for resource, given in admission.share(shares[owner], some).items():
            allowances[resource].shared.append(Limit(given + spare, reason))


class Recounts(Listener):
    """Any job's change may make room for another's, even of another owner. `on_capacity` is told who might use it."""

    def __init__(self, on_capacity: Callable[[Resource], None]) -> None:
        self._on_capacity = on_capacity
        self._due: set[SiteState] = set()

    def jobs_changed(self, jobs: Collection[TrackedJob]) -> None:
        for resource in {job.resource for job in jobs}:
            self.resource_changed(resource)

    def resource_changed(self, resource: Resource) -> None:
        if resource.allowance is not None or is_limited(resource):
            self.recount(resource)

    def recount(self, resource: Resource) -> None:
        if not self._due:
            asyncio.get_running_loop().call_later(RECOUNT_AFTER, self._recount_due)
        self._due.add(resource.site)

    def _recount_due(self) -> None:
        due, self._due = self._due, set()
        for site in due:
            forget(site)
            for resource in list(site.resources.values()):
                self._on_capacity(resource)
