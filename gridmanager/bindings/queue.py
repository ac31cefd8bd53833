"""One schedd's queue, through the bindings, with their traps covered."""

import contextlib
import os
from collections.abc import Collection, Iterator, Sequence
from typing import Any, Literal, TypeAlias

import classad2
import htcondor2

from gridmanager.bindings import credentials, handshake
from gridmanager.bindings.ads import Ad, Scalar, job_id, number
from gridmanager.bindings.errors import classify
from gridmanager.bindings.expressions import Expression, acting_among, among, literal
from gridmanager.core.credentials import Identity
from gridmanager.core.failures import CallError, Cause, Failure
from gridmanager.core.ids import split_id

PAGE = 15_000  # Jobs in one reply. The bindings hold all of it, at some 3 kB a job.
IDS_PER_QUERY = 5000  # Keeps a constraint below about 300 kB.
LONGEST_HISTORY_CONSTRAINT = 20_000  # The schedd hands it to a helper as one argument.

Action: TypeAlias = Literal["Hold", "Release", "Remove", "RemoveX"]


def submit_description(lines: dict[str, str]) -> Any:
    return htcondor2.Submit(lines)


@contextlib.contextmanager
def spelled(path: str) -> Iterator[str]:
    """The bindings take no path that isn't UTF-8, so such a file goes by its descriptor."""
    if path.isprintable() or not os.path.exists(path):
        yield path
        return
    descriptor = os.open(path, os.O_PATH)
    try:
        yield f"/proc/self/fd/{descriptor}"
    finally:
        os.close(descriptor)


class Queue:
    """The local schedd, unless it is given an identity to present. `maps_users` is as in `LocalSchedd`."""

    def __init__(self, address: str, identity: Identity | None = None, maps_users: bool = False) -> None:
        self.address, self.maps_users = address, maps_users
        self._identity = identity
        self.location = classad2.ClassAd({"MyAddress": address, "MyType": "Scheduler", "CondorVersion": ""})
        self._schedd = htcondor2.Schedd(self.location)

    @contextlib.contextmanager
    def calling(self, reading: bool = False) -> Iterator[Any]:
        """Yields the bindings' schedd, and turns what they raise into CallError."""
        presented = self.presents(reading)
        try:
            yield self._schedd
        except (htcondor2.HTCondorException, ValueError) as error:
            said = error.object.decode(errors="replace") if isinstance(error, UnicodeDecodeError) else str(error)
            failure = classify(said, local=self._identity is None)
            if failure.cause is Cause.DENIED and presented and presented.credential:
                failure = handshake.distrust(self.address) or failure
            raise CallError(failure) from None
        except MemoryError:
            raise CallError(Failure(Cause.TOO_LARGE, "the reply does not fit in memory")) from None

    def query(self, constraint: str, names: Sequence[str] = (), limit: int = -1) -> list[Ad]:
        with self.calling(reading=True) as schedd:
            return list(schedd.query(constraint, list(names), limit=limit))

    def summary(self, constraint: str) -> Ad:
        with self.calling(reading=True) as schedd:
            return schedd.query(constraint, opts=htcondor2.QueryOpt.SummaryOnly)[0]

    def count_by(self, constraint: str, names: Sequence[str], limit: int) -> list[Ad]:
        """An ad with a `JobCount` for each combination of these attributes' values, which must refer to nothing."""
        where = f"ProcId =?= undefined || ({constraint})"  # The schedd tries it on those ads too.
        with self.calling(reading=True) as schedd:
            ads = schedd.query(where, list(names), limit=limit, opts=htcondor2.QueryOpt.GroupBy)
        if len(ads) >= limit:
            raise CallError(Failure(Cause.TOO_LARGE, f"there are {limit:,} kinds of job or more"))
        return list({number(ad, "Id"): ad for ad in ads}.values())  # It repeats one whenever its socket was full.

    def select(self, jobs: Collection[str], names: Sequence[str] = (), where: str = "true") -> Iterator[Ad]:
        ordered = sorted(jobs, key=split_id)
        for start in range(0, len(ordered), IDS_PER_QUERY):
            some = among(ordered[start : start + IDS_PER_QUERY])
            yield from self.query(some if where == "true" else f"{some} && {where}", names)

    def fetch(self, jobs: Collection[str], names: Sequence[str] = (), where: str = "true") -> dict[str, Ad]:
        return {job_id(ad): ad for ad in self.select(jobs, names, where)}

    def answers(self) -> None:
        """Raises if the schedd can't be asked. Failed writes all have the same text; a query tells the real cause."""
        self.query("true", ["ClusterId"], limit=1)

    def presents(self, reading: bool = False) -> Identity | None:
        """The identity, less any credential that is of no use now."""
        return credentials.present(self._identity, reading)

    def takes_writes(self) -> None:
        """Like `answers`, for a site that may let anyone read. It changes nothing."""
        presented = self.presents()
        handshake.ping(self.address, "WRITE", over_tls=bool(presented and presented.credential))

    def set(
        self,
        jobs: Collection[str],
        name: str,
        value: Scalar | Expression,
        where: str | None = None,
        durable: bool = True,
        tell_shadow: bool = False,
    ) -> int:
        """Sets one attribute in one transaction, and returns on how many jobs.

        The schedd tests `where` as it writes, so a guarded write can't undo what a user did a moment before.
        """
        if not jobs:
            return 0
        flags = htcondor2.TransactionFlag.Default if durable else htcondor2.TransactionFlag.NonDurable
        if tell_shadow:  # It has the job's ad as that was when the run began.
            flags |= htcondor2.TransactionFlag.SetDirty
        if where is None:
            try:
                with self.calling() as schedd:
                    return int(schedd.edit(list(jobs), name, literal(value), flags))
            except CallError as error:
                if "nonexistent job" not in error.failure.reason and "Unable to edit" not in error.failure.reason:
                    raise
        where = where or "true"
        try:
            with self.calling() as schedd:
                return int(schedd.edit(f"{acting_among(jobs)} && {where}", name, literal(value), flags))
        except CallError as error:
            # A constraint that matches nothing fails just as a refusal does.
            if "matching constraint" not in error.failure.reason or any(self.select(jobs, ["ClusterId"], where)):
                raise
        return 0

    def set_each(
        self, jobs: Sequence[str], name: str, value: Scalar | Expression, tell_shadow: bool = False
    ) -> dict[str, str]:
        """Returns a site's reason for each job that it refuses. One of them fails a whole edit, so that is halved."""
        try:
            self.set(jobs, name, value, tell_shadow=tell_shadow)
        except CallError as error:
            if error.failure.cause is not Cause.REJECTED:
                raise
            self.takes_writes()
            if len(jobs) == 1:
                return {jobs[0]: error.failure.reason}
            halves = (jobs[: len(jobs) // 2], jobs[len(jobs) // 2 :])
            return {job: why for half in halves for job, why in self.set_each(half, name, value, tell_shadow).items()}
        return {}

    def act(
        self, action: Action, jobs: Collection[str], reason: str, where: str | None = None, subcode: int = 0
    ) -> int:
        """Returns for how many jobs the schedd refused. It raises nothing for those."""
        if not jobs:
            return 0
        with self.calling() as schedd:
            which = f"{acting_among(jobs)} && {where}" if where else list(jobs)
            counts = schedd.act(getattr(htcondor2.JobAction, action), which, (reason, subcode))
        return sum(number(counts, name) or 0 for name in ("TotalPermissionDenied", "TotalError"))

    def history(self, constraint: str, names: Sequence[str], most: int) -> list[Ad]:
        with self.calling(reading=True) as schedd:
            return list(schedd.history(constraint, list(names), match=most))
