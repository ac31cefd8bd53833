"""Finds the jobs of ours at one site that no local job owns, and removes copies that we know to be unwanted."""

import time
from collections.abc import Collection

from gridmanager.condor.messages import Discard, Look, ReadJobs
from gridmanager.core.failures import Failure
from gridmanager.core.ids import MalformedError, job_of, parse_grid_job_id, parse_selector
from gridmanager.core.jobs import LocalJob, RemoteAd, name_of
from gridmanager.core.tracking import is_orphan
from gridmanager.service.context import Context
from gridmanager.service.fleet import Health, Orphan, Resource, SiteState
from gridmanager.service.local_queue import LocalQueue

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
        site, store, now = self._site, self._context.store, time.monotonic()
        by_id = {ad.id: ad for ad in unowned}
        for orphan in list(site.orphans.values()):
            if (ad := by_id.get(orphan.ad.id)) and ad.global_id == orphan.ad.global_id:
                orphan.ad = ad
            else:
                del site.orphans[orphan.ad.id]
        announced = {self._fact(ad) for ad in unowned}
        for key in [key for key in store.facts("orphan") if key.startswith(f"{site.key} ") and key not in announced]:
            store.drop_fact("orphan", key)
        site.former_owners = {each: owner for each, owner in site.former_owners.items() if each in by_id}
        self._cleared = {each: how for each, how in self._cleared.items() if each in by_id and how[1] > now}
        leftovers = {pair for resource in site.resources.values() for pair in resource.leftovers.items()}
        self._sweep_due = bool(leftovers) and self._context.managing
        self._candidates = [
            ad
            for ad in unowned
            if ad.id not in site.orphans and (ad.id, ad.global_id) not in leftovers
            if self._cleared.get(ad.id, (None,))[0] != (ad.global_id, ad.status)
        ]

    async def examine(self) -> None:
        context, site = self._context, self._site
        candidates, self._candidates = self._candidates, []
        if self._sweep_due:
            self._sweep_due = False
            await self._sweep_leftovers()
        found = await self.confirm(candidates)
        if isinstance(found, Failure):
            return
        stillborn = [ad for ad in found if ad.never_started and self._may_act()]
        await self.remove(stillborn, "its submission was interrupted", None)
        for ad in found:
            if is_orphan(ad, {}) and not (ad.never_started and self._may_act()) and site.resources:
                stored = context.store.facts("orphan").get(self._fact(ad))
                resource = next((each for each in site.resources.values() if each.key == stored), self._owners(ad)[0])
                site.orphans[ad.id] = Orphan(ad, resource)
                if context.is_news("orphan", self._fact(ad), resource.key):
                    message = "The site has a job of ours that no local job owns."
                    fields = {"remote_id": ad.id, "remote_status": name_of(ad.status), "global_id": ad.global_id}
                    context.say_of_site(site, "orphan", message, **fields)

    def _may_act(self) -> bool:
        return self._context.managing and self._context.local.conflict is None

    def _busy(self, global_id: str | None) -> bool:
        job = self._context.fleet.jobs.get(job_of(global_id or "") or "")
        return job is not None and job.busy

    async def confirm(self, ads: Collection[RemoteAd]) -> list[RemoteAd] | Failure:
        """Those that no local job owns, as the site shows them after that was established.

        The order matters. A job that is being submitted gets its remote id while it is busy, and one that is being
        removed leaves the site before it leaves the local queue.
        """
        context, speaker = self._context, self._site.speaker()
        ads = [ad for ad in ads if not self._busy(ad.global_id)]
        if not ads or speaker is None or context.local.health is not Health.UP:
            return []
        owners = await self._possible_owners(ads)
        if isinstance(owners, Failure):
            return owners
        owned = {pair for job in owners for pair in _claims(job)}
        theirs = {job.global_id for job in owners if job.id not in context.fleet.jobs}
        until = time.monotonic() + RECHECK_AFTER * self._site.settings.poll.interval
        unowned = {}
        for ad in ads:
            if (ad.id, ad.global_id) not in owned and not (ad.never_started and ad.global_id in theirs):
                unowned[ad.id] = ad
            elif job_of(ad.global_id or "") not in context.fleet.jobs:
                self._cleared[ad.id] = ((ad.global_id, ad.status), until)
        if not unowned:
            return []
        answer = await context.ask(speaker, Look(speaker.target, list(unowned)), context.lanes.polls)
        if isinstance(answer, Failure):
            return answer
        fresh = [ad for ad in answer.ads if ad.id in unowned and ad.global_id == unowned[ad.id].global_id]
        neighbours = {}
        if sources := {ad.routed_from for ad in fresh if ad.routed_from and _is_job_id(ad.routed_from)}:
            answer = await context.ask(speaker, Look(speaker.target, list(sources)), context.lanes.polls)
            if isinstance(answer, Failure):
                return answer
            neighbours = {ad.id: ad for ad in answer.ads}
        confirmed = []
        for ad in fresh:
            if is_orphan(ad, neighbours) or (ad.never_started and self._may_act()):
                confirmed.append(ad)
            elif ad.routed_from:
                self._cleared[ad.id] = ((ad.global_id, ad.status), until)
        return confirmed

    async def _possible_owners(self, ads: Collection[RemoteAd]) -> list[LocalJob] | Failure:
        """Whether they meet `local.constraint` or not: the stock gridmanager's jobs have the same submitter id."""
        ids = {job_of(ad.global_id or "") for ad in ads}
        request = ReadJobs(None if None in ids else sorted(filter(None, ids)), "JobUniverse == 9")
        read = await self._context.ask_locally(request, self._context.lanes.chores)
        return read if isinstance(read, Failure) else read.jobs

    def _owners(self, ad: RemoteAd) -> list[Resource]:
        """The site's resources, the likeliest to own the copy first."""
        site = self._site
        job = self._context.fleet.jobs.get(job_of(ad.global_id or "") or "")
        known = site.orphans[ad.id].resource if ad.id in site.orphans else site.former_owners.get(ad.id)
        identity = known.identity if known else job.resource.identity if job else None
        return sorted(site.resources.values(), key=lambda each: each.identity != identity)

    async def remove(self, ads: Collection[RemoteAd], reason: str, who: str | None) -> set[str]:
        """Removes confirmed orphans, and returns the remote ids of those that went.

        Only a credential that a job named for this site is ever tried. The site's own check tells which is right.
        """
        left = {ad.id: (ad, self._owners(ad)) for ad in ads}
        for turn in range(len(self._site.resources)):
            for resource in {owners[turn] for _, owners in left.values() if turn < len(owners)}:
                some = {ad.id: ad.global_id for ad, owners in left.values() if owners[turn : turn + 1] == [resource]}
                for remote_id in await self._discard(resource, some, reason):
                    ad, _ = left.pop(remote_id)
                    self._site.orphans.pop(remote_id, None)
                    event, message = (
                        ("orphan_removed", "an orphan") if who else ("copy_removed", "a copy that never ran")
                    )
                    fields = {"remote_id": remote_id, "global_id": ad.global_id, "by": who, "reason": reason}
                    job = {"job": job_of(ad.global_id or "")} if who else {}
                    self._context.say_of_resource(resource, event, f"Removed {message}.", **job, **fields)
        return {ad.id for ad in ads} - left.keys()

    async def _discard(self, resource: Resource, copies: dict[str, str | None], reason: str) -> list[str]:
        if not copies or resource.health is not Health.UP or not self._may_act():
            return []
        request = Discard(resource.target, sorted(self._site.submitters), copies, reason)
        gone = await self._context.ask(resource, request, self._context.lanes.actions)
        return [] if isinstance(gone, Failure) else gone

    async def _sweep_leftovers(self) -> None:
        context = self._context
        for resource in [each for each in self._site.resources.values() if each.leftovers]:
            ids = {job_of(global_id) or "" for global_id in resource.leftovers.values()}
            quiet = {each: global_id for each, global_id in resource.leftovers.items() if not self._busy(global_id)}
            if not await self._local.read(ids & context.fleet.jobs.keys()):
                return
            # A move may have been dropped after its copy was listed here. Then the job still wants it.
            wanted = {(job.remote_id, job.local.global_id) for job in resource.jobs.values()}
            unwanted: dict[str, str | None] = {pair[0]: pair[1] for pair in quiet.items() if pair not in wanted}
            for remote_id in await self._discard(resource, unwanted, "its job has moved on"):
                job = job_of(resource.leftovers.pop(remote_id, ""))
                context.store.drop_fact("leftover", f"{remote_id} {resource.key}")
                message = "The copy that was left at the site is gone."
                context.say_of_resource(resource, "copy_removed", message, job=job, remote_id=remote_id)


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
