"""The pools, the service and the users' files."""

import os
import shutil
import threading
from pathlib import Path

from benchmarks.chaos.belongings import KEEPSAKE, Belongings
from benchmarks.chaos.plan import (
    ACCESS_POINT,
    ARC,
    LEASE,
    LINKED,
    MAX_MOVES,
    OWNERS,
    PROXIES,
    SCHEDDS,
    SLURM,
    SSH,
    TOKENS,
)
from gridmanager_sandbox import Sandbox, SandboxError
from gridmanager_sandbox.host import write_secret

HERE = Path(__file__).parent
BALLAST = "".join(f"{line}\n" for line in range(20_000))  # Input that comes back as output: a transfer has a middle.
MOST_SITES = 20  # The service's limits.sites, so that one owner can reach it with few jobs.
SETTINGS = {
    "mode": "manage",
    "grid_types": ["condor", "arc", "slurm"],
    "local": {"interval": "300ms"},
    "poll": {"interval": "1s", "probe_interval": "500ms", "timeout": "2s", "stale_after": "4s"},
    "submit": {"retry_delay": "500ms"},
    "failover": {"after_idle": "3s", "max_moves": MAX_MOVES},
    "limits": {"sites": MOST_SITES},
}
LOCAL_SETTINGS = {"MAX_JOB_QUEUE_LOG_ROTATIONS": 100_000}  # Its old queue logs are the evidence of moves.
# A schedd that is killed leaves its claims behind. These settings free the slots in seconds.
SITE_SETTINGS = {
    "ALIVE_INTERVAL": 3,
    "CLAIM_WORKLIFE": 15,
    "POLLING_INTERVAL": 2,
    "MATCH_TIMEOUT": 5,
    "UPDATE_INTERVAL": 3,
    "SCHEDD_INTERVAL": 2,
    "NEGOTIATOR_TIMEOUT": 5,
    "SCHEDD_DEBUG": "",
    "SHADOW_QUEUE_UPDATE_INTERVAL": LEASE // 3,  # Only so often does a shadow learn that its job's lease was renewed.
}
SLURM_SETTINGS = {"MessageTimeout": 3}  # For so long a tool tries a controller that is down.
SLOTS = 8
ROUND_TRIP = 0.03  # Of each link, until a fault changes it.


class Stage:
    def __init__(self, box: Sandbox, plant: str | None) -> None:
        self.box = box
        self.slurm = box.slurm("cluster", 8 * SLOTS, settings=SLURM_SETTINGS)
        self.login, blahp = box.login_node(self.slurm, ROUND_TRIP), box.blahp(self.slurm)
        self.local = box.pool(ACCESS_POINT, 0, LOCAL_SETTINGS | blahp.settings)
        demands = {name: name in (TOKENS, PROXIES) for name in SCHEDDS}  # Either of these two takes either credential.
        self.sites = {name: box.pool(name, SLOTS, SITE_SETTINGS, demands[name], demands[name]) for name in SCHEDDS}
        self.pools = {ACCESS_POINT: self.local, **self.sites}
        self.links = {name: box.relay(self.sites[name], round_trip=ROUND_TRIP) for name in LINKED if name in SCHEDDS}
        self.arc = box.arc(ARC, 4 * SLOTS)
        self.links[ARC] = box.arc_link(self.arc, ROUND_TRIP)
        self.resources = {name: way.resource for name, way in (self.sites | self.links).items()}
        self.resources |= {SLURM: self.slurm.resource, SSH: self.login.resource}
        self.links[SSH] = self.login.link
        # A user's command never meets a dying schedd, so its exit status says for certain whether it took effect.
        self.local_in_use = threading.Lock()
        self.proxy_in_use = [threading.Lock() for _ in range(OWNERS)]  # condor_submit refuses a bad one.

        self.ledger, self.ends = box.folder / "ledger", box.folder / "ledger.ends"
        for file in (self.ledger, self.ends):
            file.touch()
            file.chmod(0o666)
        self.owners = [box.owners[number % len(box.owners)] for number in range(OWNERS)]
        self.folders = [self._furnish(owner) for owner in self.owners]
        self.baits = [box.workdir(owner) for owner in self.owners]
        for owner, folder in zip(2 * self.owners, (*self.folders, *self.baits), strict=True):
            write_secret(folder / KEEPSAKE, b"No job names this file.\n", owner)
        self.belongings = Belongings(self.folders, self.baits)
        self.arc_denies_until = 0.0  # As far as the service can know. Monotonic.

        self.service = box.service(self.local, SETTINGS)
        self.service.take_over()
        self.login.serve(self.service)
        if plant:
            search_path = os.pathsep.join((str(HERE / "planted"), self.service.env["PYTHONPATH"]))
            self.service.env.update(PYTHONPATH=search_path, CHAOS_PLANT=plant)
        self.service.start()

    def _furnish(self, owner: str) -> Path:
        folder = self.box.workdir(owner)
        Path(shutil.copy(HERE / "payload.sh", folder)).chmod(0o755)
        shutil.chown(folder / "payload.sh", owner)
        (folder / "ballast").write_text(BALLAST)
        (folder / "ballast").chmod(0o644)
        self.box.token(folder / "token", owner)
        self.box.proxy(folder / "proxy", owner)
        return folder

    def dismissal(self, pilot: str) -> Path:
        """The file whose existence ends that pilot."""
        return self.box.folder / f"{pilot}.dismissed"

    def check_slots(self) -> None:
        """Jobs that a site can't run would be blamed on the service."""
        for name, site in self.sites.items():
            if dead := [daemon for daemon in ("startd", "negotiator") if not site.alive(daemon)]:
                raise SandboxError(f"HTCondor's {dead[0]} at the site {name} died, through no fault of the plan")

    def keep_logs(self, destination: Path) -> None:
        """Copies what explains a run, and no credential."""
        patterns = ("ledger*", "*/log/*.log", "service-*/log", "service-*/output", "*/log/*Log*", "*/*.log")
        for pattern in (*patterns, "*/spool/history", "*/spool/job_queue.log*"):
            for path in self.box.folder.glob(pattern):
                copy = destination / path.relative_to(self.box.folder)
                copy.parent.mkdir(parents=True, exist_ok=True)
                shutil.copyfile(path, copy)
