"""One real HTCondor pool on loopback."""

from collections.abc import Mapping
from pathlib import Path

from gridmanager_sandbox.condor_config import access, pool_settings, render
from gridmanager_sandbox.host import LOOPBACK, owners, reserve_port, wait_for, write_public
from gridmanager_sandbox.install import Installation
from gridmanager_sandbox.keeper import Keeper
from gridmanager_sandbox.schedd import Login, Schedd

__all__ = ["Pool", "owners", "wait_for"]


class Pool(Schedd):
    """A collector and a schedd, and with `slots` a negotiator and a startd too.

    There is no condor_master, so a daemon that is killed stays dead. Outside a `sandbox` folder, only `stop` ends them.
    A `packaged` pool has a shared port, and the security settings that HTCondor's packages come with.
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
        packaged: bool = False,
    ) -> None:
        self._port = reserve_port()
        host = "localhost" if packaged else LOOPBACK  # TLS needs the name that is in the certificate.
        address = f"{host}:{self._port.getsockname()[1]}"
        super().__init__(installation, folder, name, address, Keeper(sandbox), login, packaged)
        self.slots = slots
        self.schedds: list[Schedd] = [self]
        self._aliases: list[str] = []
        settings = pool_settings(installation, folder, self.name, address, slots, quick)
        write_public(self.config, render(settings) + access(installation, packaged) + render(extra))

    def start(self) -> None:
        if self._shared_port:
            self.revive("shared_port")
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

    def add_named_schedd(self, name: str) -> Schedd:
        """Starts one more schedd as a factory's host does: from this very configuration file, with `-local-name`."""
        schedd = _NamedSchedd(self, name)
        self.configure(render({f"{name}.{key}": value for key, value in schedd.own_settings.items()}))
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

    def _configured_alike(self) -> list[Schedd]:
        return [schedd for schedd in self.schedds if schedd.config == self.config]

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


class _FurtherSchedd(Schedd):
    def __init__(self, pool: Pool, name: str) -> None:
        folder = pool.folder / f"schedd-{name}"
        super().__init__(pool.installation, folder, name, pool.address, pool._keeper, pool._login, pool._shared_port)
        self.env = {**pool.env, "CONDOR_CONFIG": str(self.config)}
        self._pool = pool

    def _collector_answers(self) -> bool:
        return self._pool.answers("collector")


class _AddedSchedd(_FurtherSchedd):
    def __init__(self, pool: Pool, name: str, extra: Mapping[str, object]) -> None:
        super().__init__(pool, name)
        own = {"LOCAL_DIR": self.folder, "SCHEDD_NAME": self.name, **extra}
        write_public(self.config, f"include : {pool.config}\n{render(own)}")


class _NamedSchedd(_FurtherSchedd):
    def __init__(self, pool: Pool, name: str) -> None:
        super().__init__(pool, name)
        self._local_name = name
        self.config, self.env = pool.config, dict(pool.env)
        self.settings = {"local": {"schedd": self.name}}
        spool = self.folder / "spool"
        self.own_settings = {
            "SCHEDD_NAME": self.name,
            "SCHEDD_LOG": self.folder / "log" / "SchedLog",
            "SPOOL": spool,
            "JOB_QUEUE_LOG": spool / "job_queue.log",
            "HISTORY": spool / "history",
            "SCHEDD_ADDRESS_FILE": self.folder / "run" / "schedd",
            "SCHEDD_SUPER_ADDRESS_FILE": spool / ".schedd_address.super",
            "SCHEDD_DAEMON_AD_FILE": spool / ".schedd_classad",
        }
        for_tools = (
            "SCHEDD_NAME",
            "SCHEDD_ADDRESS_FILE",
            "SCHEDD_SUPER_ADDRESS_FILE",
            "SCHEDD_DAEMON_AD_FILE",
            "HISTORY",
        )
        self._tool_env = {f"_CONDOR_{key}": str(self.own_settings[key]) for key in for_tools}

    def _arguments(self, daemon: str) -> list[str]:
        return [*super()._arguments(daemon), "-local-name", self._local_name]

    def _configured_alike(self) -> list[Schedd]:
        return self._pool._configured_alike()
