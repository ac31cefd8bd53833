"""A temporary folder, and all the pools, services and credentials that live in it."""

import itertools
import os
import re
import stat
import tempfile
from collections.abc import Mapping
from contextlib import ExitStack, closing
from pathlib import Path
from typing import Any, Literal, Self, TypeVar

from gridmanager_sandbox import install
from gridmanager_sandbox.arc import ArcLink, ArcSite
from gridmanager_sandbox.blahp import Blahp
from gridmanager_sandbox.compute_element import BATCH_SYSTEM, ComputeElement, front_settings
from gridmanager_sandbox.host import make_folder, owners, reserve_port, write_secret
from gridmanager_sandbox.issuer_server import IssuerServer
from gridmanager_sandbox.keeper import Keeper
from gridmanager_sandbox.login_node import LoginNode
from gridmanager_sandbox.pool import Pool
from gridmanager_sandbox.reaper import remove_tree
from gridmanager_sandbox.relay import Relay
from gridmanager_sandbox.schedd import Schedd
from gridmanager_sandbox.security import Security
from gridmanager_sandbox.service import Service
from gridmanager_sandbox.slurm import Slurm

# A service's control socket lies two folders down, and a socket's whole path can't exceed 107 bytes.
LONGEST_PARENT = 40
P = TypeVar("P", bound=Pool)


class Sandbox:
    """A context manager. However this process ends, no process of the sandbox is left, and neither is its folder.

    `suite` is the Debian suite whose HTCondor its pools run, unless they name another.
    """

    def __init__(self, suite: str = install.CURRENT) -> None:
        self.installation = install.find(suite)
        self.owners = owners()
        self.pools: list[Pool] = []
        self.services: list[Service] = []
        self._numbers = itertools.count(1)
        self._cleanup = ExitStack()

    def __enter__(self) -> Self:
        with ExitStack() as cleanup:
            self.folder = make_folder(Path(tempfile.mkdtemp(prefix="gridmanager-", dir=_temporary_folder())))
            cleanup.callback(Keeper(self.folder).close)  # It has only the folder to look after, so it goes last.
            cleanup.callback(remove_tree, str(self.folder))
            self.security = Security(self.folder / "security")
            self._cleanup = cleanup.pop_all()
        return self

    def __exit__(self, *exception: object) -> None:
        self._cleanup.close()

    def pool(
        self,
        name: str,
        slots: int = 0,
        extra: Mapping[str, object] = {},
        tokens: bool = False,
        proxies: bool = False,
        stock: bool = True,
        suite: str | None = None,
        quick: bool = True,
    ) -> Pool:
        """A started pool. With `tokens` or `proxies`, its schedd takes nothing else, even for queries.

        `extra` is HTCondor configuration. Without `stock`, condor_gridmanager never runs. Without `quick`, the
        daemons' timers are as shipped. A current pool that sends jobs to an old one needs OLD_PEERS in its `extra`.
        """
        settings = self.security.site_settings(tokens, proxies) if tokens or proxies else {}
        if not stock:
            settings["GRIDMANAGER"] = "/bin/true"
        login = self.security.login(tokens) if tokens or proxies else None
        return self._start(Pool, name, suite, slots, {**settings, **extra}, login=login, quick=quick)

    def ce(
        self,
        name: str,
        slots: int = 0,
        extra: Mapping[str, object] = {},
        suite: str | None = None,
        quick: bool = True,
        blahp: Blahp | None = None,
    ) -> ComputeElement:
        """A site built like an HTCondor-CE. Anyone may read, and writing takes a token or a proxy.

        Its collector and schedd share a port, and its job router feeds a second pool, `batch`, which has the `slots`.
        With a `blahp`, it makes grid jobs for that one's Slurm instead.
        """
        batch = blahp or self.pool(f"{name}-batch", slots, BATCH_SYSTEM, suite=suite, quick=quick)
        settings = {**self.security.server_settings(), **front_settings(name, batch, quick), **extra}
        login = self.security.login(tokens=True)
        ce = self._start(ComputeElement, name, suite, 0, settings, login=login, quick=quick, packaged=True)
        if isinstance(batch, Pool):
            ce.batch = batch
        ce.revive("job_router")
        return ce

    def factory(
        self, name: str, extra: Mapping[str, object] = {}, suite: str | None = None, quick: bool = True
    ) -> Pool:
        """An access point built like a pilot factory's: a shared port, the packaged security, and two `schedds`."""
        pool = self._start(Pool, name, suite, 0, extra, quick=quick, packaged=True)
        pool.add_named_schedd(f"{name}2")
        return pool

    def arc(
        self,
        name: str,
        slots: int = 0,
        info_period: float | None = None,
        quick: bool = True,
        suite: str = install.STABLE,
        batch: Literal["fork", "slurm"] = "fork",
    ) -> ArcSite:
        """A started ARC CE that runs up to `slots` jobs at a time. It takes tokens and proxies.

        The states that it reports are renewed every `info_period` seconds. Without `quick`, its timers and sockets are
        as shipped. The suite `OLDSTABLE` has ARC 6, which takes only tokens that were written for that `site`.
        """
        slurm, issuer = self.slurm(f"{name}-batch") if batch == "slurm" else None, self.security.issuer
        if suite == install.OLDSTABLE:
            issuer = self._cleanup.enter_context(closing(IssuerServer(self.security.host_file))).issuer
        folder, keeper = self._new_folder(name), self._new_keeper()
        site = ArcSite(folder, self.port(), self.security, keeper, slots, info_period, quick, suite, issuer, slurm)
        site.revive()
        return site

    def slurm(self, name: str, cpus: int = 16, accounting: bool = False, settings: Mapping[str, object] = {}) -> Slurm:
        """A started Slurm cluster with one node, which has that many `cpus` whatever the host has. It needs root."""
        ports, for_accounting = (self.port(), self.port()), self.port() if accounting else None
        cluster = Slurm(self._new_folder(name), ports, self._new_keeper(), cpus, for_accounting, settings)
        cluster.revive()
        return cluster

    def blahp(self, cluster: Slurm, cache_for: int | None = 1) -> Blahp:
        """What a pool needs to send jobs to that cluster as to its own host's."""
        return Blahp(self.installation, cluster.folder / "blahp", cluster.bin, cache_for)

    def login_node(self, cluster: Slurm, round_trip: float = 0) -> LoginNode:
        """A started sshd, through which each of the `owners` reaches that cluster as the last of them."""
        folder, keeper = cluster.folder / "login", self._new_keeper()
        node = LoginNode(folder, self.port(), keeper, self.owners, cluster.bin, self.installation)
        self._cleanup.callback(node.link.close)
        node.link.round_trip = round_trip
        node.revive()
        return node

    def _new_keeper(self) -> Keeper:
        return self._cleanup.enter_context(closing(Keeper(self.folder)))

    def _new_folder(self, name: str) -> Path:
        if not re.fullmatch(r"\w[\w.-]*", name, re.ASCII) or (self.folder / name).exists():
            raise install.SandboxError(f"a pool needs a plain name that is new in its sandbox, not {name!r}")
        return self.folder / name

    def _start(
        self, kind: type[P], name: str, suite: str | None, slots: int, extra: Mapping[str, object], **options: Any
    ) -> P:
        folder = self._new_folder(name)
        installation = install.find(suite) if suite else self.installation
        settings = {**self.security.client_settings(), **extra}
        pool = kind(installation, folder, name, slots, settings, sandbox=self.folder, **options)
        pool.env["X509_CERT_DIR"] = str(self.security.ca_dir)
        self._cleanup.callback(pool.stop)
        self.pools.append(pool)
        pool.start()
        return pool

    def service(self, pool: Schedd, settings: Mapping[str, Any] = {}, quick: bool = True) -> Service:
        """A service that is not started yet. Without `quick`, the intervals and log level are the product's own."""
        service = Service(pool, self.folder / f"service-{next(self._numbers)}", settings, self._new_keeper(), quick)
        self.services.append(service)
        return service

    def relay(self, pool: Pool, schedd: Schedd | None = None, round_trip: float = 0) -> Relay:
        """A relay in front of the pool's own schedd, or of one that was added to it."""
        relay = Relay(pool, schedd or pool, f"relay-{next(self._numbers)}", round_trip)
        self._cleanup.callback(relay.close)
        pool.add_alias(relay.name, relay.sinful)
        return relay

    def arc_link(self, site: ArcSite, round_trip: float = 0) -> ArcLink:
        """A link in front of an ARC CE."""
        link = ArcLink(site, round_trip)
        self._cleanup.callback(link.close)
        return link

    def workdir(self, owner: str) -> Path:
        return make_folder(self.folder / f"{owner}-{next(self._numbers)}", owner)

    def port(self) -> int:
        """A loopback port that stays free for a server that sets SO_REUSEADDR, and refuses connections until then."""
        return int(self._cleanup.enter_context(reserve_port()).getsockname()[1])

    def token(
        self, path: Path, owner: str, subject: str | None = None, lifetime: float = 3600, site: ArcSite | None = None
    ) -> Path:
        """Writes a SciToken in place. Sites map it to the account `subject`, by default the owner's, or refuse it."""
        return write_secret(path, (site or self.security).issuer.token(subject or owner, lifetime), owner)

    def proxy(self, path: Path, owner: str, lifetime: float = 12 * 3600, subject: str | None = None) -> Path:
        """Writes an X.509 proxy in place. It is mapped as a token is."""
        return write_secret(path, self.security.authority.proxy(subject or owner, lifetime), owner)


def _temporary_folder() -> Path:
    """TMPDIR, if its path is short, needs no quoting, and is open to the accounts that run jobs."""
    folder = Path(tempfile.gettempdir()).resolve()
    reachable = os.geteuid() != 0 or all(part.stat().st_mode & stat.S_IXOTH for part in (folder, *folder.parents))
    plain = re.fullmatch(r"[\w/.-]+", str(folder), re.ASCII) and len(str(folder)) <= LONGEST_PARENT
    return folder if reachable and plain else Path("/tmp")
