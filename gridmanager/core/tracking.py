"""Matches what a site says to the local jobs, and decides which are missing.

Every answer carries the monotonic time at which its question was asked, and an older one never replaces a newer.
"""

import sys
from collections.abc import Callable, Iterable, Mapping
from dataclasses import dataclass, field
from enum import Enum, StrEnum, auto

from msgspec.structs import replace

from gridmanager.core.ids import JobLocation, Site
from gridmanager.core.jobs import ENDED, LocalJob, RemoteAd, Status, name_of

STAGING_GRACE = 600  # Seconds for which an unowned job that waits for its input counts as on its way in.


class Presence(Enum):
    UNASKED = auto()
    FOUND = auto()
    SUSPECT = auto()  # A poll lacked it; not confirmed yet.
    MISSING = auto()
    GONE = auto()  # Absent, as it should be.


class State(StrEnum):
    UNSUBMITTED = "unsubmitted"
    FOUND = "found"
    MISSING = "missing"
    UNKNOWN = "unknown"
    FINISHED = "finished"
    INVALID = "invalid"


@dataclass(slots=True, eq=False)
class Job:
    """All that is known about one job. Fields that end in `_at` are monotonic times."""

    local: LocalJob
    location_of: Callable[[LocalJob], JobLocation]  # Only the drivers know how sites and remote ids are spelled.
    read_at: float = 0.0
    site: Site | None = None
    remote_id: str | None = None
    invalid: str | None = None
    answered_at: float = 0.0
    suspected_at: float = 0.0
    presence: Presence = Presence.UNASKED
    ad: RemoteAd | None = None
    last_seen: float | None = None
    missing_reason: str | None = None
    busy: bool = False

    def __post_init__(self) -> None:
        self.site, self.remote_id, self.invalid = self.location_of(self.local)

    def read(self, local: LocalJob, asked_at: float, now: float) -> bool:
        """Takes a view of the local job, unless a newer one is known."""
        if asked_at < self.read_at:
            return False
        # Keeping the old of two equal values lets the memory of a whole read go back to the system.
        old, self.local, self.read_at = self.local, self.local if local == self.local else local, asked_at
        if (local.id, local.global_id) == (old.id, old.global_id):
            local.id, local.global_id = old.id, old.global_id
        if local.grid_job_id == old.grid_job_id:
            local.grid_job_id = old.grid_job_id
        if (old.grid_job_id, old.grid_resource, old.status) != (local.grid_job_id, local.grid_resource, local.status):
            self.site, remote_id, self.invalid = self.location_of(self.local)
            self.remote_id = self.remote_id if remote_id == self.remote_id else remote_id
        if old.grid_job_id != local.grid_job_id:
            # Only a question asked from now on is sure to have been asked after the copy was made.
            self.answered_at, self.presence, self.ad = now, Presence.UNASKED, None
            if local.grid_job_id:
                self.missing_reason = self.last_seen = None
        elif local.status in ENDED and self.presence in (Presence.SUSPECT, Presence.MISSING):
            self.presence = Presence.GONE
        return True

    def see(self, ad: RemoteAd, asked_at: float, wall: float) -> bool:
        """Takes the job's remote ad, unless a newer answer is known.

        That later polls still lack a suspect is nothing new. Otherwise a direct query slower than they never counted.
        """
        if asked_at < (self.suspected_at if self.presence is Presence.SUSPECT else self.answered_at):
            return False
        old = self.ad
        if old and ad.hold_reason is None and ad.hold and (old.hold, old.entered) == (ad.hold, ad.entered):
            ad.hold_reason = old.hold_reason
        if ad.site_status:
            ad.site_status, ad.user = sys.intern(ad.site_status), ad.user and sys.intern(ad.user)
            ad.entered = old.entered if old and old.status is ad.status else int(wall)  # Such a site gives no time.
        ad.global_id = ad.global_id and self.local.global_id  # Equal already; one string serves both.
        ad.id = self.remote_id if self.remote_id and ad.id == self.remote_id else ad.id
        self.ad, self.answered_at, self.presence, self.last_seen, self.missing_reason = (
            ad,
            asked_at,
            Presence.FOUND,
            wall,
            None,
        )
        return True

    def lack(self, asked_at: float) -> None:
        """Takes a complete answer that doesn't have the job."""
        if asked_at < self.answered_at or self.remote_id is None:
            return
        self.answered_at = asked_at
        if self.local.status in ENDED:
            self.presence = Presence.GONE
        elif self.presence not in (Presence.SUSPECT, Presence.MISSING):
            self.presence, self.suspected_at = Presence.SUSPECT, asked_at

    def unask(self) -> None:
        """The last poll did not cover the job, so what was known of it is no longer fresh."""
        if self.presence in (Presence.FOUND, Presence.SUSPECT):
            self.presence = Presence.UNASKED

    def confirm(self, absent_at: float, is_proof: bool = True) -> bool:
        """Declares the job missing, if the direct query asked at `absent_at` and a later local read agree."""
        if self.presence is not Presence.SUSPECT or self.suspected_at > absent_at or self.read_at < absent_at:
            return False
        intent = self.local.intent
        if self.busy or (intent and intent.kind != "lost" and (is_proof or intent.is_final)):
            return False  # We may be taking the copy away ourselves.
        self.presence = Presence.MISSING
        return True

    def state(self, answering: bool) -> State:
        """`answering` is whether the latest attempt to poll the job's site worked."""
        ended = self.local.status in ENDED
        if self.invalid:
            return State.INVALID
        if self.remote_id is None:
            if ended:
                return State.FINISHED
            return State.MISSING if self.local.held_as_missing else State.UNSUBMITTED
        if self.presence is Presence.MISSING:
            return State.MISSING
        if self.presence is Presence.GONE:
            return State.FINISHED
        return State.FOUND if self.presence is Presence.FOUND and answering else State.UNKNOWN

    @property
    def remote_status(self) -> Status | None:
        if self.remote_id is None or self.presence in (Presence.SUSPECT, Presence.MISSING):
            return None
        return self.ad.status if self.ad else self.local.grid_status

    @property
    def site_status(self) -> str | None:
        """The site's own name for the `remote_status`."""
        status = name_of(self.remote_status)
        return status and ((self.ad.site_status if self.ad else self.local.grid_site_status) or status)

    @property
    def hold_ends_its_copy(self) -> bool:
        is_under_way = self.presence is Presence.FOUND and self.remote_status is not Status.COMPLETED
        is_spared = self.local.hold_spares_an_ended_copy and not is_under_way
        return bool(self.remote_id) and self.local.hold_ends_its_copy and not is_spared

    @property
    def names_another_site(self) -> bool:
        """Whether its GridResource has been edited since its copy was made."""
        return self.location_of(replace(self.local, grid_job_id=None)).site not in (None, self.site)

    @property
    def site_user(self) -> str | None:
        return self.remote_id and (self.local.site_user or (self.ad.user if self.ad else None))


@dataclass(slots=True)
class Matching:
    """What an answer changed. `changed` pairs each job with its previous remote status.

    `news` are all the jobs but those that it showed exactly as they were. `ads` are all of its own, by remote id.
    """

    ads: dict[str, RemoteAd] = field(default_factory=dict)
    news: list[Job] = field(default_factory=list)
    changed: list[tuple[Job, Status | None]] = field(default_factory=list)
    reappeared: list[Job] = field(default_factory=list)
    suspects: list[Job] = field(default_factory=list)
    unowned: list[RemoteAd] = field(default_factory=list)


def match(jobs: Iterable[Job], ads: Iterable[RemoteAd], asked_at: float, wall: float) -> Matching:
    """Applies a complete answer to the jobs that its question covered."""
    by_id = {ad.id: ad for ad in ads}
    result, found = Matching(), Presence.FOUND
    owned = result.ads
    for job in jobs:
        ad, old = by_id.get(job.remote_id or ""), job.ad
        if ad is not None and old is not None and job.presence is found and asked_at >= job.answered_at:
            if ad.site_status:
                ad.entered = old.entered
            if (ad is old or ad == old) and not ad.never_started:
                owned[old.id], job.answered_at, job.last_seen = old, asked_at, wall
                continue
        result.news.append(job)
        if job.remote_id is None:
            continue
        if ad is None or not ad.is_copy_of(job.local.global_id):
            job.lack(asked_at)
            if job.presence is Presence.SUSPECT:
                result.suspects.append(job)
            continue
        owned[job.remote_id] = ad
        previous = job.ad.status if job.ad and not job.ad.never_started else None
        was_missing = job.presence is Presence.MISSING
        if job.see(ad, asked_at, wall):
            if was_missing:
                result.reappeared.append(job)
            if ad.status is not previous and not ad.never_started:
                result.changed.append((job, previous))
    if len(owned) < len(by_id):
        result.unowned = [ad for ad in by_id.values() if ad.id not in owned]
        owned.update((ad.id, ad) for ad in result.unowned)
    return result


def is_orphan(ad: RemoteAd, neighbours: Mapping[str, RemoteAd]) -> bool:
    """Judges a job of ours that no local job owns, from direct queries about it and the job it was routed from."""
    source = neighbours.get(ad.routed_from or "")
    if source and source.id != ad.id and source.global_id == ad.global_id:
        return False  # The site's job router made it, and looks after it.
    if ad.status is Status.REMOVED:
        return False
    if ad.status is Status.COMPLETED:
        return ad.kept
    return not ad.never_started or ad.age > STAGING_GRACE
