"""What a site's state machine asks its loop to do, and what it has to report."""

from dataclasses import dataclass
from enum import StrEnum, auto
from typing import NamedTuple, TypeAlias

from gridmanager.core.failures import Failure
from gridmanager.core.jobs import RemoteAd
from gridmanager.core.site.credentials import Credential


class Part(NamedTuple):
    """The jobs that one poll covers: those of a view, or one owner's among them if that poll can't cover them."""

    view: str = ""
    owner: str | None = None


class Question(StrEnum):
    """With the result of each. All but the last two can give a `Failure` instead."""

    LOCATE = auto()  # The address.
    PING = auto()  # None.
    VERIFY = auto()  # The view in which the site accepted the credential.
    POLL = auto()  # `Polled`.
    PROBE = auto()  # The counts of our jobs, or None if they are no use.
    CHANGES = auto()  # `Changed`.
    HEARTBEAT = auto()  # Whether it was answered.
    REREAD = auto()  # None, once the credential's files have been inspected again.

    @property
    def asks_site(self) -> bool:
        """Whether it is a call to the site itself, with a credential."""
        return self not in (Question.LOCATE, Question.HEARTBEAT, Question.REREAD)


@dataclass(slots=True, eq=False)
class Call:
    """One that is `fresh` must not reuse a security session. One that is `thorough` relies on no earlier poll.

    The site has just failed before a call that is a `retry`, and is thought frozen during one that is `silent`.
    """

    question: Question
    credential: Credential
    part: Part = Part()  # noqa: RUF009
    fresh: bool = False
    thorough: bool = False
    retry: bool = False
    silent: bool = False
    may_be_cut_off: bool = False
    overdue_at: float = 0.0


class Polled(NamedTuple):
    """`ads` are by remote id. `wall` is the time, in seconds since the epoch."""

    asked_at: float
    wall: float
    ads: dict[str, RemoteAd]
    cursor: int | None = None


class Changed(NamedTuple):
    """It is `incomplete` if a job has a copy that the site has not yet shown."""

    ads: list[RemoteAd]
    cursor: int | None = None
    incomplete: bool = False


class PollEnded(NamedTuple):
    """All views were asked. It has a `failure` if none answered. Jobs with no news since `stale_before` were missed."""

    asked_at: float
    stale_before: float
    failure: Failure | None


class PollFails(NamedTuple):
    """Although the site is up. It is reported as it begins, for the whole site, for a `part` or for a `credential`."""

    failure: Failure
    part: Part | None = None
    credential: Credential | None = None


class Verified(NamedTuple):
    """What is known of the credential has changed."""

    credential: Credential


class Refreshed(NamedTuple):
    """All that `refresh` asked for has been tried."""


Notice: TypeAlias = PollEnded | PollFails | Verified | Refreshed
