"""One real HTCondor pool on loopback."""

from collections.abc import Mapping
from pathlib import Path

from gridmanager.sandbox.condor_config import pool_settings, render
from gridmanager.sandbox.host import LOOPBACK, owners, reserve_port, wait_for, write_public
from gridmanager.sandbox.install import Installation
from gridmanager.sandbox.keeper import Keeper
from gridmanager.sandbox.schedd import Login, Schedd

__all__ = ["Pool", "owners", "wait_for"]


class Pool(Schedd):
    """A collector and a schedd, and with `slots` a negotiator and a startd too.

    There is no condor_master, so a daemon that is killed stays dead. Outside a `sandbox` folder, only `stop` ends them.
    """

    def __init__(
        self,
        installation: Installation,
        folder: Path,
        name: str,
        slots: int = 0,
        extra: Mapping[str, object] = {},
        *,
        sandbox: Path | None = None,
        login: Login | None = None,
        quick: bool = True,
    ) -> None:
        self._port = reserve_port()
        address = f"{LOOPBACK}:{self._port.getsockname()[1]}"
        super().__init__(installation, folder, name, address, Keeper(sandbox), login)
        self.slots = slots
        self.schedds: list[Schedd] = [self]
        self._aliases: list[str] = []
        settings = pool_settings(installation, folder, self.name, address, slots, quick)
        write_public(self.config, render(settings) + render(extra))

    def start(self) -> None:
        self.revive("collector")
        for daemon in ("startd", "negotiator") if self.slots else ():
            self._launch(daemon)
        self.revive("schedd")

    def stop(self) -> None:
        """Kills the daemons and all that they ever started."""
        self._keeper.close()
        self._port.close()
        for schedd in self.schedds:
            schedd._ports.close()

    def add_schedd(self, name: str, extra: Mapping[str, object] = {}) -> Schedd:
        """Starts one more schedd, a single process, with this pool's collector, slots and configuration."""
        schedd = _AddedSchedd(self, name, extra)
        self.schedds.append(schedd)
        schedd.revive()
        return schedd

    def add_alias(self, name: str, sinful: str) -> None:
        """Lists a schedd called `name` at another address, for as long as the pool lasts."""
        version, platform = (self.folder / "run" / "schedd").read_text().splitlines()[1:3]
        ad = {
            "MyType": "Scheduler",
            "Name": name,
            "Machine": "localhost",
            "MyAddress": sinful,
            "ScheddIpAddr": sinful,
            "CondorVersion": version,
            "CondorPlatform": platform,
        }
        self._aliases.append(render({key: f'"{value}"' for key, value in ad.items()}) + "ClassAdLifetime = 31536000\n")
        self._advertise(self._aliases[-1])
        wait_for(lambda: name in self.run("condor_status", "-schedd", "-af", "Name").split(), f"{name} to be listed")

    def revive(self, daemon: str = "schedd") -> None:
        super().revive(daemon)
        if daemon == "collector":
            self._refill_collector()

    def _refill_collector(self) -> None:
        for ad in self._aliases:
            self._advertise(ad)
        wait_for(self._nudge_unlisted, f"the schedds to return to the collector of {self.name}")

    def _nudge_unlisted(self) -> bool:
        """Says whether all are listed. One nudge is too few: the first update only finds that its session is gone."""
        listed = self.run("condor_status", "-schedd", "-af", "Name", check=False).split()
        unlisted = [schedd for schedd in self.schedds if schedd.answers() and schedd.name not in listed]
        for schedd in unlisted:
            schedd.run("condor_reschedule", check=False)
        return not unlisted

    def _advertise(self, ad: str) -> None:
        self.run("condor_advertise", "UPDATE_SCHEDD_AD", "-", stdin=ad)


class _AddedSchedd(Schedd):
    def __init__(self, pool: Pool, name: str, extra: Mapping[str, object]) -> None:
        super().__init__(
            pool.installation, pool.folder / f"schedd-{name}", name, pool.address, pool._keeper, pool._login
        )
        self._pool = pool
        own = {"LOCAL_DIR": self.folder, "SCHEDD_NAME": self.name, **extra}
        write_public(self.config, f"include : {pool.config}\n{render(own)}")

    def _collector_answers(self) -> bool:
        return self._pool.answers("collector")
