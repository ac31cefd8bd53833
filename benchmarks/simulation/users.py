"""The jobs' owners. They act only while the local schedd answers, so it is certain whether a command took effect."""

from typing import Any

from benchmarks.chaos.evidence import DISAPPEARED, HELD, USER_HOLD
from benchmarks.chaos.plan import ARC, PROXIES, TOKENS
from benchmarks.simulation.plan import BATCH, LEASE, OWNERS, PARTNERS, PILOT_PATIENCE, Cluster, Job
from benchmarks.simulation.schedd import QueuedJob, expression
from benchmarks.simulation.service import Host
from benchmarks.simulation.timeline import Script
from benchmarks.simulation.world import TimedRecord, World
from gridmanager.drivers import grid_type_of

REVIEW_GAP = 10.0  # Seconds between the users' looks for jobs that are held without their asking.


class Users:
    def __init__(self, world: World, host: Host) -> None:
        self._world, self._host, self._schedd = world, host, world.schedd
        self._holding: set[str] = set()
        for owner in OWNERS:
            world.files.write(owner, "token")
            world.files.write(owner, "proxy")

    def description(self, owner: str, job: Job) -> dict[str, Any]:
        sites, path = self._world.sites, self._world.files.path
        values: dict[str, Any] = {"GridResource": sites[job.site].resource}
        if job.site == PROXIES or (job.site in (ARC, BATCH) and owner == OWNERS[1]):
            values["x509userproxy"] = path(owner, "proxy")
        elif job.site in (TOKENS, ARC):
            values["ScitokensFile"] = path(owner, "token")
        if job.retries:
            values["JobMaxRetries"] = job.retries
            values["OnExitRemove"] = expression("NumJobCompletions > JobMaxRetries || ExitCode =?= 0")
        if job.fails_over:
            values["GridAlternatives"] = sites[PARTNERS[job.site]].resource
        if job.leased:
            values["JobLeaseDuration"] = LEASE
        if job.pilot:
            values["PeriodicRemove"] = expression(f"JobStatus == 1 && ServerTime - QDate > {PILOT_PATIENCE}")
        if job.withdrawn:
            values["PeriodicRemove"] = expression("GridJobStatus =!= undefined")
        return values

    def submit(self, cluster: Cluster) -> Script:
        yield cluster.at
        yield from self._schedd.answering()
        records = [TimedRecord(job, account=cluster.owner) for job in cluster.jobs]
        self._schedd.submit([(record, self.description(cluster.owner, record.job)) for record in records])
        for record in records:
            self._did(record, f"submits {record.job}")
            self._world.timeline.play(self._meddle(record))

    def _did(self, record: TimedRecord, what: str) -> None:
        record.touched_at = self._world.timeline.now
        self._world.note(f"The user {what}.", record.id)

    def _meddle(self, record: TimedRecord) -> Script:
        """Half of the commands come just as the service is writing to the job."""
        world, random = self._world, self._world.random
        for verb in record.job.story.split():
            if random.random() < 0.5:
                yield from world.ambush(record.id, random.uniform(2, 20), steps=12)
            else:
                yield random.uniform(0.05, 10)
            # Releasing a job that its site has denied would ask for a second run.
            while verb == "release" and (job := self._schedd.jobs.get(record.id)) and self._awaits_its_copy(job, True):
                yield REVIEW_GAP
            yield from self._schedd.answering()
            if (job := self._schedd.jobs.get(record.id)) and verb == "move":
                self._move(record)
            elif job:
                self._act(verb, job)
            elif record.id in self._holding:
                self._holding.remove(record.id)
                record.undone_holds += 1

    def _move(self, record: TimedRecord) -> None:
        to = record.job.site if record.moves_asked % 2 else PARTNERS[record.job.site]
        record.moves_asked += 1
        self._host.service.move(record.id, self._world.sites[to].resource)
        self._did(record, f"asks for a move to {to}")

    def _act(self, verb: str, job: QueuedJob) -> None:
        record = job.record
        if was_holding := record.id in self._holding:
            self._holding.remove(record.id)
            record.undone_holds += (job.get("JobStatus"), job.get("HoldReason")) != (HELD, USER_HOLD)
        if verb == "remove" and self._schedd.remove(job):
            record.removed = True
            self._did(record, "removes the job")
        elif verb == "release" and was_holding:
            self._release(job)
        elif verb == "hold" and self._schedd.hold(job, USER_HOLD):
            self._holding.add(record.id)
            if (kind := grid_type_of(grid_job_id := job.get("GridJobId") or "")) and not kind.holds:
                site, remote_id = grid_job_id.split()[-2:]
                copy = self._world.sites[site].copies.get(remote_id)  # After a wipe, ids are used again.
                record.stopped |= {copy.name} if copy and copy.record is record else set()
            self._did(record, "holds the job")

    def _release(self, job: QueuedJob) -> None:
        job.record.releases += self._schedd.release(job, "via condor_release")
        self._did(job.record, "releases the job")

    def _awaits_its_copy(self, job: QueuedJob, marked: bool = False) -> bool:
        """Whether its copy was only hidden. With `marked`, the service must also still have it as denied."""
        copy, record = (job.get("GridJobId") or "").rpartition(" ")[2], job.record
        is_hidden = copy in record.hidden and copy not in record.destroyed
        return is_hidden and (not marked or job.get("GridManagerDeniedBySite") is True)

    def _was_held_while_hidden(self, job: QueuedJob) -> bool:
        """Its copy was destroyed only afterwards, so the hold was not for that."""
        copy, record = (job.get("GridJobId") or "").rpartition(" ")[2], job.record
        return copy in record.hidden and job.get("EnteredCurrentStatus") < record.destroyed_at

    def review(self) -> Script:
        """A job whose copy was only hidden is the service's to release, however long that takes."""
        while True:
            yield REVIEW_GAP
            yield from self._schedd.answering()
            for job in list(self._schedd.jobs.values()):
                record = job.record
                if record.account not in OWNERS or job.get("JobStatus") != HELD or record.id in self._holding:
                    continue
                reason = job.ad.eval("HoldReason") if job.get("HoldReason") is not None else "no reason given"
                if str(reason).startswith(DISAPPEARED) and self._awaits_its_copy(job):
                    record.awaited_holds.add(reason)
                elif str(reason).startswith(DISAPPEARED) and self._was_held_while_hidden(job):
                    record.awaited_holds.add(reason)
                    self._release(job)
                else:
                    record.unasked_holds.append(str(reason))
                    self._world.note(f"The user finds the job held: {reason}", record.id)
                    self._release(job)
