"""Slurm's accounting for a cluster of the sandbox: slurmdbd, and a MariaDB that only root can reach."""

import socket
from functools import cache
from pathlib import Path

from gridmanager_sandbox.host import LOOPBACK, make_folder, write_secret
from gridmanager_sandbox.install import STABLE, unpacked

PACKAGES = ("slurmdbd", "slurm-wlm-basic-plugins", "slurm-wlm-mysql-plugin", "mariadb-server-core")


@cache
def find() -> Path:
    programs = ["sbin/slurmdbd", "sbin/mariadbd"]
    return unpacked("slurmdbd", STABLE, PACKAGES[0], programs, "Slurm needs a Debian host.", PACKAGES[1:], _link)


def _link(usr: Path) -> None:
    (usr / "lib" / "libslurmfull.so").symlink_to(next(usr.glob("lib/*-linux-gnu/slurm-wlm/libslurmfull.so")))


class Accounting:
    """The commands that start its two `daemons`, and the `settings` for slurm.conf. `folder` is the cluster's."""

    def __init__(self, folder: Path, port: int) -> None:
        usr, data, self._port = find(), make_folder(folder / "database", mode=0o700), port
        make_folder(data / "slurm_acct_db")  # slurmdbd would create it, but its client library then fails every query.
        self._socket, munge = data / "socket", folder / "munge" / "socket"
        self.settings: list[tuple[str, object]] = [
            ("AccountingStorageType", "accounting_storage/slurmdbd"),
            ("AccountingStorageHost", LOOPBACK),
            ("AccountingStoragePort", port),
            ("AccountingStoragePass", munge),
            ("JobAcctGatherType", "jobacct_gather/linux"),
        ]
        own = {
            "AuthInfo": f"socket={munge}",
            "PluginDir": next(usr.glob("lib/*-linux-gnu/slurm-wlm")),
            "SlurmUser": "root",
            "DbdHost": "localhost",
            "DbdAddr": LOOPBACK,
            "DbdPort": port,
            "CommunicationParameters": "NoInAddrAny",
            "PidFile": folder / "slurmdbd.pid",
            "StorageType": "accounting_storage/mysql",
            "StorageHost": "localhost",
            "StorageUser": "root",
        }
        write_secret(folder / "slurmdbd.conf", "".join(f"{name}={to}\n" for name, to in own.items()).encode(), "root")
        options = "skip-networking skip-grant-tables user=root innodb-flush-log-at-trx-commit=0 innodb-log-file-size=8M"
        options += (
            f" innodb-file-per-table=0 debug-no-sync basedir={usr} datadir={data} socket={self._socket} tmpdir={data}"
        )
        self.daemons = {
            "mariadbd": [f"{usr}/sbin/mariadbd", "--no-defaults", *(f"--{each}" for each in options.split())],
            "slurmdbd": ["env", f"MYSQL_UNIX_PORT={self._socket}", f"{usr}/sbin/slurmdbd", "-D"],
        }

    def listens(self, daemon: str) -> bool:
        with socket.socket(socket.AF_UNIX if daemon == "mariadbd" else socket.AF_INET) as probe:
            return probe.connect_ex(str(self._socket) if daemon == "mariadbd" else (LOOPBACK, self._port)) == 0
