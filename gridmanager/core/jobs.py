"""What the two queues say about a job."""

from enum import IntEnum
from sys import intern
from typing import Literal

import msgspec

DISAPPEARED = "Job disappeared from remote schedd"  # Frameworks match on these words.
FOUND_AGAIN = "The site has the job again"  # Begins the reason of a release of ours.
LATEST_TIME = 2**35  # Numbers beyond this would overflow a date.
AWAITS_INPUT = 16  # The hold code of a job whose input is still on its way to its schedd.
OUR_HOLD = (1, 9618)  # Code and subcode of a hold that we carried to a site.
# The codes of holds by a person, by policy, and at submission. With any other, a daemon has given up on the job for the
# moment, as condor_gridmanager does over a proxy that it can't read. Nobody has asked for its run to be thrown away.
HOLDS_THAT_STOP = (None, 1, 3, 5, 15, 26, 27, 46, 47)
EXTERNAL = "External"  # Values of the `Managed` attribute.
SCHEDD = "Schedd"
DONE = "ScheddDone"
BY_A_USER = 1  # The hold code of condor_hold.
# A schedd logs every release, but no hold of an `External` job, and a manager can't get in ahead of a quick release.
# So our `Managed` is this expression, with which the schedd logs a user's hold too, even while the service is stopped.
# It turns `External` again, so that condor_gridmanager sees the hold of a job that was handed back to it.
SCHEDD_LOGS_WITHIN = 10  # Seconds.
CLAIM = (
    f"ifThenElse(JobStatus == 5 && HoldReasonCode == {BY_A_USER}"
    f' && time() - EnteredCurrentStatus < {SCHEDD_LOGS_WITHIN},"{SCHEDD}","{EXTERNAL}")'
)
# A completed job stays until the schedd's next periodic pass. Should it be removed meanwhile, the schedd would log that
# after its end, unless the job is then a manager's again.
DONE_UNLESS_REMOVED = f'ifThenElse(JobStatus == 3,"{EXTERNAL}","{DONE}")'
# Tells the schedd to leave a removal's event to us. It lapses, so that the schedd logs a forced one if we have failed.
ABORT_IS_OURS = "ifThenElse(time() - EnteredCurrentStatus < 30,2,0)"


class Status(IntEnum):
    IDLE = 1
    RUNNING = 2
    REMOVED = 3
    COMPLETED = 4
    HELD = 5
    TRANSFERRING_OUTPUT = 6
    SUSPENDED = 7


ENDED = frozenset({Status.REMOVED, Status.COMPLETED})
STARTED = frozenset({Status.RUNNING, Status.TRANSFERRING_OUTPUT, Status.SUSPENDED})
ACTIVE = STARTED | {Status.IDLE}


def name_of(status: Status | None) -> str | None:
    return status.name if status else None


def mirrored_status(local: Status | None, remote: Status | None) -> Status | None:
    """The local status of a job that is neither held nor over."""
    if remote in STARTED:
        return Status.RUNNING
    return Status.IDLE if remote is Status.IDLE else local


class Intent(msgspec.Struct, frozen=True, omit_defaults=True):
    """A decision to part a job from its remote copy.

    It takes several writes, so it is first stored on the job in one, and any later run can finish it.
    """

    kind: Literal["lost", "rerun", "move", "stop"]
    hold: bool = False
    to: str | None = None
    force: bool = False
    killing: bool = False  # The site has taken a request to kill the copy, which can't be recalled.
    # The site has shown the copy as dead, or for a `stop` has agreed to kill it. Once it is cleaned away, nothing
    # could prove that.
    killed: bool = False

    @property
    def is_final(self) -> bool:
        """Whether it goes ahead whatever has become of the copy."""
        return self.kind not in ("move", "stop") or self.force or self.killed

    @property
    def stops_a_run(self) -> bool:
        return self.force or self.killing


class LocalJob(msgspec.Struct, array_like=True, gc=False):
    """The slim view of a job in the local queue. Times are in seconds since the epoch."""

    id: str
    global_id: str
    owner: str
    status: Status | None
    grid_resource: str
    grid_job_id: str | None = None
    grid_status: Status | None = None
    managed: str | None = None
    entered: int = 0
    token: str | None = None
    proxy: str | None = None
    hold_reason: str | None = None
    hold_code: int | None = None
    exit_code: int | None = None
    exit_signal: int | None = None
    flagged_down: bool = False
    flagged_unknown: bool = False
    lease: int | None = None
    lease_expiry: int | None = None
    delegated_expiry: int | None = None
    delegated_source_expiry: int | None = None
    delegation_due: int | None = None
    alternatives: str | None = None
    origin: str | None = None
    moves: int = 0
    not_before: int = 0
    intent: Intent | None = None
    attempt: int = 0
    user: str = ""  # As it authenticated to the schedd, with its domain.
    os_user: str | None = None  # From the schedd's record of that user, if the account has another name.
    other_manager: bool = False  # One that gives its name, such as a job router.
    release_reason: str | None = None
    system_holds: int = 0
    nonessential: bool = False
    stderr: str | None = None  # Only once it has completed.
    grid_site_status: str | None = None  # Its GridJobStatus, if its site has statuses of its own.
    site_user: str | None = None  # Who submitted its copy, at a site that shows it to nobody else.
    sent_to: str | None = None  # The site of its copy, if its GridJobId doesn't name that.
    exit_file: str | None = None  # Where its copy notes its end, at a site that may forget it.
    denied: bool = False  # We held it because its site denied having it, which was no proof.
    failed_at_site: bool = False  # It is held because its copy ended with no exit code.
    forged: bool = False  # Its GlobalJobId was not its own, and `global_id` stands in for that.
    plainly_external: bool = False  # Its `Managed` is that word, and not our `CLAIM`.
    removed_late: bool = False  # It was removed after it had completed, and its `status` says completed.
    unread: bool = False  # It is in the queue, but only its id, owner and status could be read.
    # These are read only if its copy is never held: its site can't do that, or the job is `nonessential`.
    hold_count: int | None = None
    holds_before: int | None = None  # The count when its copy was made, or when we first saw that.
    output_waits: bool = False  # We held it over output that was still at its site.
    last_hold_code: int | None = None  # Of the hold that it was last released from.
    # And these only for a site that keeps no account of a job's runs.
    running_since: int | None = None
    seconds_run: int = 0  # In the runs that are over.

    def __post_init__(self) -> None:
        """Thousands of jobs repeat these. They are shared as each job is decoded, so that they leave no holes."""
        self.owner, self.grid_resource = intern(self.owner), intern(self.grid_resource)
        self.user, self.os_user = intern(self.user), self.os_user and intern(self.os_user)
        self.token, self.proxy = self.token and intern(self.token), self.proxy and intern(self.proxy)
        self.managed = self.managed and intern(self.managed)
        self.alternatives = self.alternatives and intern(self.alternatives)
        if self.grid_site_status or self.site_user:
            self.grid_site_status = self.grid_site_status and intern(self.grid_site_status)
            self.site_user = self.site_user and intern(self.site_user)
            self.sent_to = self.sent_to and intern(self.sent_to)

    @property
    def account(self) -> str:
        """Whose files the job's are."""
        return self.os_user or self.owner

    @property
    def length(self) -> int:
        """Of its texts that are kept whole."""
        named = (self.grid_resource, self.grid_job_id, self.alternatives, self.origin, self.managed, self.site_user)
        others = (
            self.token,
            self.proxy,
            self.stderr,
            self.sent_to,
            self.exit_file,
            self.intent.to if self.intent else None,
        )
        return sum(len(each or "") for each in (*named, *others))

    @property
    def released_from_sites_hold(self) -> bool:
        """We write a hold's reason before GridJobStatus, and a release trades that reason for its own.

        So a job that has the one and not the other was never held: we were cut off while copying the site's hold.
        """
        return self.grid_status is Status.HELD and (self.hold_reason is None or self.release_reason is not None)

    @property
    def hold_ends_its_copy(self) -> bool:
        """Its copy is never held, and a person or policy has held the job, which may have been released since."""
        if self.hold_count is None or not self.grid_job_id:
            return False
        if self.status is Status.HELD:
            return self.hold_code in HOLDS_THAT_STOP
        was_held = self.holds_before is not None and self.hold_count > self.holds_before
        # The schedd counts a hold of ours as its code is written, which is after the last release has been cleared.
        return was_held and self.release_reason is not None and (self.last_hold_code or 0) in HOLDS_THAT_STOP

    @property
    def hold_spares_an_ended_copy(self) -> bool:
        """A second hold, or one of a `nonessential` job, must not cost output that waits at the site."""
        return self.managed == SCHEDD or self.nonessential or self.output_waits

    @property
    def has_stale_hold_reason(self) -> bool:
        """A schedd that restarts gives a job that was submitted on hold, or spooled, its first reason back."""
        return self.status in ACTIVE and self.hold_reason is not None and self.release_reason is not None

    @property
    def awaits_submission(self) -> bool:
        return self.status is Status.IDLE and not self.grid_job_id

    @property
    def claimed(self) -> bool:
        return self.managed == EXTERNAL and not self.plainly_external

    @property
    def schedd_logs_hold(self) -> bool:
        """It does unless it falls too far behind, so only a search of the log can tell in the end."""
        return self.claimed and self.status is Status.HELD and self.hold_code == BY_A_USER

    def schedd_is_logging_hold(self, now: float) -> bool:
        """It has, or it still will if the job is handed back at once."""
        return self.schedd_logs_hold and now - self.entered < SCHEDD_LOGS_WITHIN / 2

    @property
    def held_as_missing(self) -> bool:
        return self.status is Status.HELD and (self.hold_reason or "").startswith(DISAPPEARED)

    @property
    def released_by_a_person(self) -> bool:
        """A schedd signs the reason of a release that a user asks for, and not one by periodic policy."""
        reason = self.release_reason or ""
        return "(by user " in reason and not reason.startswith(FOUND_AGAIN)

    @property
    def only_looks_idle(self) -> bool:
        """We released it when its site found its running copy again, and have yet to mirror that status."""
        is_ours = (self.release_reason or "").startswith(FOUND_AGAIN)
        return is_ours and self.status is Status.IDLE and self.grid_status in STARTED

    def agrees_with(self, other: "LocalJob") -> bool:
        """Whether a step chosen for one view is still right for the other."""
        return (
            self.global_id == other.global_id
            and (self.status, self.entered) == (other.status, other.entered)
            and self.grid_resource == other.grid_resource
            and self.grid_job_id == other.grid_job_id
            and self.grid_status == other.grid_status
            and self.managed == other.managed
            and self.intent == other.intent
            and self.hold_count == other.hold_count  # A hold and its release can fall into the second of `entered`.
        )


class RemoteAd(msgspec.Struct, array_like=True, gc=False):
    """The slim view of a job at a site. A poll may leave `hold_reason` to `routed_from` empty."""

    id: str
    status: Status | None
    global_id: str | None = None
    entered: int = 0
    never_started: bool = False  # It can't have run: it waits to be started, or was removed before it was.
    output_ready: bool = False
    hold: tuple[int, int] | None = None
    hold_reason: str | None = None
    kept: bool = False
    age: int = 0
    routed_from: str | None = None
    site_status: str | None = None  # These two as in `LocalJob`.
    user: str | None = None
    starting: bool = False  # It counts as running, but the job's program has not begun. Only its whole ad shows that.
    end: str | None = None  # What a site that soon forgets has said of its end. Only its driver reads this.
    failure: str | None = None  # Why it has ended with no exit status, if a poll shows that.

    def is_copy_of(self, global_id: str) -> bool:
        """A schedd that loses its spool hands ids out again, so the id alone proves nothing."""
        return self.global_id is None or self.global_id == global_id


class Ending(msgspec.Struct, array_like=True):
    """What a schedd's history says of a job that has left its queue."""

    id: str
    global_id: str | None
    status: Status | None
    exit_code: int | None = None
    exit_signal: int | None = None
    remove_reason: str | None = None
    resource: str | None = None  # These two are known of a local job only.
    stderr: str | None = None
    never_started: bool = False  # It was removed while it still waited for its input.
    owner: str | None = None  # Of a local job.
    seconds: float | None = None  # For which a copy ran, where its site says.

    def __str__(self) -> str:
        if self.status is Status.REMOVED:
            return f"removed: {self.remove_reason}" if self.remove_reason else "removed"
        if self.exit_signal is not None:
            return f"killed by signal {self.exit_signal}"
        if self.status is Status.COMPLETED:
            return "completed" if self.exit_code is None else f"completed with exit code {self.exit_code}"
        return f"dropped while {name_of(self.status)}"
