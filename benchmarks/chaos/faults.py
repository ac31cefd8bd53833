"""Does each kind of damage, lets it last, and heals it."""

import contextlib
import math
import os
import signal
import time
from collections.abc import Callable, Collection
from functools import partial
from pathlib import Path

import psutil

from benchmarks.chaos.evidence import COMPLETED, HELD, Evidence
from benchmarks.chaos.forger import Forger
from benchmarks.chaos.gather import arc_copies, note_copies
from benchmarks.chaos.neighbour import Neighbour
from benchmarks.chaos.plan import OWNERS, Cluster, Fault, Job
from benchmarks.chaos.queue_log import being_dropped, copies_in
from benchmarks.chaos.stage import Stage
from benchmarks.chaos.users import Users
from gridmanager_sandbox import SandboxError, Schedd, wait_for

LONGEST_ROUND_TRIP = 0.3
SHUTS_DOWN_WITHIN = 3.0  # Seconds, after which a schedd that was asked to stop is killed.
AMBUSH = 0.5  # Seconds for which a fault waits for the service to be in the middle of something.
NOTICED_WITHIN = 10.0  # Seconds in which the service learns that the ARC CE has its files again.
SLOW_RATE, SLOW_AFTER = 150_000, 60_000  # Bytes a second, after so many: only output is slowed.
LEASED_WITHIN = 30.0  # Seconds for leased jobs to run, and again for them to leave once the link is healed.


class Faults:
    def __init__(self, stage: Stage, users: Users, neighbour: Neighbour | None, evidence: Evidence) -> None:
        self._stage, self._service, self._evidence = stage, stage.service, evidence
        self._users, self._neighbour, self._forger = users, neighbour, Forger(stage, evidence)
        self._kinds: dict[str, Callable[[Fault], None]] = {
            "kill service": partial(self._end_service, self._service.kill),
            "restart service": partial(self._end_service, self._stop_service),
            "freeze service": self._freeze_service,
            "kill children": partial(self._signal, self._children, signal.SIGKILL),
            "freeze children": partial(self._signal, self._children, signal.SIGSTOP),
            "kill fork server": partial(self._signal, self._fork_server, signal.SIGKILL),
            "freeze fork server": partial(self._signal, self._fork_server, signal.SIGSTOP),
            "kill local schedd": partial(self._end_local_schedd, self._ambush),
            "restart local schedd": partial(self._end_local_schedd, self._ask_schedd_to_stop),
            "freeze local schedd": self._freeze_daemon,
            "kill remote schedd": self._kill_daemon,
            "freeze remote schedd": self._freeze_daemon,
            "wipe spool": self._wipe,
            "forge output": self._forge,
            "kill ARC CE": partial(self._interrupt, self._kill_arc, stage.arc.revive),
            "freeze ARC CE": partial(self._interrupt, stage.arc.freeze, stage.arc.revive),
            "wipe ARC CE": partial(self._interrupt, self._wipe_arc, stage.arc.revive),
            "hide ARC files": self._hide_arc_files,
            "stop Slurm's controller": partial(self._interrupt, stage.slurm.stop, stage.slurm.revive),
            "freeze Slurm's controller": partial(self._interrupt, stage.slurm.freeze, stage.slurm.thaw),
            "lose sbatch's replies": self._lose_replies,
            "kill sshd": partial(self._interrupt, stage.login.kill, stage.login.revive),
            "kill collector": self._kill_daemon,
            "freeze collector": self._freeze_daemon,
            "cut replies": self._cut,
            "lengthen link": self._lengthen,
            "slow link": self._slow_down,
            "rotate token": partial(self._rewrite, "token", stage.box.token),
            "renew proxy": partial(self._rewrite, "proxy", stage.box.proxy),
        }

    def inflict(self, fault: Fault) -> None:
        if fault.victim[0] == "service":
            self.revive_service()
        self._evidence.note(f"{fault.kind} {fault.target}: begins")
        self._kinds[fault.kind](fault)
        self._evidence.note(f"{fault.kind} {fault.target}: healed")
        self._evidence.faults.append(fault.kind)

    def revive_service(self) -> None:
        if not self._service.alive():
            self._evidence.crashes.append(f"it ended by itself with status {self._service.process.poll()}")
            self._service.start()

    def _ambush(self, fault: Fault) -> None:
        """Returns just after a write to a queue. A step takes milliseconds, so blind timing would seldom hit one."""
        log = self._stage.pools.get(fault.target, self._stage.local).folder / "spool" / "job_queue.log"
        deadline = time.monotonic() + AMBUSH
        with contextlib.suppress(FileNotFoundError):  # The schedd is replacing it, or it was wiped.
            size = log.stat().st_size
            while log.stat().st_size == size and time.monotonic() < deadline:
                time.sleep(0.002)
        time.sleep(0.03 * fault.dice**2)

    def _end_service(self, end: Callable[[], None], fault: Fault) -> None:
        self._ambush(fault)
        end()
        if self._neighbour:
            self._neighbour.use_outage()
        time.sleep(fault.seconds)
        self._service.start()

    def _stop_service(self) -> None:
        if status := self._service.stop():
            self._evidence.crashes.append(f"SIGTERM ended it with status {status}")

    def _freeze_service(self, fault: Fault) -> None:
        self._ambush(fault)
        self._service.freeze()
        time.sleep(fault.seconds)
        self._service.thaw()

    def _fork_server(self) -> list[psutil.Process]:
        return psutil.Process(self._service.pid).children()

    def _children(self) -> list[psutil.Process]:
        found = []
        for process in psutil.Process(self._service.pid).children(recursive=True):
            with contextlib.suppress(psutil.NoSuchProcess):
                if process.ppid() != self._service.pid:
                    found.append(process)
        return found

    def _signal(self, find: Callable[[], list[psutil.Process]], number: int, fault: Fault) -> None:
        self._ambush(fault)
        victims = wait_for(find, f"a victim for {fault.kind}")
        _send(victims, number)
        time.sleep(fault.seconds)
        _send(victims, signal.SIGCONT)

    def _end_local_schedd(self, first: Callable[[Fault], None], fault: Fault) -> None:
        local = self._stage.local
        with self._stage.local_in_use:
            first(fault)
            if local.alive():
                local.kill()
                for name in being_dropped(_queue_log(local)):
                    self._evidence.jobs[name].interruptions += 1
            time.sleep(fault.seconds)
            local.revive()

    def _ask_schedd_to_stop(self, fault: Fault) -> None:
        pool = self._stage.pools[fault.target]
        os.kill(pool.pid(), signal.SIGTERM)
        with contextlib.suppress(SandboxError):
            wait_for(lambda: not pool.alive(), "the schedd to stop", SHUTS_DOWN_WITHIN)

    def _kill_daemon(self, fault: Fault) -> None:
        pool, daemon = self._stage.pools[fault.target], fault.victim[0]
        self._ambush(fault)
        pool.kill(daemon)
        time.sleep(fault.seconds)
        pool.revive(daemon)

    def _freeze_daemon(self, fault: Fault) -> None:
        pool, daemon = self._stage.pools[fault.target], fault.victim[0]
        self._ambush(fault)
        pool.freeze(daemon)
        time.sleep(fault.seconds)
        pool.thaw(daemon)

    def _wipe(self, fault: Fault) -> None:
        site = self._stage.sites[fault.target]
        site.kill()
        for name, remote_id in copies_in(_queue_log(site)):
            self._evidence.jobs[name].destroyed.append(remote_id)
        note_copies(site, self._evidence)
        site.wipe_spool()
        time.sleep(fault.seconds)
        site.revive()

    def _forge(self, fault: Fault) -> None:
        self._bring_jobs(fault, "forged", seconds=0.5)
        deadline = time.monotonic() + fault.seconds
        while time.monotonic() < deadline:
            self._forger.visit(self._stage.sites[fault.target])
            time.sleep(0.1)

    def _bring_jobs(self, fault: Fault, stem: str, seconds: float = 0.0, leased: bool = False) -> str:
        """Two jobs for the fault to meet. Returns a constraint that finds them, and their copies."""
        names = [f"{stem}{int(fault.at)}{fault.target}{number}" for number in range(2)]
        jobs = tuple(Job(name, seconds=seconds, site=fault.target, leased=leased) for name in names)
        self._users.do(Cluster(fault.at, int(fault.dice * OWNERS), jobs))
        return f'stringListMember(ChaosName, "{",".join(names)}")'

    def _hide_arc_files(self, fault: Fault) -> None:
        arc = self._stage.arc
        self._ambush(fault)
        self._stage.arc_denies_until = math.inf
        arc.hide_sessions()
        self._note_hidden()
        time.sleep(fault.seconds)
        self._note_hidden()  # A submission may have been under way.
        arc.restore_sessions()
        self._stage.arc_denies_until = time.monotonic() + NOTICED_WITHIN

    def _note_hidden(self) -> None:
        for remote_id, name in arc_copies(self._stage.arc).items():
            if not self._stage.arc.session(remote_id).exists():
                self._evidence.jobs[name].hidden.add(remote_id)

    def _interrupt(self, interrupt: Callable[[], None], heal: Callable[[], None], fault: Fault) -> None:
        self._ambush(fault)
        interrupt()
        time.sleep(fault.seconds)
        heal()

    def _lose_replies(self, fault: Fault) -> None:
        self._stage.slurm.lose_replies()
        self._bring_jobs(fault, "unanswered")
        time.sleep(fault.seconds)
        self._stage.slurm.lose_replies(False)

    def _kill_arc(self) -> None:
        """A-REX loses a job whose state it was replacing."""
        self._stage.arc.kill()
        self._note_arc_losses(but=self._stage.arc.jobs())

    def _wipe_arc(self) -> None:
        self._stage.arc.kill()
        self._note_arc_losses()
        self._stage.arc.wipe()

    def _note_arc_losses(self, but: Collection[str] = ()) -> None:
        for remote_id, name in arc_copies(self._stage.arc).items():
            if remote_id not in but and remote_id not in (destroyed := self._evidence.jobs[name].destroyed):
                destroyed.append(remote_id)

    def _cut(self, fault: Fault) -> None:
        self._ambush(fault)
        # From inside the handshake to inside a job's output, evenly on a logarithmic scale.
        self._stage.links[fault.target].cut(int(200 * 250 ** (fault.dice**2)))
        time.sleep(fault.seconds)
        self._stage.links[fault.target].pass_through()

    def _lengthen(self, fault: Fault) -> None:
        """The link then keeps a quarter of that round trip."""
        link = self._stage.links[fault.target]
        link.round_trip = LONGEST_ROUND_TRIP * fault.dice
        time.sleep(fault.seconds)
        link.round_trip /= 4

    def _slow_down(self, fault: Fault) -> None:
        """It lasts until its jobs are over, so that their leases meet no other fault."""
        link, site, local = self._stage.links[fault.target], self._stage.sites[fault.target], self._stage.local
        link.trickle(SLOW_RATE, SLOW_AFTER)
        ours = self._bring_jobs(fault, "leased", leased=True)
        _await(lambda: bool(_names(site, f"{ours} && JobStatus == {COMPLETED}")))
        arrived = _names(site, ours)
        time.sleep(fault.seconds)
        alive = _names(site, f"{ours} && TimerRemove >= time()")
        unfetched = _names(local, f"{ours} && JobStatus != {COMPLETED}")
        for name in (arrived - alive) & unfetched:
            self._evidence.jobs[name].lapsed = True
        self._evidence.slow_fetches += len(unfetched)
        link.pass_through()
        _await(lambda: not _names(local, f"{ours} && JobStatus != {HELD}"))

    def _rewrite(self, name: str, write: Callable[..., Path], fault: Fault) -> None:
        """In place, by way of an empty file, half a credential or an expired one."""
        stage, number = self._stage, int(fault.target)
        path, owner = stage.folders[number] / name, stage.owners[number]
        with stage.proxy_in_use[number] if name == "proxy" else contextlib.nullcontext():
            stage.belongings.inspect(path)
            if fault.dice < 0.25:
                write(path, owner, lifetime=-60)
            else:
                path.write_bytes(path.read_bytes()[: 200 if fault.dice < 0.5 else 0])
            time.sleep(fault.seconds)
            write(path, owner)
            stage.belongings.accept(path)


def _queue_log(schedd: Schedd) -> str:
    return (schedd.folder / "spool" / "job_queue.log").read_text(errors="replace")


def _names(schedd: Schedd, constraint: str) -> set[str]:
    return {ad["ChaosName"] for ad in schedd.jobs(constraint, ["ChaosName"])}


def _await(condition: Callable[[], bool]) -> None:
    """What never comes about is for the checker to find."""
    deadline = time.monotonic() + LEASED_WITHIN
    while not condition() and time.monotonic() < deadline:
        time.sleep(0.3)


def _send(processes: list[psutil.Process], number: int) -> None:
    for process in processes:
        with contextlib.suppress(psutil.NoSuchProcess):
            process.send_signal(number)
