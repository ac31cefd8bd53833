"""Puts jobs in flight straight into both queues, as their manager would have left them."""

import time
from collections import defaultdict
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from pathlib import Path

from benchmarks import meters
from benchmarks.client import Client
from benchmarks.sides import Side
from gridmanager_sandbox import Schedd


@dataclass
class Cluster:
    """Jobs that have the same proc ids here and at their site."""

    site: Schedd
    count: int
    description: Mapping[str, str] = field(default_factory=dict)
    at_site: Mapping[str, str] = field(default_factory=dict)
    local: int = 0
    remote: int = 0

    def local_ids(self, procs: Sequence[int]) -> list[str]:
        return [f"{self.local}.{proc}" for proc in procs]

    def remote_ids(self, procs: Sequence[int]) -> list[str]:
        return [f"{self.remote}.{proc}" for proc in procs]


def submit_here(side: Side, client: Client, cluster: Cluster) -> None:
    """The copies are to be the cluster `remote`. Stock gets no GridJobStatus, and sets it as it takes each job on."""
    resource = cluster.site.resource
    description = {
        "universe": "grid",
        "grid_resource": resource,
        "executable": "/bin/true",
        "skip_filechecks": "true",
        "MY.GridJobId": f'"{resource} {cluster.remote}.$(Process)"',
        "MY.Managed": '"External"',
        **({"MY.GridJobStatus": '"IDLE"'} if side.service else {}),
    }
    cluster.local = client.submit(side.access, description | dict(cluster.description), cluster.count)


def global_ids(side: Side, client: Client) -> dict[int, list[str]]:
    """Of each local cluster's jobs, in order."""
    found = defaultdict(list)
    for cluster, _, name in sorted(client.query(side.access, "true", ["ClusterId", "ProcId", "GlobalJobId"])):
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


def seed(side: Side, client: Client, clusters: Sequence[Cluster]) -> None:
    """One cluster for each of some empty sites."""
    for cluster in clusters:
        cluster.remote = 1
        submit_here(side, client, cluster)
    names = global_ids(side, client)
    for cluster in clusters:
        submit_there(side, client, cluster, names[cluster.local])


def give_log(side: Side, client: Client, jobs: list[str], log: Path) -> None:
    """Afterwards, so that the schedd need not write an event for each submission."""
    client.edit(side.access, jobs, {"UserLog": f'"{log}"'})


def wait_until_known(side: Side, client: Client, jobs: int) -> None:
    def known() -> bool:
        if side.service:
            return sum(row["idle"] + row["running"] for row in side.service.status()["resources"]) == jobs
        return not client.has(side.access, "GridJobStatus =?= undefined")

    meters.seconds_until(known, time.monotonic(), "every job to be known")
