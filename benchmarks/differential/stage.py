"""The pools of one round: two access points, one under each manager, and the sites that they share."""

import os
import threading
import time
from collections.abc import Callable
from pathlib import Path
from typing import NamedTuple

import psutil

from benchmarks.differential.cluster import CLUSTERS, Cluster
from benchmarks.differential.scenarios import SCHEDDS
from benchmarks.differential.settings import TIMERS, Configuration
from gridmanager.drivers import GRID_TYPES
from gridmanager_sandbox import Pool, Sandbox, SandboxError, Schedd, Service, wait_for
from gridmanager_sandbox.arc import ArcSite
from gridmanager_sandbox.host import make_folder, write_public

RESTARTS = ("manager", "schedd", "site")
LOOK_EVERY = 1.5  # Seconds.
SLOTS = 400
FIRST_CLUSTER = 1000  # So that no job's id looks like a part of an address.
NO_FORKS = {"SCHEDD_QUERY_WORKERS": 0, "COLLECTOR_QUERY_WORKERS": 0}
AT_THE_SITE = {
    **NO_FORKS,
    "NEGOTIATOR_INTERVAL": 2,
    "NEGOTIATOR_CYCLE_DELAY": 2,
    "NUM_SLOTS_TYPE_1": 8,
    "SLOT_TYPE_1": "1/8",
    "SLOT_TYPE_1_PARTITIONABLE": "true",
    "TIMEOUT_MULTIPLIER": 5,  # Or a busy host makes it evict jobs.
    "NICE_USER_PRIO_FACTOR": 1000,  # Or such a job waits for all others.
    "SHADOW_LAZY_QUEUE_UPDATE": "false",  # Or a start is counted a quarter of an hour later.
}
# HTCondor calls it with `-s SUBJECT`, and then the addresses.
MAILER = '#!/bin/sh\n{{ printf "%s\\n" "$@"; }} > {folder}/.$$ && cat > /dev/null && mv {folder}/.$$ {folder}/$$\n'


class View(NamedTuple):
    """A job as its schedd evaluates it. `due` is whether periodic policy is about to act on it."""

    status: int
    managed: str
    grid_status: str
    grid_job_id: str
    hold_code: str
    due: bool
    starts: int
    finished: bool
    hold_reason: str


class Side:
    """An access point. One thread reads its queue for all the jobs that wait for something."""

    def __init__(self, box: Sandbox, name: str, configuration: Configuration, cluster: Cluster | None) -> None:
        self.name, self.is_stock, self._configuration = name, name == "stock", configuration
        self.folder = make_folder(box.folder / f"of-{name}")
        self.history, self.mail = (make_folder(self.folder / each, mode=0o777) for each in ("history", "mail"))
        write_public(mailer := self.folder / "mailer", MAILER.format(folder=self.mail))
        mailer.chmod(0o755)
        own = {"PER_JOB_HISTORY_DIR": self.history, "MAIL": mailer, "SCHEDD_CLUSTER_INITIAL_VALUE": FIRST_CLUSTER}
        own |= cluster.settings if cluster else {}
        self.pool: Pool = box.pool(name, extra={**TIMERS, **NO_FORKS, **own})
        for owner in box.owners[:2]:  # The schedd can't read the proxy of an owner's first job.
            self.pool.run("condor_qusers", "-add", owner)
        self.pool.configure(str(configuration))
        self.service: Service | None = None
        if not self.is_stock:
            settings = {
                "poll": {"interval": "2s", "timeout": "60s"},
                "submit": {"retry_delay": "200ms"},
                "log": {"level": "info"},
            }
            self.service = box.service(self.pool, {"mode": "manage", "grid_types": list(GRID_TYPES), **settings})
            if cluster:
                cluster.login.serve(self.service)
            self.service.take_over()
            self.service.start()
        self._views: dict[str, View] = {}
        self._read_at = 0.0
        self._news = threading.Condition()

    def watch(self, until: threading.Event) -> None:
        policy = ("PeriodicHold", "PeriodicRemove", "PeriodicRelease", "AllowedJobDuration == 0 && JobStatus == 2")
        columns = (
            "JobStatus",
            "Managed",
            "GridJobStatus",
            "GridJobId",
            "HoldReasonCode",
            "NumJobStarts ?: 0",
            "JobFinishedHookDone ?: 0",
            *policy,
        )
        system = (self._configuration.release, *self._configuration.stops)
        while not until.wait(LOOK_EVERY):
            asked_at = time.monotonic()
            try:
                table = self.pool.run("condor_q", "-allusers", "-af:jt", *columns, *system, "HoldReason")
            except SandboxError:  # The schedd is being restarted.
                continue
            with self._news:
                self._views, self._read_at = (
                    dict(_view(row.split("\t"), len(system)) for row in table.splitlines()),
                    asked_at,
                )
                self._news.notify_all()

    def next_view(self, job: str) -> View | None:
        """From a read that begins after this call. None once the job has left the queue."""
        now = time.monotonic()
        with self._news:
            if not self._news.wait_for(lambda: self._read_at > now, 180):
                raise SandboxError(f"the queue of {self.pool.name} can't be read")
            return self._views.get(job)

    def restart_manager(self) -> None:
        """kill -9. The schedd starts another condor_gridmanager."""
        if self.service:
            self.service.kill()
            self.service.process.wait()
            self.service.start()
        else:
            for child in psutil.Process(self.pool.pid()).children():
                if child.name().startswith("condor_gridman"):
                    child.kill()


def _view(cells: list[str], system_rules: int) -> tuple[str, View]:
    job, status, managed, grid_status, grid_job_id, code, starts, finished, *rest = cells
    hold, remove, release, overdue, system_release, *stops = (
        each in ("true", "2.5") for each in rest[: 4 + system_rules]
    )
    if status == "5":
        due = remove or stops[-1] or (code != "1" and (release or system_release))
    elif status == "4":
        due = remove or stops[-1]
    else:
        due = status in "12" and (hold or remove or overdue or any(stops))
    return job, View(
        int(status),
        managed,
        grid_status,
        grid_job_id,
        code,
        due,
        int(starts),
        finished != "0",
        "\t".join(rest[4 + system_rules :]),
    )


def _schedds(box: Sandbox) -> dict[str, Schedd]:
    near = box.pool("near", SLOTS, AT_THE_SITE, tokens=True, proxies=True, stock=False)
    # Stock looks for the old id at the new site when a job is edited to go there, and must not find another's job.
    far = near.add_schedd("far", {"SCHEDD_CLUSTER_INITIAL_VALUE": 1_000_000})
    far.keep_address()
    near.keep_address()
    return {"near": near, "far": far}


class Stage:
    """It has only the `sites` that its scenarios go to."""

    def __init__(self, box: Sandbox, configuration: Configuration, sites: set[str]) -> None:
        self.box = box
        self.schedds = _schedds(box) if sites & set(SCHEDDS) else {}
        self.arc = box.arc("arc", SLOTS, info_period=2) if "arc" in sites else None
        self._sites: dict[str, Schedd | ArcSite] = {**({"arc": self.arc} if self.arc else {}), **self.schedds}
        self.resources = {name: site.resource for name, site in self._sites.items()}
        self.cluster = Cluster(box) if sites & set(CLUSTERS) else None
        self.resources |= self.cluster.resources if self.cluster else {}
        self.sides = [Side(box, name, configuration, self.cluster) for name in ("stock", "ours")]
        self.owners = [box.owners[each % len(box.owners)] for each in range(2)]
        self.credentials: dict[str, Path] = {}
        for owner in self.owners:
            folder = self.credentials[owner] = box.workdir(owner)
            box.token(folder / "token", owner, lifetime=12 * 3600)
            box.proxy(folder / "proxy", owner)

    def restart(self, what: str) -> None:
        restarts: dict[str, list[Callable[[], None]]] = {
            "manager": [side.restart_manager for side in self.sides],
            "schedd": [step for side in self.sides for step in (side.pool.kill, side.pool.revive)],
            "site": [step for site in self._sites.values() for step in (site.kill, site.revive)],
        }
        for step in restarts[what]:
            step()

    def leftovers(self, arc_copies: set[str]) -> list[str]:
        """What the service has left at the sites, once it has had the time to clean up."""
        ours = f'SubmitterId == "{self.sides[1].pool.name}"'

        def left() -> list[str]:
            ads = [ad for site in self.schedds.values() for ad in site.jobs(ours, ["SubmitterGlobalJobId"])]
            return [
                *(ad["SubmitterGlobalJobId"] for ad in ads),
                *(arc_copies & (self.arc.jobs().keys() if self.arc else set())),
                *(self.cluster.leftovers(self.sides[1].name) if self.cluster else ()),
            ]

        try:
            wait_for(lambda: not left(), "the sites to be clean", 120)
        except (SandboxError, TimeoutError):
            return left()
        return []


def is_alive(pid: int) -> bool:
    try:
        return os.readlink(f"/proc/{pid}/exe").endswith("bash")
    except OSError:
        return False
