"""An access point whose grid jobs are managed by one side: "ours" or "stock"."""

import contextlib
from collections.abc import Iterator, Mapping
from typing import Any

import psutil

from benchmarks import meters
from benchmarks.client import Client
from gridmanager_sandbox import Pool, Sandbox
from gridmanager_sandbox.install import CURRENT

TUNED = {
    "GRIDMANAGER_MAX_PENDING_REQUESTS": 1000,
    "GRIDMANAGER_MAX_SUBMITTED_JOBS_PER_RESOURCE": 10_000,  # As our submit.max_jobs.
    "GRIDMANAGER_CONTACT_SCHEDD_DELAY": 1,
    "C_GAHP_CONTACT_SCHEDD_DELAY": 1,
}
# For the tests' sake, a schedd of the sandbox logs each command and never waits for the disk.
AS_SHIPPED = {"SCHEDD_DEBUG": "", "CONDOR_FSYNC": "true"}
NO_STOCK = "GRIDMANAGER = /bin/true"


class Side:
    """Nothing manages the jobs until `start`. `tuning` is for stock, and `settings` are ours."""

    def __init__(self, box: Sandbox, name: str, tuning: Mapping[str, object], settings: Mapping[str, Any]) -> None:
        self.box = box
        if name == "ours":  # It would inherit these.
            tuning = {key: value for key, value in tuning.items() if not key.startswith("GRIDMANAGER_")}
        self.access = box.pool("access", extra={**AS_SHIPPED, "MAX_JOBS_PER_OWNER": 2_000_000, **tuning}, quick=False)
        self.service = box.service(self.access, {"mode": "manage", **settings}, quick=False) if name == "ours" else None
        if self.service:
            self.service.take_over()
        else:
            self.access.configure(NO_STOCK)

    def start(self) -> None:
        if self.service:
            self.service.start()
        else:
            self.access.unconfigure(NO_STOCK)
            self.access.run("condor_reschedule")

    def poll_every(self, seconds: int) -> None:
        """Nothing but the polls changes its pace."""
        if self.service:
            said = self.service.reload({"resources": [{"match": "*", "poll": {"interval": seconds}}]})
            assert said["event"] == "reloaded", said
        else:
            self.access.configure(f"GRIDMANAGER_JOB_PROBE_INTERVAL = {seconds}")

    def site(self, name: str, tokens: bool = False) -> Pool:
        return self.box.pool(name, extra=AS_SHIPPED, tokens=tokens, quick=False)

    def client(self, owner: str | None = None, token: bool = False) -> Client:
        """With a new folder of its own."""
        owner = owner or self.box.owners[0]
        folder = self.box.workdir(owner)
        return Client(self.access, owner, folder, self.box.token(folder / "token", owner) if token else None)

    def processes(self) -> list[psutil.Process]:
        """Ours include `gridmanager-stock`, whenever the schedd starts it."""
        return (meters.tree(self.service.pid) if self.service else []) + meters.stock_processes(self.access)

    def cpu(self) -> float:
        """Includes all that the local schedd started and that has ended: gridmanagers, and workers for queries."""
        return meters.cpu(self.processes()) + sum(psutil.Process(self.access.pid()).cpu_times()[2:4])

    def memory(self) -> float:
        return meters.pss(self.processes())

    def outages(self) -> int:
        """How often we have reported a site down, or its polls failing."""
        return len(self.service.events(("resource_down", "poll_failed"))) if self.service else 0


@contextlib.contextmanager
def sandboxed(
    name: str, tuning: Mapping[str, object] = {}, settings: Mapping[str, Any] = {}, suite: str = CURRENT
) -> Iterator[Side]:
    with Sandbox(suite) as box:
        side = Side(box, name, tuning, settings)
        yield side
        bugs = side.service.events("internal_error") if side.service else []
        assert not bugs, bugs[0]
