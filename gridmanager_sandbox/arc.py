"""One real ARC CE on loopback, with the means to look into it and to break it."""

import contextlib
import os
import re
import shutil
import signal
import sqlite3
import textwrap
from collections.abc import Callable
from pathlib import Path

import psutil

from gridmanager_sandbox import arc_install
from gridmanager_sandbox.arc_config import RUNTIME_ENVIRONMENT, RUNTIME_SCRIPT, ArcConfig
from gridmanager_sandbox.host import LOOPBACK, current_user, make_folder, tail, wait_for, write_public, write_secret
from gridmanager_sandbox.install import OLDSTABLE, SandboxError
from gridmanager_sandbox.keeper import Keeper, Process
from gridmanager_sandbox.link import Link
from gridmanager_sandbox.security import Security
from gridmanager_sandbox.slurm import Slurm
from gridmanager_sandbox.tokens import Issuer

QUICK_INFO_PERIOD, SHIPPED_INFO_PERIOD = 1, 60
# While it has a child, A-REX keeps looking for its end, with tiny pauses. This lets each such pause last 20 ms.
COARSE_TIMERS = ("sh", "-c", 'echo 20000000 > /proc/self/timerslack_ns; exec "$@"', "sh")
STATUS_FOLDERS = ("accepting", "restarting", "processing", "finished")  # In the order that a job passes them.


class ArcSite:
    """A-REX: two daemons, the job `manager` and the `web` service. Jobs go to its `slurm`, or else are forked.

    A subject that is the name of one of the sandbox's owners maps to that account. Any other is refused. A token must
    come from its `issuer`.
    """

    def __init__(
        self,
        folder: Path,
        port: int,
        security: Security,
        keeper: Keeper,
        slots: int,
        info_period: float | None,
        quick: bool,
        suite: str,
        issuer: Issuer,
        slurm: Slurm | None,
    ) -> None:
        period = info_period or (QUICK_INFO_PERIOD if quick else SHIPPED_INFO_PERIOD)
        self._config = ArcConfig(
            arc_install.find(suite),
            folder,
            security.ca_dir,
            port,
            slots,
            period,
            quick,
            issuer.url,
            slurm.bin if slurm else None,
        )
        self.issuer, self.slurm, self._is_arc_6 = issuer, slurm, suite == OLDSTABLE
        self.folder = make_folder(folder)
        self.port = port
        self.url = self._config.url
        self.name = f"localhost:{port}"
        self.resource = f"arc {self.name}"
        self.ca_dir = security.ca_dir
        self._control = folder / "control"
        self._keeper = keeper
        self._daemons: dict[str, Process] = {}
        self._sessions, self._hidden = folder / "session", folder / "session.hidden"
        self._stalled: list[psutil.Process] = []
        make_folder(folder / "log")
        make_folder(folder / "tmp", mode=0o1777)
        self._make_spool()
        write_secret(self._config.host_file, security.authority.host(), current_user())
        write_public(folder / "manager.xml", self._config.manager_xml())
        write_public(folder / "web.xml", self._config.web_xml())
        write_public(folder / "arc.conf", self._config.arc_conf())
        files = ("-c", str(folder / "arc.conf"), "-r", str(self._config.parsed))
        parser = self._spawn("lib/arc/arcconfig-parser", "parser", *files, "--save")
        if parser.wait():
            raise SandboxError(f"A-REX refused its configuration:\n{tail(parser.stderr)}")

    @property
    def processes(self) -> list[psutil.Process]:
        """The live daemons and their helpers. Running jobs are not among them."""
        daemons = [psutil.Process(daemon.pid) for daemon in self._daemons.values() if daemon.poll() is None]
        return [*daemons, *(child for daemon in daemons for child in daemon.children(recursive=True))]

    def jobs(self) -> dict[str, str]:
        """Each job's state as the manager has it, such as PREPARING, PENDING:PREPARING, INLRMS or FINISHED.

        A job that failed or was killed is FINISHED too, and has a `failure`.
        """
        states = {}
        for part in STATUS_FOLDERS:
            for path in (self._control / part).glob("*.status"):
                with contextlib.suppress(FileNotFoundError):  # It has moved on.
                    states[path.stem.removeprefix("job.")] = path.read_text().strip()
        return states

    def described(self) -> set[str]:
        """Also the jobs that have no state: A-REX deletes the old one first, and may be killed at that moment."""
        if self._is_arc_6:
            return {path.name.split(".")[1] for path in self._control.glob("job.*.description")}
        jobs = self._control / "jobs"
        return {"".join(path.relative_to(jobs).parent.parts) for path in jobs.glob("*/*/*/*/description")}

    def description(self, job: str) -> str:
        """The job's ADL."""
        return self.record(job, "description")

    def failure(self, job: str) -> str:
        """Why the job failed, or nothing."""
        return self.record(job, "failed")

    def record(self, job: str, kind: str) -> str:
        """One of the job's files in the control folder, such as `local` or `errors`. Empty if there is none."""
        place = [f"job.{job}.{kind}"] if self._is_arc_6 else ["jobs", *textwrap.wrap(job, 3), kind]
        try:
            return self._control.joinpath(*place).read_text()
        except FileNotFoundError:
            return ""

    def session(self, job: str) -> Path:
        """The folder that the job's inputs are uploaded to, and that it runs in."""
        return self._sessions / job

    def delegations(self) -> dict[str, str]:
        """By its id, what each delegation holds, in PEM. There is no certificate until the client has signed one."""
        return {name: path.read_text() if path.exists() else "" for name, path in self._delegation_files().items()}

    def lose_delegation(self, name: str) -> None:
        """It goes on listing it."""
        self._delegation_files()[name].unlink()

    def _delegation_files(self) -> dict[str, Path]:
        store = self._control / "delegations"
        if not (store / "list").exists():
            return {}
        with contextlib.closing(sqlite3.connect(f"file:{store}/list?mode=ro", uri=True)) as database:
            rows = database.execute("SELECT id, uid FROM rec").fetchall()
        return {name: store.joinpath(*textwrap.wrap(uid, 3)) for name, uid in rows}

    def cancel(self, job: str) -> None:
        """As its administrator would. A-REX looks for the request only when its attention is drawn to the job."""
        for tool, *arguments in (("gm-jobs", "-J", "-S", "-k", job), ("gm-kick", "-j", job)):
            run = self._spawn(f"lib/arc/{tool}", tool, "-c", str(self._config.parsed), *arguments)
            if run.wait():
                raise SandboxError(f"{tool} failed:\n{tail(run.stderr)}")

    def alive(self) -> bool:
        return any(daemon.poll() is None for daemon in self._daemons.values())

    def kill(self) -> None:
        """kill -9 of the daemons and their helpers, until `revive`. Running jobs live on.

        It waits for a moment at which no job is being started, because A-REX would start such a job again.
        """
        wait_for(self._freeze_between_starts, f"{self.name} to have no job that is being started")
        _send(self.processes, signal.SIGKILL)
        for daemon in self._daemons.values():
            daemon.wait()

    def revive(self) -> None:
        """Starts the dead daemons, on the same port, and waits until it listens."""
        self.thaw()
        for name in ("manager", "web"):
            if name not in self._daemons or self._daemons[name].poll() is not None:
                self._daemons[name] = self._spawn("sbin/arched", name, "-f", "-c", f"{self.folder}/{name}.xml")
        wait_for(self._ready, f"{self.name} to listen")

    def freeze(self) -> None:
        """SIGSTOP, until `thaw`: connections are accepted and never answered."""
        for daemon in self._daemons.values():
            daemon.send_signal(signal.SIGSTOP)

    def freeze_manager(self) -> None:
        """Until `thaw`, requests are answered and none is carried out."""
        manager = psutil.Process(self._daemons["manager"].pid)
        wait_for(lambda: _stall(lambda: [manager]), f"the manager of {self.name} to hold no lock")

    def thaw(self) -> None:
        for daemon in self._daemons.values():
            daemon.send_signal(signal.SIGCONT)

    def wipe(self) -> None:
        """Kills it, until `revive`, and loses all jobs, their files and the delegations."""
        self.kill()
        for part in ("control", "session"):
            lost = self.folder / "tmp" / f"lost-{part}"  # Running jobs may be writing there.
            shutil.rmtree(lost, ignore_errors=True)
            (self.folder / part).rename(lost)
        self._make_spool()

    def hide_sessions(self) -> None:
        """Leaves an empty folder, as a lost mount does, until `restore_sessions`. The site denies each job that it had.

        The manager and the running jobs stand still meanwhile, or they would fail for want of their files. So a new job
        is accepted, and waits. Don't `thaw`, `revive` or `kill` the site in between.
        """
        self._stalled = wait_for(lambda: _stall(self._session_users), f"the manager of {self.name} to hold no lock")
        self.freeze()
        self._sessions.rename(self._hidden)
        make_folder(self._sessions)
        self._daemons["web"].send_signal(signal.SIGCONT)

    def restore_sessions(self) -> None:
        """The jobs' files are back, beside those that came meanwhile, and all goes on."""
        self.freeze()
        _merge(self._hidden, self._sessions)
        _send(self._stalled, signal.SIGCONT)
        self._stalled = []
        self.thaw()

    def _session_users(self) -> list[psutil.Process]:
        """The manager, its helpers, and the jobs, which it has detached."""
        manager = psutil.Process(self._daemons["manager"].pid)
        folders = {each: each.info["cwd"] for each in psutil.process_iter(["cwd"])}
        jobs = [each for each, cwd in folders.items() if cwd and Path(cwd).is_relative_to(self._sessions)]
        return [manager, *manager.children(recursive=True), *jobs]

    def _make_spool(self) -> None:
        make_folder(self._sessions)
        for part in (".", *STATUS_FOLDERS, "jobs", "rte", "rte/enabled"):
            make_folder(self._control / part)
        script = self._control / "rte" / "enabled" / RUNTIME_ENVIRONMENT
        make_folder(script.parent)
        write_public(script, RUNTIME_SCRIPT)
        self.issuer.introduce(self._control / "tokenissuers" / "sandbox")

    def _spawn(self, program: str, name: str, *arguments: str) -> Process:
        output = self.folder / "log" / f"{name}.out"
        command: list[str | Path] = [self._config.usr / program, *arguments]
        if self._config.quick and name == "manager":
            command = [*COARSE_TIMERS, *command]
        if self._is_arc_6 and name == "web" and os.geteuid() == 0:
            command = [*self._with_grid_authorities(), *command]
        return self._keeper.spawn(list(map(str, command)), self._config.environment(), self.folder, output, output)

    def _with_grid_authorities(self) -> list[str]:
        """ARC 6 verifies a token's issuer only by /etc/grid-security/certificates, so it gets an /etc of its own."""
        etc = make_folder(self.folder / "etc")
        shutil.copytree(self.ca_dir, etc / "grid-security" / "certificates", dirs_exist_ok=True)
        shutil.copy("/etc/hosts", etc)  # In a container it is a mount, which an overlay leaves out.
        return [
            "unshare",
            "--mount",
            "sh",
            "-c",
            f'mount -t overlay -o lowerdir={etc}:/etc etc /etc && exec "$@"',
            "sh",
        ]

    def _freeze_between_starts(self) -> bool:
        self.freeze()
        if starting := self.alive() and "SUBMIT" in self.jobs().values():
            self.thaw()
        return not starting

    def _ready(self) -> bool:
        for name, daemon in self._daemons.items():
            if daemon.poll() is not None:
                log = tail(self.folder / "log" / f"{name}.log")
                raise SandboxError(f"the {name} daemon of {self.name} died:\n{tail(daemon.stderr)}\n{log}")
        return any(each.status == "LISTEN" for each in psutil.Process(self._daemons["web"].pid).net_connections())


class ArcLink(Link):
    """Jobs sent to its `resource` go through it, and `connections` counts their TLS connections."""

    def __init__(self, site: ArcSite, round_trip: float) -> None:
        super().__init__(LOOPBACK, 0, site.port, round_trip)
        self.name = f"localhost:{self.port}"
        self.resource = f"arc {self.name}"
        self.url = f"https://{self.name}/arex"


def _send(processes: list[psutil.Process], number: int) -> None:
    for process in processes:
        with contextlib.suppress(psutil.NoSuchProcess):
            process.send_signal(number)


def _stall(find: Callable[[], list[psutil.Process]]) -> list[psutil.Process]:
    """Stops those processes and returns them. If one holds a file's lock, all go on, and none is returned.

    The web service would wait for that lock, and so answer no request that names the job.
    """
    stalled: list[psutil.Process] = []
    while more := [each for each in find() if each not in stalled]:  # One may have forked.
        stalled += more
        _send(more, signal.SIGSTOP)
    wait_for(lambda: all(map(_stands_still, stalled)), "the signal to take effect")
    holders = re.findall(r"(?:READ|WRITE) +(\d+) ", Path("/proc/locks").read_text())
    if any(str(each.pid) in holders for each in stalled):
        _send(stalled, signal.SIGCONT)
        return []
    return stalled


def _stands_still(process: psutil.Process) -> bool:
    """A thread that waits for a child of vfork can't stop, nor take a lock."""
    with contextlib.suppress(psutil.NoSuchProcess):
        return all(psutil.Process(each.id).status() not in ("running", "sleeping") for each in process.threads())
    return not process.is_running()


def _merge(source: Path, destination: Path) -> None:
    """By renaming, as running jobs have their folders and files open. An upload under way may have made one anew."""
    for entry in source.iterdir():
        target = destination / entry.name
        if entry.is_dir() and target.is_dir():
            _merge(entry, target)
        else:
            entry.replace(target)
    source.rmdir()
