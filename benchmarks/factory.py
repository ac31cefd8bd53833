"""A factory's sites, owners and tokens, with jobs in flight."""

import contextlib
from collections import Counter
from collections.abc import Callable, Sequence
from concurrent.futures import ThreadPoolExecutor
from typing import Self

import psutil

from benchmarks import seeding
from benchmarks.client import CallError, Client
from benchmarks.seeding import Cluster
from benchmarks.sides import AS_SHIPPED, Side

LARGEST_SITE = 0.2  # Its share of the jobs.
OWNERS = 2
WALKING = 0.5  # Seconds of the schedd's CPU over which a walk is measured.


class Factory:
    """A context manager. Each site demands SciTokens, and has the jobs of two owners, each with a token file."""

    def __init__(self, side: Side, sites: int) -> None:
        assert side.service
        self.side, self.service, self.jobs = side, side.service, 0
        pool = side.box.pool("site0", extra={**AS_SHIPPED, "SCHEDD_DEBUG": "D_COMMAND"}, tokens=True, quick=False)
        with ThreadPoolExecutor(4) as threads:
            others = threads.map(lambda number: pool.add_schedd(f"site{number}", AS_SHIPPED), range(1, sites))
            self.sites = [pool, *others]
        self._cleanup = contextlib.ExitStack()
        owners = (side.box.owners * OWNERS)[:OWNERS]
        self._clients = [self._cleanup.enter_context(side.client(owner, token=True)) for owner in owners]
        self.client = self._clients[0]
        self.logs = [client.folder / "jobs.log" for client in self._clients]
        self._resources = [
            (site, str(side.box.token(client.folder / site.name, client.owner, lifetime=86400)))
            for site in self.sites
            for client in self._clients
        ]
        self._owners = {token: self._clients[place % OWNERS] for place, (_, token) in enumerate(self._resources)}
        self._made: Counter[str] = Counter()

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *exception: object) -> None:
        self._cleanup.close()

    def owner_of(self, cluster: Cluster) -> Client:
        return self._owners[cluster.description["scitokens_file"]]

    def on_each(self, clusters: Sequence[Cluster], act: Callable[[Client, Cluster], None]) -> None:
        """Each owner goes through its own clusters, while the other does."""

        def go_through(client: Client) -> None:
            for cluster in clusters:
                if self.owner_of(cluster) is client:
                    act(client, cluster)

        with ThreadPoolExecutor(OWNERS) as threads:
            list(threads.map(go_through, self._clients))

    def grow_to(self, jobs: int) -> list[Cluster]:
        """Adds a cluster of idle jobs for each resource."""
        largest = round((jobs - self.jobs) * LARGEST_SITE / OWNERS)
        each, rest = divmod(jobs - self.jobs - OWNERS * largest, len(self._resources) - OWNERS)
        clusters = []
        for place, (site, token) in enumerate(self._resources):
            count = largest if place < OWNERS else each + (place - OWNERS < rest)
            self._made[site.name] += 1
            clusters.append(Cluster(site, count, {"scitokens_file": token}, remote=self._made[site.name]))
        self.on_each(clusters, lambda client, cluster: seeding.submit_here(self.side, client, cluster))
        names = seeding.global_ids(self.side, self.client)

        def copy(site: int) -> None:
            """A site's owners go in order, so that the clusters get the ids that were foreseen."""
            for cluster in clusters[site * OWNERS : (site + 1) * OWNERS]:
                seeding.submit_there(self.side, self.owner_of(cluster), cluster, names[cluster.local])

        with ThreadPoolExecutor(2 * OWNERS) as threads:
            list(threads.map(copy, range(len(self.sites))))
        self.jobs = jobs
        return clusters

    def walk(self) -> float:
        """The local schedd's CPU for one edit whose constraint it must try on every job, and that matches none."""
        schedd = psutil.Process(self.side.access.pid())
        before, walks = sum(schedd.cpu_times()[:2]), 0
        while (used := sum(schedd.cpu_times()[:2]) - before) < WALKING:
            with contextlib.suppress(CallError):  # Matching none counts as a failure.
                self.client.edit(self.side.access, "Marker =?= 2", {"Marker": "1"})
            walks += 1
        return used / walks
