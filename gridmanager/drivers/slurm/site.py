"""What the driver asks a cluster. `driver.py` has what it does to copies there."""

import contextlib
import os
import re
import time
from collections.abc import Callable, Collection, Iterator, Mapping
from dataclasses import replace
from functools import cached_property
from typing import TypeVar

import msgspec

from gridmanager.bindings import credentials
from gridmanager.bindings.configuration import configured
from gridmanager.core.failures import CallError, Cause, Failure, clipped
from gridmanager.core.ids import submitter_of
from gridmanager.core.jobs import Ending, RemoteAd, Status
from gridmanager.drivers.interface import Answer, Driver, Known
from gridmanager.drivers.slurm import blah, ends, marks
from gridmanager.drivers.slurm.cluster import Cluster, is_going, is_held
from gridmanager.drivers.slurm.commands import REVOKED, Row, split
from gridmanager.drivers.slurm.names import REMOTE_ID, Login, login_of
from gridmanager.drivers.slurm.shell import Shell

T = TypeVar("T")
TRANSFERS_TAKE, QUIET_FOR = 3600, 20  # Seconds. A call with so long a time-out is cut off if it is quiet for longer.
# A controller that crashes forgets its last few seconds, and so perhaps our release. That looks like a new hold.
HELD_AT_SITE = "Slurm has the job on hold (JobHeldUser). Releasing it here releases it there."
# Reasons for a wait that won't end by itself.
_STUCK = re.compile(r"[Hh]eld|Partition(Time|Node|Config)|Never|Invalid|BadConstraints|Per(Job|Node)")


class _Memory(msgspec.Struct):
    """From one poll to the next, by remote id.

    `restarts` has each live copy, so that one of the stock gridmanager's, which has no mark, is still known for ours
    once its job has gone. `ends` outlast the controller's memory, and spare accounting the same question.
    """

    restarts: dict[str, int] = {}
    ends: dict[str, str] = {}


class SlurmSite(Driver):
    @cached_property
    def login(self) -> Login | None:
        return login_of(str(self.target.site))

    def view(self) -> str:
        return self.target.identity.owner

    @contextlib.contextmanager
    def cluster(self) -> Iterator[Cluster]:
        if not credentials.is_served(self.target.identity):
            reason = f"this service doesn't run as root, so it can't act for {self.view()}"
            raise CallError(Failure(Cause.DENIED, clipped(reason), local=True))
        location = configured("BLAHPD_LOCATION") or configured("GLITE_LOCATION") or "/usr"
        with Shell(self.login, blah.setup(self.login, str(location))) as shell:
            yield Cluster(shell, self.timeout / 3 if self.timeout < TRANSFERS_TAKE else QUIET_FOR)

    def _ask(self, question: Callable[[Cluster], T]) -> T:
        """A kept connection may have been dropped, which shows only when it is used."""
        try:
            with self.cluster() as cluster:
                return question(cluster)
        except CallError as error:
            if not self.login or error.failure.cause is not Cause.CUT_SHORT:
                raise
        with self.cluster() as cluster:
            return question(cluster)

    def ping(self, write: bool) -> None:
        self._ask(Cluster.ping)

    def poll(self, submitters: Collection[str], limit: int, known: Known) -> Answer:
        before = msgspec.msgpack.decode(known.driver_state, type=_Memory) if known.driver_state else _Memory()

        def ask(cluster: Cluster) -> Answer:
            asked_at, rows = time.monotonic(), cluster.queue(["", *known.copies, *before.restarts], whole=False)
            if len(rows) > limit:
                raise CallError(Failure(Cause.TOO_LARGE, f"squeue lists more than {limit:,} jobs (limits.reply)"))
            rows = _once_each(rows, known.copies)
            ads = {each: self._ended(each, end) for each, end in before.ends.items() if each not in rows}
            ads = {each: ad for each, ad in ads.items() if known.copies.get(each) == ad.site_status}
            ads |= self.copies(cluster, rows, [each for each in known.copies if each not in ads], known)
            live = {each: row for each, row in rows.items() if not (is_going(row) or row.state == REVOKED)}
            for each in live.keys() - known.copies.keys():
                ad = self.ad(live[each], None)
                if submitter_of(ad.global_id) in submitters if ad.global_id else each in before.restarts:
                    ads[each] = ad
            restarts = {each: row.restarts for each, row in live.items() if each in ads}
            for each, count in restarts.items():
                if count > before.restarts.get(each, count) and known.copies.get(each) == Status.RUNNING.name:
                    ads[each].status, ads[each].site_status = Status.IDLE, Status.IDLE.name  # Requeued since then.
            restarts |= {each: count for each, count in before.restarts.items() if cluster.is_unanswered(each)}
            state = _Memory(restarts, {each: ad.end for each, ad in ads.items() if ad.end and each not in known.over})
            return Answer(asked_at, list(ads.values()), view=self.view(), driver_state=msgspec.msgpack.encode(state))

        return self._ask(ask)

    def look(self, remote_ids: Collection[str], known: Known) -> Answer:
        def ask(cluster: Cluster) -> Answer:
            asked_at, rows = time.monotonic(), cluster.queue(remote_ids, whole=False)
            return Answer(asked_at, list(self.copies(cluster, rows, remote_ids, known).values()), view=self.view())

        return self._ask(ask)

    def copies(
        self, cluster: Cluster, rows: Mapping[str, Row], remote_ids: Collection[str], known: Known
    ) -> dict[str, RemoteAd]:
        """One that the controller has forgotten has ended if its exit file or accounting says so.

        It has no status while either can't be asked, and is left out only if nothing knows of an end. One that the
        controller knows only to have gone to another cluster is never left out.
        """
        names = {each: marks.name_in(known.exit_files.get(each, ""), split(each)[0]) for each in remote_ids}
        revoked = {each for each in remote_ids if each in rows and rows[each].state == REVOKED}
        ads, rows = {}, {each: row for each, row in rows.items() if each not in revoked}
        for each in remote_ids:
            if (row := rows.get(each)) and may_be_ours(row, names[each]):
                ad = ads[each] = self.ad(row, known.copies.get(each))
                if row.state == "COMPLETING" and each not in known.copies:
                    ad.status, ad.site_status = Status.REMOVED, "REMOVED"  # No orphan: it is on its way out.
        absent = (each for each in remote_ids if each not in ads and each not in known.over)
        forgotten = [each for each in absent if not cluster.is_unanswered(each)]
        texts = cluster.exit_files({each: known.exit_files[each] for each in forgotten if names[each]})
        ads |= {each: self._ended(each, text=text) for each, text in texts.items() if ends.end_of(None, text)}
        for each, row in cluster.accounts(each for each in forgotten if each not in ads and each not in rows).items():
            if each in names and ends.has_ended(row) and is_record_of(row, known.exit_files.get(each, "")):
                ads[each] = self._ended(each, _encoded(row))
        unread = {each for each in forgotten if names[each] and each not in texts and known.copies.get(each)}
        unread |= revoked
        unsure = (each for each in remote_ids if each not in ads and (cluster.is_unanswered(each) or each in unread))
        return ads | {each: RemoteAd(each, None, user=self.view()) for each in unsure}

    def _ended(self, remote_id: str, end: str | None = None, text: str = "") -> RemoteAd:
        """`end` is its encoded row, and `text` its exit file."""
        status = Status.COMPLETED
        ad = RemoteAd(remote_id, status, output_ready=True, site_status=status.name, user=self.view(), end=end)
        ad.failure = _failure(msgspec.json.decode(end, type=Row) if end else None, text)
        return ad

    def ad(self, row: Row, last_status: str | None) -> RemoteAd:
        """A copy of ours whose job knows of no status may never have been released.

        Owners can share an account at the cluster. The copy of another gets a global id that is no job's.
        """
        owner, global_id = marks.job_behind(row.command) or (None, None)
        status = ends.STATUSES.get(row.state)
        ad = RemoteAd(row.id, status, global_id if owner in (None, self.view()) else "#", user=self.view())
        if owner and not last_status and (is_held(row) or has_never_run(row)):
            ad.never_started, ad.status = True, Status.HELD if is_held(row) else Status.REMOVED
        elif is_held(row):
            ad.status, ad.hold, ad.hold_reason = Status.HELD, (0, 0), HELD_AT_SITE
        elif row.state == "PENDING" and _STUCK.search(row.reason):
            ad.hold_reason = clipped(f"it waits, and Slurm's reason is {row.reason}")
        if row.state == "COMPLETING" and last_status == Status.IDLE.name:
            ad.status = Status.IDLE  # A job that was requeued is in this state until its node has let go of it.
        if ends.has_ended(row):
            ad.output_ready, ad.end, ad.failure = True, _encoded(row), _failure(row)
        ad.site_status = ad.status.name if ad.status else None
        return ad

    def _latest(self, remote_ids: Collection[str]) -> dict[str, Row]:
        def ask(cluster: Cluster) -> dict[str, Row]:
            rows = cluster.queue(wanted := list(filter(REMOTE_ID.fullmatch, remote_ids)))
            rows |= cluster.accounts(each for each in wanted if each not in rows)
            rows |= {each: Row(each, "") for each in wanted if each not in rows and cluster.is_unanswered(each)}
            return {each: rows[each] for each in wanted if each in rows}

        return self._ask(ask)

    def endings(self, submitters: Collection[str], remote_ids: Collection[str]) -> list[Ending] | None:
        """That of a job which the controller still has may be no end yet."""
        return [_ending(row) for row in self._latest(remote_ids).values()]

    def nodes(self, submitters: Collection[str], remote_ids: Collection[str]) -> dict[str, str]:
        return {each: clipped(row.nodes) for each, row in self._latest(remote_ids).items() if row.nodes}


def _once_each(rows: dict[str, Row], wanted: Collection[str]) -> dict[str, Row]:
    """If any job names the default cluster, all jobs are listed with that name and without."""
    pairs = ((each, split(each)[0]) for each in rows if "@" in each)
    twins = ((named, bare) for named, bare in pairs if bare in rows and rows[bare].command == rows[named].command)
    spare = {bare if named in wanted else named for named, bare in twins}
    return {each: row for each, row in rows.items() if each not in spare}


def may_be_ours(row: Row, name: str | None) -> bool:
    """Ids wrap, and a cluster that loses its state hands them out again. The stock gridmanager's copy has no `name`."""
    return bool(marks.job_behind(row.command)) or (row.name == name if name else marks.is_stocks(row.command, row.name))


def is_record_of(row: Row, exit_file: str) -> bool:
    """The same for accounting, which doesn't know the script. A hook may have given the job any name."""
    if (name := marks.name_in(exit_file, split(row.id)[0])) is None:
        return not marks.is_our_name(row.name)
    is_anothers = marks.is_our_name(row.name) or marks.is_stocks("", row.name)
    return row.name == name or (
        not is_anothers and os.path.normpath(row.folder) == os.path.dirname(os.path.normpath(exit_file))
    )


def has_never_run(row: Row) -> bool:
    return row.state == "CANCELLED" and not row.nodes and not row.restarts


def _encoded(row: Row) -> str:
    """The service keeps it, so it has little of the cluster's text."""
    brief = replace(
        row, nodes=clipped(row.nodes[:200]), reason=clipped(row.reason[:50]), name="", command="", folder=""
    )
    return msgspec.json.encode(brief).decode()


def _failure(row: Row | None, exit_file: str = "") -> str | None:
    end = ends.end_of(row, exit_file)
    return end.failure if end else None


def _ending(row: Row) -> Ending:
    global_id, end = (marks.job_behind(row.command) or (None, None))[1], ends.end_of(row)
    if end is None:
        return Ending(row.id, global_id, ends.STATUSES.get(row.state))
    status, seconds = Status.REMOVED if end.failure else Status.COMPLETED, max(end.ended - end.started, 0)
    return Ending(row.id, global_id, status, end.code, end.signal, end.failure, seconds=seconds * bool(end.started))
