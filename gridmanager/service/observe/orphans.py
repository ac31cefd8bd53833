"""Finds the jobs of ours at one site that no local job owns, and removes them."""

from collections import defaultdict
from collections.abc import Collection, Iterable
from typing import NamedTuple

from gridmanager.access_point.requests import LocalEndings, ReadJobs
from gridmanager.core.failures import Cause, Failure, is_outage
from gridmanager.core.fairness import in_turns
from gridmanager.core.health import Health
from gridmanager.core.ids import MalformedError, job_of, submitter_of
from gridmanager.core.jobs import LocalJob, RemoteAd, Status, name_of
from gridmanager.core.tracking import is_orphan
from gridmanager.drivers import parse_job_id
from gridmanager.drivers.requests import Look
from gridmanager.service.observe.stale_copies import StaleCopies
from gridmanager.service.runtime import Runtime
from gridmanager.service.state.current import LocalState
from gridmanager.service.state.facts import is_news
from gridmanager.service.state.fleet import Fleet, Orphan, Resource, SiteState

RECHECK_AFTER = 10  # Poll intervals for which a job that turned out to be someone else's business is left alone.
MOST_TRIED = 3  # Of one owner's credentials, after one poll. Meanwhile no job at the site is confirmed as missing.


class _FormerOwner(NamedTuple):
    """It is kept `until` then even if no poll shows the copy as unowned. One under way won't, and a listing can lag."""

    resource: Resource
    until: float


class OrphanWatch:
    def __init__(
        self, runtime: Runtime, site: SiteState, fleet: Fleet, local_state: LocalState, stale_copies: StaleCopies
    ) -> None:
        self._calls, self._store, self._announcer = runtime.calls, runtime.store, runtime.announcer
        self._clock = runtime.clock
        self._site, self._fleet, self._local_state, self._stale_copies = site, fleet, local_state, stale_copies
        self._unowned_by_view: dict[str, list[RemoteAd]] = {}  # As the last poll of each showed them.
        self._polled: set[str] = set()  # The views that have answered in this round.
        self._former_owners: dict[str, _FormerOwner] = {}  # By remote id, of jobs that left a copy here.
        self._candidates: list[RemoteAd] = []
        self._cleared: dict[str, tuple[object, float]] = {}  # By remote id: how it looked, and until when.
        self._removed: dict[str, str | None] = {}  # Global ids by remote id. A site may be slow to drop them.
        self._sweep_due, self._attempts = False, 0
        self._shown: set[str] = set()  # The unowned copies of the last poll.

    @property
    def has_work(self) -> bool:
        return bool(self._candidates) or self._sweep_due

    @property
    def expects_copies(self) -> bool:
        """Whether a job has lately left a copy that we did not remove, and that is not yet known for an orphan."""
        return bool(self._former_owners.keys() - self._site.let_go.keys() - self._site.orphans.keys())

    def expect(self, remote_id: str, owner: Resource) -> None:
        """Should this copy turn out to be an orphan, it is that resource's."""
        self._former_owners[remote_id] = _FormerOwner(owner, self._recheck_at())

    def _recheck_at(self) -> float:
        return self._clock.now() + RECHECK_AFTER * self._site.settings.poll.interval

    def _fact(self, ad: RemoteAd) -> str:
        return f"{self._site.key} {ad.id} {ad.global_id}"

    def take(self, view: str, unowned: list[RemoteAd]) -> None:
        """Takes the ads of one view's poll that matched no job."""
        self._unowned_by_view[view] = unowned
        self._polled.add(view)

    def poll_ended(self, views: Collection[str]) -> None:
        """What a view that has not answered showed before is neither forgotten nor acted on."""
        site, polled, self._polled = self._site, self._polled, set()
        self._unowned_by_view = {view: ads for view, ads in self._unowned_by_view.items() if view in views}
        unowned = [ad for view, ads in self._unowned_by_view.items() if view in polled for ad in ads]
        site.let_go = {each: until for each, until in site.let_go.items() if until > self._clock.now()}
        self._forget_all_but({ad.id: ad for ads in self._unowned_by_view.values() for ad in ads}, views)
        stale = (pair for resource in site.resources.values() for pair in resource.stale_copies.items())
        left_behind = {(remote_id, name) for remote_id, global_id in stale for name in (global_id, None)}
        self._sweep_due, self._shown = bool(left_behind), {ad.id for ad in unowned}
        self._candidates = [
            ad
            for ad in unowned
            if ad.id not in site.orphans
            and ad.id not in site.let_go
            and (ad.id, ad.global_id) not in left_behind
            and not self._is_cleared(ad)
        ]

    def _forget_all_but(self, unowned: dict[str, RemoteAd], views: Collection[str]) -> None:
        site, store, now = self._site, self._store, self._clock.now()
        for remote_id, orphan in list(site.orphans.items()):
            if (ad := unowned.get(remote_id)) and ad.global_id == orphan.ad.global_id:
                orphan.ad = ad
            else:
                del site.orphans[remote_id]
        all_heard = len(self._unowned_by_view) == len(views)  # Since our start.
        announced = {key for key in store.facts("orphan") if all_heard and key.startswith(f"{site.key} ")}
        for key in announced - {self._fact(ad) for ad in unowned.values()}:
            store.drop_fact("orphan", key)
        self._former_owners = {
            each: owner for each, owner in self._former_owners.items() if each in unowned or owner.until > now
        }
        self._removed = {each: global_id for each, global_id in self._removed.items() if each in unowned}
        self._cleared = {each: how for each, how in self._cleared.items() if each in unowned and how[1] > now}

    def _clear(self, ad: RemoteAd) -> None:
        self._cleared[ad.id] = ((ad.global_id, ad.status), self._recheck_at())

    def _is_cleared(self, ad: RemoteAd) -> bool:
        return ad.id in self._cleared and self._cleared[ad.id][0] == (ad.global_id, ad.status)

    async def examine(self) -> None:
        """Looks into what the last poll brought up. Whatever fails here, the next poll brings up again."""
        candidates, self._candidates = self._candidates, []
        if self._sweep_due:
            self._sweep_due = False
            for resource in [each for each in self._site.resources.values() if each.stale_copies]:
                await self._stale_copies.sweep(resource, self._shown)
        found = await self.confirm(candidates)
        if isinstance(found, Failure) or not self._site.resources:
            return
        cancelled = await self._cancel_forced_out(found)
        for ad in found:
            if self._is_harmless(ad) or ad.id in cancelled:
                continue
            if self._may_be_on_its_way_out(ad):
                self._clear(ad)
            else:
                self._announce(ad)
        harmless = list(filter(self._is_harmless, found))
        self._attempts += bool(harmless)
        for ad, resource in await self._remove(harmless, "its submission was interrupted", MOST_TRIED):
            if (ad.id, ad.global_id) in self._removed.items():
                continue
            self._removed[ad.id] = ad.global_id
            fields = {"remote_id": ad.id, "global_id": ad.global_id, "reason": "its submission was interrupted"}
            self._announcer.say_of_resource(resource, "copy_removed", "Removed a copy that never ran.", **fields)

    async def _cancel_forced_out(self, ads: list[RemoteAd]) -> set[str]:
        """Takes in hand the copies whose jobs we saw go, and which the local history shows as removed.

        `condor_rm -forcex` doesn't wait for us. A job that is merely gone, as with a lost spool, is no reason to kill.
        """
        left = {ad.id: ad.global_id for ad in ads if ad.id in self._former_owners and not self._is_harmless(ad)}
        jobs = sorted(filter(None, (job_of(global_id or "") for global_id in left.values())))
        if not jobs or not self._stale_copies.may_remove:
            return set()
        endings = await self._calls.ask_locally(LocalEndings(jobs), self._calls.limiters.chores)
        if isinstance(endings, Failure):
            return set(left) if is_outage(endings) else set()
        removed = {
            each.global_id
            for each in endings
            if each.status is Status.REMOVED and job_of(each.global_id or "") == each.id
        }
        by_resource: dict[Resource, dict[str, str]] = defaultdict(dict)
        for remote_id, global_id in left.items():
            if global_id in removed and global_id and (owner := self._former_owners.get(remote_id)):
                by_resource[owner.resource][remote_id] = global_id
        for resource, copies in by_resource.items():
            await self._stale_copies.cancel(resource, copies)
        return {remote_id for copies in by_resource.values() for remote_id in copies}

    def _is_harmless(self, ad: RemoteAd) -> bool:
        """An unowned copy that never got its input holds nobody's work, so manage mode removes it unasked."""
        return ad.never_started and self._stale_copies.may_remove

    def _may_be_on_its_way_out(self, ad: RemoteAd) -> bool:
        """Whether we may have asked the site to remove it just before a restart."""
        site = self._site
        if ad.id in self._former_owners or self._fact(ad) in self._store.facts("orphan"):
            return False
        return self._stale_copies.is_manager and self._clock.now() < site.made_at + site.kind.removal_takes

    def _announce(self, ad: RemoteAd) -> None:
        site = self._site
        resource = self._likely_owners(ad)[0]
        site.orphans[ad.id] = Orphan(ad, resource)
        if is_news(self._store, "orphan", self._fact(ad), resource.key):
            fields = {"remote_id": ad.id, "remote_status": name_of(ad.status), "global_id": ad.global_id}
            self._announcer.say_of_site(
                site.name, "orphan", "The site has a job of ours that no local job owns.", **fields
            )

    async def confirm(self, ads: Collection[RemoteAd]) -> list[RemoteAd] | Failure:
        """Those that no local job owns, as the site shows them after that was established.

        The order matters. A job that is being submitted gets its remote id while it is busy, and one that is being
        removed leaves the site before it leaves the local queue.
        """
        # A job may have left while its batch is on its way. Taking its copy away would make the whole batch fail.
        in_batches = {job.local.global_id for each in self._site.resources.values() for job in each.work.submitting}
        unowned = await self._unowned([ad for ad in ads if ad.global_id not in in_batches and not self._is_busy(ad)])
        if isinstance(unowned, Failure):
            return unowned
        seen: dict[str, RemoteAd] = {}
        for user in {ad.user for ad in unowned}:
            some = await self._look({ad.id for ad in unowned if ad.user == user} - self._site.let_go.keys(), user)
            if isinstance(some, Failure):
                return some
            seen |= some
        fresh = [seen[ad.id] for ad in unowned if ad.id in seen and seen[ad.id].global_id == ad.global_id]
        sources = await self._look({ad.routed_from for ad in fresh if ad.routed_from})
        if isinstance(sources, Failure):
            return sources
        confirmed = []
        for ad in fresh:
            if ad.status is Status.REMOVED and not ad.kept:
                self._clear(ad)  # It is on its way out.
            elif ad.user and ad.status is None:
                continue  # It is not known yet whether it has run.
            elif is_orphan(ad, sources) or (self._is_harmless(ad) and not ad.routed_from):
                confirmed.append(ad)
            elif ad.routed_from:
                self._clear(ad)
        return confirmed

    def _is_busy(self, ad: RemoteAd) -> bool:
        job = self._fleet.job_behind(ad.global_id)
        return job is not None and job.busy

    async def _unowned(self, ads: list[RemoteAd]) -> list[RemoteAd] | Failure:
        """Asks about all grid jobs, not only ours: those of the stock gridmanager have the same submitter id."""
        if not ads:
            return []
        if self._local_state.health is not Health.UP:
            return Failure(Cause.REJECTED, f"the local schedd is {self._local_state.health}", local=True)
        ids = {job_of(ad.global_id or "") for ad in ads}
        selectors = None if None in ids else sorted(filter(None, ids))
        request = ReadJobs(selectors, "JobUniverse == 9", list(self._fleet.set_aside))
        read = await self._calls.ask_locally(request, self._calls.limiters.chores)
        if isinstance(read, Failure):
            return read
        claimed = {pair for job in read.jobs for pair in _claims(job)}
        not_ours = {job.global_id for job in read.jobs if not self._manages(job)}
        unowned, unread = [], {job.id for job in read.jobs if job.unread}
        for ad in ads:
            if job_of(ad.global_id or "") in unread or (unread and ad.global_id is None):
                continue  # Nobody can tell whether that job owns it.
            being_submitted = ad.never_started and ad.global_id in not_ours
            if (ad.id, ad.global_id) not in claimed and not being_submitted:
                unowned.append(ad)
            elif not self._fleet.job_behind(ad.global_id):
                self._clear(ad)
        return unowned

    def _manages(self, local: LocalJob) -> bool:
        job = self._fleet.job_behind(local.global_id)
        return job is not None and not job.foreign

    async def _look(self, remote_ids: set[str], view: str | None = None) -> dict[str, RemoteAd] | Failure:
        if not remote_ids:
            return {}
        if not (resource := self._site.reader(view)):
            return Failure(Cause.DENIED, "the site accepts none of our credentials")
        answer = await self._calls.ask(resource, Look(resource.target, sorted(remote_ids)), self._calls.limiters.polls)
        return answer if isinstance(answer, Failure) else {ad.id: ad for ad in answer.ads}

    def _likely_owners(self, ad: RemoteAd) -> list[Resource]:
        """The site's resources, the likeliest to own the copy first."""
        site = self._site
        recorded = self._store.facts("orphan").get(self._fact(ad))
        job = self._fleet.job_behind(ad.global_id)
        known = self._former_owners.get(ad.id) or job
        identity = known.resource.identity if known else None

        def rank(each: Resource) -> tuple[bool, ...]:
            return ad.user not in (None, each.credential.view), each.key != recorded, each.identity != identity

        return sorted(site.resources.values(), key=rank)

    async def remove(self, ads: Collection[RemoteAd], reason: str | None, who: str) -> set[str]:
        """Removes confirmed orphans on someone's request, and returns the remote ids of those that went."""
        removed = await self._remove(ads, reason or "an orphan")
        for ad, resource in removed:
            fields = {"job": job_of(ad.global_id or ""), "remote_id": ad.id, "global_id": ad.global_id}
            message = "Removed an orphan."
            self._announcer.say_of_resource(resource, "orphan_removed", message, **fields, by=who, reason=reason)
        return {ad.id for ad, _ in removed}

    def _to_try(self, ad: RemoteAd, most: int | None) -> list[Resource]:
        """An owner with thousands of credentials must not keep the right one from its turn."""
        by_owner = defaultdict(list)
        for each in self._likely_owners(ad):
            if each.health is Health.UP and _may_own(each, ad):
                by_owner[each.identity.owner].append(each)
        return in_turns(by_owner.values(), most, self._attempts)

    async def _remove(
        self, ads: Iterable[RemoteAd], reason: str, most: int | None = None
    ) -> list[tuple[RemoteAd, Resource]]:
        """Returns those that went, each with the resource whose credential did it.

        Only a credential that a job named for this site is ever tried. The site's own check tells which is right.
        """
        removed = []
        untried = [(ad, self._to_try(ad, most)) for ad in ads]
        while untried := [(ad, owners) for ad, owners in untried if owners]:
            turns: dict[Resource, dict[str, RemoteAd]] = defaultdict(dict)
            for ad, owners in untried:
                turns[owners.pop(0)][ad.id] = ad
            for resource, some in turns.items():
                copies = {ad.id: ad.global_id for ad in some.values()}
                for remote_id in await self._stale_copies.discard(resource, copies, reason):
                    self._site.orphans.pop(remote_id, None)
                    removed.append((some[remote_id], resource))
            gone = {ad.id for ad, _ in removed}
            untried = [(ad, owners) for ad, owners in untried if ad.id not in gone]
        return removed


def _may_own(resource: Resource, ad: RemoteAd) -> bool:
    """An owner can make a job name another schedd, whose copies must not then be removed with someone else's rights."""
    is_its_schedds = ad.global_id is None or submitter_of(ad.global_id) in resource.submitters
    return is_its_schedds and ad.user in (None, resource.credential.view)


def _claims(job: LocalJob) -> list[tuple[str, str | None]]:
    """The site isn't compared: one schedd may go by two names. A copy may show without the `@cluster` of its id."""
    try:
        remote_id = parse_job_id(job.grid_job_id or "")[1] or ""
    except MalformedError:
        return []
    return [(remote_id, job.global_id), (remote_id.partition("@")[0], job.global_id), (remote_id, None)]
