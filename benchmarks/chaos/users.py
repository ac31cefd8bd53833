"""The jobs' owners, with HTCondor's own tools. They act one at a time."""

import time

from benchmarks.chaos.evidence import COMPLETED, DISAPPEARED, HELD, JUDGED, REMOVED, USER_HOLD, Evidence, Record
from benchmarks.chaos.plan import (
    ARC,
    LEASE,
    PARTNERS,
    PILOT_PATIENCE,
    PROXIES,
    SLURM,
    SSH,
    TOKENS,
    Action,
    Cluster,
    Review,
)
from benchmarks.chaos.stage import Stage
from gridmanager_sandbox import SandboxError
from gridmanager_sandbox.schedd import Ad

NOT_OVER = f"JobStatus != {REMOVED} && JobStatus != {COMPLETED}"
DESCRIPTION = """
universe = grid
executable = payload.sh
arguments = {ledger} $(name) $(failures) $(seconds) {ballasts}
transfer_input_files = ballast
transfer_output_files = $(name).result
output = $(name).out
log = cluster$(Cluster).log
grid_resource = {resource}
+ChaosName = "$(name)"
+remote_JobLeaseDuration = 12
"""


class Users:
    def __init__(self, stage: Stage, evidence: Evidence) -> None:
        self._stage, self._evidence = stage, evidence
        self._owners: dict[str, str] = {}
        self._holding: set[str] = set()
        self._put_off: list[Action] = []
        self.queued = 0  # At the last review.

    def do(self, entry: Cluster | Action | Review) -> None:
        with self._stage.local_in_use:
            match entry:
                case Cluster():
                    self._submit(entry)
                case Action(verb="dismiss"):
                    self._stage.dismissal(entry.job).touch()
                case Action():
                    self._meddle(entry, self._evidence.jobs[entry.job])
                case Review():
                    self._review()

    def _submit(self, cluster: Cluster) -> None:
        stage = self._stage
        owner, folder = stage.owners[cluster.owner], stage.folders[cluster.owner]
        first = cluster.jobs[0]
        lines = [DESCRIPTION.format(ledger=stage.ledger, resource=stage.resources[first.site], ballasts=first.ballasts)]
        if first.site == TOKENS or (first.site == ARC and not cluster.owner):
            lines += ["use_scitokens = true", f"scitokens_file = {folder / 'token'}"]
        if first.site in (PROXIES, SSH) or (first.site == ARC and cluster.owner):
            lines.append(f"x509userproxy = {folder / 'proxy'}")
        if first.retries:
            lines.append(f"max_retries = {first.retries}")
        if first.fails_over:
            lines.append(f'+GridAlternatives = "{stage.resources[PARTNERS[first.site]]}"')
        if first.leased:
            lines.append(f"job_lease_duration = {LEASE}")
        if first.pilot:
            lines.append(f"periodic_remove = JobStatus == 1 && time() - QDate > {PILOT_PATIENCE}")
        if first.withdrawn:
            lines += ["+remote_Requirements = false", 'periodic_remove = GridJobStatus =?= "IDLE"']
        rows = [
            f"{job.name} {job.failures} {stage.dismissal(job.name) if job.pilot else job.seconds}"
            for job in cluster.jobs
        ]
        lines += ["queue name, failures, seconds from (", *rows, ")"]
        self._evidence.jobs.update((job.name, Record(job, owner=cluster.owner)) for job in cluster.jobs)
        with stage.proxy_in_use[cluster.owner]:
            ids = stage.local.submit("\n".join(lines), owner, folder)
        for job, job_id in zip(cluster.jobs, ids, strict=True):
            self._evidence.jobs[job.name].id, self._owners[job.name] = job_id, owner
            self._evidence.note(f"The user submits {job}.", job_id)

    def _meddle(self, action: Action, record: Record) -> None:
        """Releasing a job that its site denies would ask for a second run. So that waits, with all that follows it."""
        denied = record.hidden and time.monotonic() < self._stage.arc_denies_until
        if (action.verb == "release" and denied) or any(each.job == action.job for each in self._put_off):
            self._put_off.append(action)
        elif action.verb == "move":
            self._move(record)
        else:
            self._act(action, record)

    def _move(self, record: Record) -> None:
        """Never forced, and not waited for: the service may be frozen, and may refuse."""
        to = record.job.site if record.moves_asked % 2 else PARTNERS[record.job.site]
        record.moves_asked += 1
        self._stage.service.spawn("move", record.id, "--to", self._stage.resources[to], "--timeout", "1s")
        self._evidence.note(f"The user asks for a move to {to}.", record.id)

    def _act(self, action: Action, record: Record) -> None:
        was_holding = action.job in self._holding
        if was_holding:
            self._holding.remove(action.job)
            ad = self._stage.local.job(record.id) or {}
            if ad.get("JobStatus") != HELD or not ad.get("HoldReason", "").startswith(USER_HOLD):
                record.undone_holds += 1
                self._evidence.note(f"The user's hold is gone: {ad.get('JobStatus')} {ad.get('HoldReason')}", record.id)
        if action.verb == "remove":
            record.removed = self._command(record, "condor_rm", NOT_OVER)
        elif action.verb == "release":
            if was_holding:
                self._release(record)
        else:
            before = self._copy_to_stop(record)
            if self._command(record, "condor_hold", f"{NOT_OVER} && JobStatus != {HELD}", "-reason", USER_HOLD):
                self._holding.add(action.job)
                record.stopped |= self._copy_to_stop(record) or before  # The service may have cleared it already.

    def _copy_to_stop(self, record: Record) -> set[str]:
        """Its name, if it is at a site that can't hold one."""
        ad = self._stage.local.job(record.id) or {}
        words = (ad.get("GridJobId") or "").split()
        if words[:1] == ["batch"]:
            site = SSH if ad["GridResource"] == self._stage.resources[SSH] else SLURM
            return {f"{site}@{words[-1].rpartition('/')[2]}"}
        return {f"{ARC}@{words[-1]}"} if words[:1] == ["arc"] else set()

    def _review(self) -> None:
        self._stage.check_slots()
        actions, self._put_off = self._put_off, []
        for action in actions:
            self._meddle(action, self._evidence.jobs[action.job])
        queue = self._stage.local.jobs(JUDGED, ["ChaosName", "JobStatus", "HoldReason", "GridJobId"])
        self.queued = len(queue)
        for ad in queue:
            if ad["JobStatus"] == HELD and ad["ChaosName"] not in self._holding:
                self._answer_hold(self._evidence.jobs[ad["ChaosName"]], ad)

    def _answer_hold(self, record: Record, ad: Ad) -> None:
        """A job whose copy was only hidden is the service's to release, however long that takes."""
        reason, copy = ad.get("HoldReason") or "no reason given", (ad.get("GridJobId") or "").rpartition(" ")[2]
        if reason.startswith(DISAPPEARED) and copy in record.hidden and copy not in record.destroyed:
            record.awaited_holds.add(reason)
            return
        record.unasked_holds.append(reason)
        self._evidence.note(f"The user finds the job held: {reason}", record.id)
        self._release(record)

    def _release(self, record: Record) -> None:
        record.releases += self._command(record, "condor_release", f"JobStatus == {HELD}")

    def _command(self, record: Record, tool: str, condition: str, *options: str) -> bool:
        """Says whether it took effect. It may come too late for the job."""
        name = record.job.name
        constraint = f'ChaosName == "{name}" && {condition}'
        try:
            self._stage.local.run(tool, *options, "-constraint", constraint, user=self._owners[name])
        except SandboxError as error:
            if "all jobs matching constraint" not in str(error):
                raise
            return False
        self._evidence.note(f"The user runs {tool}.", record.id)
        return True
