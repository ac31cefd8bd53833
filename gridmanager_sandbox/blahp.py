"""A private copy of HTCondor's blahp, through which the stock gridmanager reaches one Slurm cluster."""

import re
import shutil
from pathlib import Path

from gridmanager_sandbox.condor_config import render
from gridmanager_sandbox.host import LOOPBACK, make_folder, write_program, write_public
from gridmanager_sandbox.install import Installation

HOOK = "slurm_local_submit_attributes.sh"
SHARED_CACHE = "/var/tmp/slurm_cache_{account}"


class Blahp:
    """`settings` are for a pool that sends jobs to the cluster, with either gridmanager. `hook` is the site's.

    `config` is the blah.config that HTCondor ships, with the cluster's `tools`. The blahp goes by its last listing of
    the queue for `cache_for` seconds. Without that it keeps its own minute, and its cache in `SHARED_CACHE`, which
    mixes up the ids of all the clusters that this host has had.
    """

    def __init__(self, installation: Installation, folder: Path, tools: Path, cache_for: int | None) -> None:
        usr, self.folder = installation.release, make_folder(folder)
        self.config, self.hook = make_folder(folder / "etc") / "blah.config", folder / "libexec" / HOOK
        shutil.copytree(usr / "libexec" / "blahp", folder / "libexec", ignore_dangling_symlinks=True)
        if cache_for is not None:
            status, cache = folder / "libexec" / "slurm_status.py", make_folder(folder / "tmp", mode=0o1777)
            private = status.read_text().replace('"/var/tmp"', f'"{cache}"')
            status.write_text(private.replace("cache_timeout = 60", f"cache_timeout = {cache_for}"))
        shipped = (usr.parent / "etc" / "blah.config").read_text()
        write_public(self.config, f"{re.sub('(?m)^slurm_binpath=.*', '', shipped)}\nslurm_binpath={tools}\n")
        loader = next(usr.glob("lib/*-linux-gnu/ld-linux*"), None)
        through = f"{loader} --library-path {usr}/lib:{loader.parent} " if loader else ""
        write_program(make_folder(folder / "bin") / "blahpd", f'exec {through}{usr}/bin/blahpd "$@"')
        (folder / "bin" / "condor_ft-gahp").symlink_to(installation.program("condor_ft-gahp"))
        transfers = {
            "BOSCO_SANDBOX_DIR": "$ENV(HOME)/bosco/sandbox",
            "LOG": "$ENV(HOME)",
            "FT_GAHP_LOG": "$(LOG)/FTGahpLog",
            "NETWORK_INTERFACE": LOOPBACK,
            "NETWORK_HOSTNAME": "localhost",
            **dict.fromkeys(("USE_SHARED_PORT", "ENABLE_URL_TRANSFERS", "BIND_ALL_INTERFACES", "ENABLE_IPV6"), False),
        }
        write_public(folder / "etc" / "condor_config.ft-gahp", render(transfers))
        self.settings: dict[str, object] = {"BATCH_GAHP": folder / "bin" / "blahpd", "BLAHPD_LOCATION": folder}

    def configure(self, lines: str) -> None:
        write_public(self.config, f"{self.config.read_text()}{lines}\n")
