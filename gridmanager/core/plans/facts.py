"""What the rules are given: a job as the service sees it, and what its site has just said of it."""

from dataclasses import dataclass
from enum import StrEnum, auto
from typing import Literal

import msgspec

from gridmanager.core import attributes
from gridmanager.core.causes import Remains
from gridmanager.core.events import Field
from gridmanager.core.jobs import LATEST_TIME, Intent, LocalJob, RemoteAd

# For a job whose proxy could not be sent with it. No site renews one that it never had.
NEVER_DUE = dict.fromkeys((attributes.PROXY_SOURCE, attributes.PROXY_DUE), LATEST_TIME - 1)


class Action(StrEnum):
    """The calls of a driver that a step can make."""

    PREPARE = auto()
    CREATE = auto()
    START = auto()
    INSPECT = auto()
    HOLD = auto()
    RELEASE = auto()
    KILL = auto()
    CANCEL = auto()
    CANCEL_UNSTARTED = auto()
    WITHDRAW = auto()
    FETCH_OUTPUT = auto()
    PURGE = auto()
    RENEW_LEASE = auto()
    REFRESH_CREDENTIAL = auto()


class Hold(msgspec.Struct, frozen=True):
    reason: str
    code: int = 0
    subcode: int = 0


class Ruling(msgspec.Struct, frozen=True):
    """What periodic policy demands of a job that has been in its `status` since `entered`."""

    action: Literal["hold", "remove"]
    why: Hold
    entered: int
    status: int | None = None


class Judgement(msgspec.Struct):
    """What a job's exit policy makes of an attempt. `counts` is whether the job keeps a count of its attempts."""

    attempt: int
    counts: bool = False
    hold: Hold | None = None
    again: bool = False


class Delegation(msgspec.Struct):
    """The site's copy of a proxy lasts `lifetime` seconds, or if 0 as long as the file's.

    It is due for renewal when the share `spare` of that time is left.
    """

    lifetime: int
    spare: float


WHOLE_LIFE = Delegation(lifetime=0, spare=0.25)


class Result(msgspec.Struct, omit_defaults=True):
    """What a call did for one job. `copy` is None if the site was not asked for it, or doesn't have it.

    `trouble` may pass, and the call is tried again: for ever, if the job is `blameless`.
    `unfit` takes a person, and is the reason for a hold. So is
    `failed`, for a copy that ended with no exit status. `site_status` is the site's own, after the call.
    `refused` says of each file that the site should not have sent what it is, and why not.

    The last two are for a site whose word that it has no such job is no proof. With `left_behind` it has said that of a
    copy that must go, which may yet return. With `to_purge` it shows the copy as dead, until it is purged.
    """

    copy: RemoteAd | None = None
    values: dict[str, Field] = {}
    remote_id: str | None = None
    grid_job_id: str | None = None
    delegation: Delegation | None = None
    judgement: Judgement | None = None
    trouble: str | None = None
    blameless: bool = False
    unfit: str | None = None
    failed: str | None = None
    site_status: str | None = None
    refused: list[str] = []
    seconds: float = 0.0
    left_behind: bool = False
    to_purge: bool = False
    never_ran: bool = False  # It has `failed` before its start.
    held_in_a_run: bool = False  # Its `copy` was running when it was held.
    unasked: bool = False  # Its `copy` is the task's own, and no news.
    remains: Remains | None = None  # From a fetch: what may explain a failure.


@dataclass(slots=True)
class Case:
    """One job in one step. `local` is renewed after each stage. `remote_id` stays, even once the job lets go of it."""

    local: LocalJob
    remote_id: str | None = None
    copy: RemoteAd | None = None  # As it was last seen.
    logged: bool = False  # The event that its status calls for is known to be in its log.
    reason: str = ""
    by: str = "failover"
    by_operator: bool = False
    intent: Intent | None = None
    flags: tuple[bool, bool] = (False, False)
    ruling: Ruling | None = None
    retry_delay: float = 0.0
    proxy_expiry: float | None = None
