"""One run: play the plan, let the jobs drain, and gather the evidence."""

import contextlib
import json
import math
import time
from collections.abc import Callable, Iterator, Sequence
from concurrent.futures import Future, ThreadPoolExecutor
from pathlib import Path

from benchmarks.chaos.census import Census
from benchmarks.chaos.checker import check
from benchmarks.chaos.evidence import ABORTED_EVENT, COMPLETED, IDLE, JUDGED, SENT_EVENT, STAGING, Evidence
from benchmarks.chaos.faults import Faults
from benchmarks.chaos.gather import gather, leftovers, proxies_at_sites
from benchmarks.chaos.neighbour import Neighbour
from benchmarks.chaos.plan import RECOVERY, Cluster, Fault, Plan, Review
from benchmarks.chaos.stage import Stage
from benchmarks.chaos.users import Users
from benchmarks.meters import following
from gridmanager_sandbox import Sandbox, wait_for

CROWD = 40  # Jobs in the local queue above which the faults pause, so that a slow machine sees progress too.
LONGEST_PAUSE = 10.0
FEW = 12  # Jobs left in the queue, which are too few to hold up the timed ones.
NEIGHBOURS_GAP = 20.0  # Seconds after which it does more.
Progress = Callable[[str], None]


def run(plan: Plan, plant: str | None, patience: float, keep: Path | None, progress: Progress) -> Evidence:
    """With `keep`, the logs of a run that fails or breaks off are copied there."""
    evidence = Evidence()
    with Sandbox() as box:
        stage = Stage(box, plant)
        users = Users(stage, evidence)
        neighbour = Neighbour(stage, evidence) if plan.timed else None
        faults = Faults(stage, users, neighbour, evidence)
        clean = False
        try:
            if neighbour:
                neighbour.send_first_job()
            for pilot in plan.opening:
                users.do(pilot)
            idle = f"{JUDGED} && JobStatus == {IDLE}"
            wait_for(lambda: not stage.local.jobs(idle, ["ProcId"]), "the first pilots to start")
            with neighbour.misbehaving() if neighbour else contextlib.nullcontext():
                _play(plan, stage, faults, users, neighbour, evidence, progress)
                progress("All is healed. Waiting for the jobs to drain.")
                _await_renewals(stage, faults, evidence, patience)
                if neighbour:
                    _drain(stage, faults, users, patience, down_to=FEW)
                    neighbour.do_more()
                with _timing(plan.timed if neighbour else (), stage, users, evidence):
                    _drain(stage, faults, users, patience)
            gather(stage, evidence)
            clean = not check(evidence)
        finally:
            if keep and not clean:
                stage.keep_logs(keep)
                (keep / "diary").write_text("".join(f"{json.dumps(line)}\n" for line in evidence.diary))
                progress(f"The logs are in {keep}.")
    return evidence


def _play(
    plan: Plan,
    stage: Stage,
    faults: Faults,
    users: Users,
    neighbour: Neighbour | None,
    evidence: Evidence,
    progress: Progress,
) -> None:
    """On a slow machine the clock waits for a victim to recover and for the users, so the order stays the plan's."""
    total = sum(isinstance(entry, Fault) for entry in plan.entries)
    busy: dict[object, Future[None]] = {}
    clock, begun, census = 0.0, 0, Census()
    with ThreadPoolExecutor(max_workers=16) as damage, ThreadPoolExecutor(max_workers=1) as desk:
        errands: list[Future[None]] = []
        for entry in plan.entries:
            time.sleep(entry.at - clock)
            if neighbour and entry.at // NEIGHBOURS_GAP > clock // NEIGHBOURS_GAP:
                errands.append(desk.submit(neighbour.do_more))
            clock = entry.at
            if neighbour:  # Its second hang meets a service that has seen the token good, and is not restarted.
                neighbour.let_token_hang(not plan.steady_from / 2 <= clock < plan.settled_from)
            if not isinstance(entry, Fault):
                while len(errands) > 8:
                    errands.pop(0).result()
                errands.append(desk.submit(users.do, entry))
                if isinstance(entry, Review) and users.queued > CROWD:
                    _pause(desk, users)
                continue
            for victim in busy.keys() & entry.reserved:
                busy[victim].result()
            busy.update(dict.fromkeys(entry.reserved, damage.submit(_inflict_and_rest, faults, entry)))
            if clock >= plan.steady_from and (sample := census.take(stage.service.pid, clock >= plan.settled_from)):
                evidence.samples.append(sample)
            if (begun := begun + 1) % 50 == 0 or begun == total:
                done = {event["job"] for event in stage.service.events("job_completed")}
                progress(f"{begun} of {total} faults; {len(evidence.jobs)} jobs submitted, {len(done)} completed.")
        for future in (*busy.values(), *errands):
            future.result()
    evidence.completed_under_faults = len(stage.local.history(f"{JUDGED} && JobStatus == {COMPLETED}", ["ProcId"]))


def _pause(desk: ThreadPoolExecutor, users: Users) -> None:
    deadline = time.monotonic() + LONGEST_PAUSE
    while users.queued > CROWD and time.monotonic() < deadline:
        time.sleep(1)
        desk.submit(users.do, Review(0)).result()


def _inflict_and_rest(faults: Faults, fault: Fault) -> None:
    faults.inflict(fault)
    time.sleep(RECOVERY / 2)  # The plan allows the other half for coming back up.


@contextlib.contextmanager
def _timing(clusters: Sequence[Cluster], stage: Stage, users: Users, evidence: Evidence) -> Iterator[None]:
    """Submits them, and watches their event logs. One whose event never comes has waited until the block's end."""
    submitted = []
    for cluster in clusters:
        users.do(cluster)
        submitted += [(evidence.jobs[job.name], time.monotonic()) for job in cluster.jobs]
    with following(stage.folders[record.owner] / record.log_name for record, _ in submitted) as seen:
        yield
    for record, since in submitted:
        awaited = ABORTED_EVENT if record.job.withdrawn else SENT_EVENT
        record.waited = seen.get((awaited, record.id), time.monotonic()) - since


def _await_renewals(stage: Stage, faults: Faults, evidence: Evidence, patience: float) -> None:
    """Then it dismisses the last pilots."""
    deadline = time.monotonic() + patience
    while not all((renewed := proxies_at_sites(stage)).values()) and time.monotonic() < deadline:
        faults.revive_service()
        time.sleep(1)
    evidence.proxies_checked = len(renewed)
    for name, record in evidence.jobs.items():
        record.stale_proxy = renewed.get(name) is False
        if record.job.pilot:
            stage.dismissal(name).touch()


def _drain(stage: Stage, faults: Faults, users: Users, patience: float, down_to: int = 0) -> None:
    """Gives up when the local queue has not shrunk for `patience` seconds."""
    fewest, deadline = math.inf, time.monotonic() + patience
    while time.monotonic() < deadline:
        faults.revive_service()
        users.do(Review(0))
        staging = [path for folder in stage.folders for path in folder.glob(f"{STAGING}*")]
        if users.queued <= down_to and (down_to or not (leftovers(stage) or staging)):
            return
        if users.queued < fewest:
            fewest, deadline = users.queued, time.monotonic() + patience
        time.sleep(1)
