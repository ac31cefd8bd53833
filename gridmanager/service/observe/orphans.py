"""Finds the jobs of ours at one site that no local job owns, and removes them."""

import time
from collections import defaultdict
from collections.abc import Collection, Iterable

from gridmanager.core.failures import Cause, Failure
from gridmanager.core.ids import MalformedError, job_of, parse_grid_job_id, parse_selector
from gridmanager.core.jobs import LocalJob, RemoteAd, name_of
from gridmanager.core.tracking import is_orphan
from gridmanager.service.context import Context
from gridmanager.service.observe import stale_copies
from gridmanager.service.observe.local_queue import LocalQueue
from gridmanager.service.state.fleet import Health, Orphan, Resource, SiteState
from gridmanager.workers.messages import Look, ReadJobs

RECHECK_AFTER = 10  # Poll intervals for which a job that turned out to be someone else's business is left alone.


class OrphanWatch:
    def __init__(self, context: Context, site: SiteState, local: LocalQueue) -> None:
        self._context, self._site, self._local = context, site, local
        self._candidates: list[RemoteAd] = []
        self._cleared: dict[str, tuple[object, float]] = {}  # By remote id: how it looked, and until when.
        self._sweep_due = False

    @property
    def has_work(self) -> bool:
        return bool(self._candidates) or self._sweep_due

    def _fact(self, ad: RemoteAd) -> str:
        return f"{self._site.key} {ad.id} {ad.global_id}"

    def take(self, unowned: list[RemoteAd]) -> None:
        """Takes the ads of a poll that matched no job."""
        site = self._site
        self._forget_all_but({ad.id: ad for ad in unowned})
        left_behind = {pair for resource in site.resources.values() for pair in resource.leftovers.items()}
        self._sweep_due = bool(left_behind) and self._context.managing
        self._candidates = [
            ad
            for ad in unowned
            if ad.id not in site.orphans and (ad.id, ad.global_id) not in left_behind and not self._is_cleared(ad)
        ]

    def _forget_all_but(self, unowned: dict[str, RemoteAd]) -> None:
        site, store, now = self._site, self._context.store, time.monotonic()
        for remote_id, orphan in list(site.orphans.items()):
            if (ad := unowned.get(remote_id)) and ad.global_id == orphan.ad.global_id:
                orphan.ad = ad
            else:
                del site.orphans[remote_id]
        announced = {key for key in store.facts("orphan") if key.startswith(f"{site.key} ")}
        for key in announced - {self._fact(ad) for ad in unowned.values()}:
            store.drop_fact("orphan", key)
        site.former_owners = {each: owner for each, owner in site.former_owners.items() if each in unowned}
        self._cleared = {each: how for each, how in self._cleared.items() if each in unowned and how[1] > now}

    def _clear(self, ad: RemoteAd) -> None:
        until = time.monotonic() + RECHECK_AFTER * self._site.settings.poll.interval
        self._cleared[ad.id] = ((ad.global_id, ad.status), until)

    def _is_cleared(self, ad: RemoteAd) -> bool:
        return ad.id in self._cleared and self._cleared[ad.id][0] == (ad.global_id, ad.status)

    async def examine(self) -> None:
        """Looks into what the last poll brought up. Whatever fails here, the next poll brings up again."""
        candidates, self._candidates = self._candidates, []
        if self._sweep_due:
            self._sweep_due = False
            for resource in [each for each in self._site.resources.values() if each.leftovers]:
                await stale_copies.sweep(self._context, self._local, resource)
        found = await self.confirm(candidates)
        if isinstance(found, Failure) or not self._site.resources:
            return
        for ad in found:
            if not self._is_stillborn(ad):
                self._announce(ad)
        for ad, resource in await self._remove(filter(self._is_stillborn, found), "its submission was interrupted"):
            fields = {"remote_id": ad.id, "global_id": ad.global_id, "reason": "its submission was interrupted"}
            self._context.say_of_resource(resource, "copy_removed", "Removed a copy that never ran.", **fields)

    def _is_stillborn(self, ad: RemoteAd) -> bool:
        """An unowned copy that never got its input holds nobody's work, so manage mode removes it unasked."""
        return ad.never_started and stale_copies.may_remove(self._context)

    def _announce(self, ad: RemoteAd) -> None:
        context, site = self._context, self._site
        resource = self._likely_owners(ad)[0]
        site.orphans[ad.id] = Orphan(ad, resource)
        if context.is_news("orphan", self._fact(ad), resource.key):
            fields = {"remote_id": ad.id, "remote_status": name_of(ad.status), "global_id": ad.global_id}
            context.say_of_site(site, "orphan", "The site has a job of ours that no local job owns.", **fields)

    async def confirm(self, ads: Collection[RemoteAd]) -> list[RemoteAd] | Failure:
        """Those that no local job owns, as the site shows them after that was established.

        The order matters. A job that is being submitted gets its remote id while it is busy, and one that is being
        removed leaves the site before it leaves the local queue.
        """
        unowned = await self._unowned([ad for ad in ads if not self._is_busy(ad)])
        if isinstance(unowned, Failure):
            return unowned
        seen = await self._look({ad.id for ad in unowned})
        if isinstance(seen, Failure):
            return seen
        fresh = [seen[ad.id] for ad in unowned if ad.id in seen and seen[ad.id].global_id == ad.global_id]
        sources = await self._look({ad.routed_from for ad in fresh if ad.routed_from and _is_job_id(ad.routed_from)})
        if isinstance(sources, Failure):
            return sources
        confirmed = []
        for ad in fresh:
            if is_orphan(ad, sources) or (self._is_stillborn(ad) and not ad.routed_from):
                confirmed.append(ad)
            elif ad.routed_from:
                self._clear(ad)
        return confirmed

    def _is_busy(self, ad: RemoteAd) -> bool:
        job = stale_copies.job_behind(self._context, ad.global_id)
        return job is not None and job.busy

    async def _unowned(self, ads: list[RemoteAd]) -> list[RemoteAd] | Failure:
        """Asks about all grid jobs, not only ours: those of the stock gridmanager have the same submitter id."""
        context = self._context
        if not ads:
            return []
        if context.local.health is not Health.UP:
            return Failure(Cause.REJECTED, f"the local schedd is {context.local.health}", local=True)
        ids = {job_of(ad.global_id or "") for ad in ads}
        request = ReadJobs(None if None in ids else sorted(filter(None, ids)), "JobUniverse == 9")
        read = await context.ask_locally(request, context.lanes.chores)
        if isinstance(read, Failure):
            return read
        claimed = {pair for job in read.jobs for pair in _claims(job)}
        not_ours = {job.global_id for job in read.jobs if not self._manages(job)}
        unowned = []
        for ad in ads:
            being_submitted = ad.never_started and ad.global_id in not_ours
            if (ad.id, ad.global_id) not in claimed and not being_submitted:
                unowned.append(ad)
            elif not stale_copies.job_behind(context, ad.global_id):
                self._clear(ad)
        return unowned

    def _manages(self, local: LocalJob) -> bool:
        job = stale_copies.job_behind(self._context, local.global_id)
        return job is not None and not job.foreign

    async def _look(self, remote_ids: set[str]) -> dict[str, RemoteAd] | Failure:
        if not remote_ids:
            return {}
        if not (speaker := self._site.speaker()):
            return Failure(Cause.DENIED, "the site accepts none of our credentials")
        answer = await self._context.ask(speaker, Look(speaker.target, sorted(remote_ids)), self._context.lanes.polls)
        return answer if isinstance(answer, Failure) else {ad.id: ad for ad in answer.ads}

    def _likely_owners(self, ad: RemoteAd) -> list[Resource]:
        """The site's resources, the likeliest to own the copy first."""
        site = self._site
        recorded = self._context.store.facts("orphan").get(self._fact(ad))
        job = stale_copies.job_behind(self._context, ad.global_id)
        known = site.former_owners.get(ad.id) or (job.resource if job else None)
        identity = known.identity if known else None
        return sorted(site.resources.values(), key=lambda each: (each.key != recorded, each.identity != identity))

    async def remove(self, ads: Collection[RemoteAd], reason: str | None, who: str) -> set[str]:
        """Removes confirmed orphans on someone's request, and returns the remote ids of those that went."""
        removed = await self._remove(ads, reason or "an orphan")
        for ad, resource in removed:
            fields = {"job": job_of(ad.global_id or ""), "remote_id": ad.id, "global_id": ad.global_id}
            message = "Removed an orphan."
            self._context.say_of_resource(resource, "orphan_removed", message, **fields, by=who, reason=reason)
        return {ad.id for ad, _ in removed}

    async def _remove(self, ads: Iterable[RemoteAd], reason: str) -> list[tuple[RemoteAd, Resource]]:
        """Returns those that went, each with the resource whose credential did it.

        Only a credential that a job named for this site is ever tried. The site's own check tells which is right.
        """
        removed = []
        untried = [(ad, self._likely_owners(ad)) for ad in ads]
        while untried := [(ad, owners) for ad, owners in untried if owners]:
            turns: dict[Resource, dict[str, RemoteAd]] = defaultdict(dict)
            for ad, owners in untried:
                turns[owners.pop(0)][ad.id] = ad
            for resource, some in turns.items():
                copies = {ad.id: ad.global_id for ad in some.values()}
                for remote_id in await stale_copies.discard(self._context, resource, copies, reason):
                    self._site.orphans.pop(remote_id, None)
                    removed.append((some[remote_id], resource))
            gone = {ad.id for ad, _ in removed}
            untried = [(ad, owners) for ad, owners in untried if ad.id not in gone]
        return removed


def _claims(job: LocalJob) -> list[tuple[str, str | None]]:
    """The site isn't compared: one schedd may go by two names."""
    try:
        remote_id = parse_grid_job_id(job.grid_job_id or "")[1]
    except MalformedError:
        return []
    return [(remote_id, job.global_id), (remote_id, None)]


def _is_job_id(text: str) -> bool:
    try:
        return "." in parse_selector(text)
    except MalformedError:
        return False
