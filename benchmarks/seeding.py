"""Puts jobs in flight straight into both queues, as their manager would have left them."""

import time
from collections import defaultdict
from collections.abc import Mapping, Sequence
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass, field
from pathlib import Path

from benchmarks import meters
from benchmarks.client import CallError, Client
from benchmarks.sides import Side
from gridmanager.core.jobs import CLAIM
from gridmanager_sandbox import SandboxError, Schedd


@dataclass
class Cluster:
    """Jobs that have the same proc ids here and at their site. `via` is their `GridResource`, if not the site's own."""

    site: Schedd
    count: int
    description: Mapping[str, str] = field(default_factory=dict)
    at_site: Mapping[str, str] = field(default_factory=dict)
    local: int = 0
    remote: int = 0
    via: str | None = None

    @property
    def resource(self) -> str:
        return self.via or self.site.resource

    def local_ids(self, procs: Sequence[int]) -> list[str]:
        return [f"{self.local}.{proc}" for proc in procs]

    def remote_ids(self, procs: Sequence[int]) -> list[str]:
        return [f"{self.remote}.{proc}" for proc in procs]


def submit_here(side: Side, client: Client, cluster: Cluster) -> None:
    """The copies are to be the cluster `remote`. Stock gets no GridJobStatus, and sets it as it takes each job on."""
    resource = cluster.resource
    description = {
        "universe": "grid",
        "grid_resource": resource,
        "executable": "/bin/true",
        "skip_filechecks": "true",
        "MY.GridJobId": f'"{resource} {cluster.remote}.$(Process)"',
        **({"MY.Managed": CLAIM, "MY.GridJobStatus": '"IDLE"'} if side.service else {"MY.Managed": '"External"'}),
    }
    cluster.local = client.submit(side.access, description | dict(cluster.description), cluster.count)


def global_ids(side: Side, client: Client, where: str = "true") -> dict[int, list[str]]:
    """Of each local cluster's jobs, in order."""
    found = defaultdict(list)
    for cluster, _, name in sorted(client.query(side.access, where, ["ClusterId", "ProcId", "GlobalJobId"])):
        found[cluster].append(name)
    return found


def submit_there(side: Side, client: Client, cluster: Cluster, names: Sequence[str]) -> None:
    description = {
        "executable": "/bin/true",
        "skip_filechecks": "true",
        "MY.SubmitterId": f'"{side.access.name}"',
        "MY.SubmitterGlobalJobId": '"$(name)"',
        "MY.StageInFinish": "1",
        "MY.LeaveJobInQueue": "JobStatus == 4",
    }
    made = client.submit(cluster.site, description | dict(cluster.at_site), [{"name": name} for name in names])
    assert made == cluster.remote, f"{cluster.site.name} made the cluster {made}, not {cluster.remote}"


def seed(side: Side, client: Client, clusters: Sequence[Cluster], number: int = 1) -> None:
    """One cluster for each of some sites, where it is to get that `number`."""
    for cluster in clusters:
        cluster.remote = number
        submit_here(side, client, cluster)
    names = global_ids(side, client, f"ClusterId >= {clusters[0].local}")
    for cluster in clusters:
        submit_there(side, client, cluster, names[cluster.local])


def multiply(side: Side, client: Client, clusters: Sequence[Cluster], count: int) -> None:
    """Makes seeded clusters of one job that large and claimed, by writing the schedds' job queue logs."""
    names, now = global_ids(side, client), int(time.time())
    here, there = [], {}
    for cluster in clusters:
        schedd, _, made = names[cluster.local][0].split("#")
        name = f'"{schedd}#{cluster.local}.{{proc}}#{made}"'
        copy = {"GridJobId": f'"{cluster.resource} {cluster.remote}.{{proc}}"', "GridJobStatus": '"IDLE"'}
        ours = {"GlobalJobId": name, **copy, "Managed": CLAIM, "LastRemoteStatusUpdate": str(now)}
        here.append((cluster.local, ours))
        its_own = f'"{cluster.site.name}#{cluster.remote}.{{proc}}#{made}"'
        there[cluster.site] = [(cluster.remote, {"GlobalJobId": its_own, "SubmitterGlobalJobId": name})]
        cluster.count = count
    with ThreadPoolExecutor(2) as threads:
        list(threads.map(lambda pair: _add_procs(*pair, count), {side.access: here, **there}.items()))


def _add_procs(schedd: Schedd, clusters: Sequence[tuple[int, Mapping[str, str]]], count: int) -> None:
    schedd.kill()
    with (schedd.folder / "spool" / "job_queue.log").open("a") as log:
        for cluster, values in clusters:
            key, every = f"{cluster}.{{proc}}", {"ProcId": "{proc}", "JobStatus": "1", **values}
            lines = "".join(f"103 {key} {name} {value}\n" for name, value in every.items())
            log.write(lines.format(proc=0))
            log.writelines(f"101 {key} Job Machine\n{lines}".format(proc=proc) for proc in range(1, count))
    while True:  # It may take minutes to read that.
        try:
            return schedd.revive()
        except SandboxError:
            if not schedd.alive():
                raise


def give_log(side: Side, client: Client, jobs: list[str], log: Path) -> None:
    """Afterwards, so that the schedd need not write an event for each submission."""
    client.edit(side.access, jobs, {"UserLog": f'"{log}"'})


def wait_until_known(side: Side, client: Client, jobs: int) -> None:
    def known() -> bool:
        if side.service:
            return sum(row["idle"] + row["running"] for row in side.service.status()["resources"]) == jobs
        try:
            return not client.has(side.access, "GridJobStatus =?= undefined")
        except CallError:  # While many stock gridmanagers start, the schedd can be too busy to answer in time.
            return False

    meters.seconds_until(known, time.monotonic(), "every job to be known")
