"""Finds HTCondor's daemons, or unpacks Debian's build of them into a cache folder."""

import fcntl
import os
import re
import shutil
import subprocess
import sys
import sysconfig
import tempfile
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from functools import cache, cached_property
from pathlib import Path

OLDSTABLE = "bookworm"  # It has ARC 6, and no HTCondor.
STABLE = "trixie"  # The first Debian release that packages the daemons.
CURRENT = "forky"  # Debian's testing suite, which follows HTCondor's releases.
PROGRAMS = ["bin/condor_*", "sbin/condor_*", "libexec/condor/condor_*", "sbin/arc_gahp"]
KEYRING = "/usr/share/keyrings/debian-archive-keyring.gpg"
HOW_TO_INSTALL = "Install HTCondor (https://htcondor.org/downloads) so that condor_master is on PATH."


class SandboxError(Exception):
    """A pool could not be had. The text says why."""


@dataclass(frozen=True)
class Installation:
    """`release` is HTCondor's RELEASE_DIR: the folder that holds `bin` and `sbin`."""

    release: Path

    @cached_property
    def version(self) -> tuple[int, ...]:
        said = _run("env", "CONDOR_CONFIG=ONLY_ENV", self.program("condor_version"))
        return tuple(map(int, said.split()[1].split(".")))

    @property
    def binds_channels(self) -> bool:
        """Whether FS authentication is tied to the connection, as current clients demand by default."""
        first = {(24, 0): (24, 0, 22), (24, 12): (24, 12, 22), (25, 0): (25, 0, 12)}
        return self.version >= first.get((self.version[0], self.version[1]), (25, 11, 1))

    @property
    def libexec(self) -> Path:
        shared = self.release / "libexec" / "condor"
        return shared if shared.is_dir() else self.release / "libexec"

    def program(self, name: str) -> Path:
        places = (self.release / "bin" / name, self.libexec / name)
        return next(filter(Path.exists, places), self.release / "sbin" / name)


@cache
def find(suite: str) -> Installation:
    """That Debian suite's HTCondor. An installed one stands in for the stable suite's, and for any without Debian."""
    master = shutil.which("condor_master", path=os.environ.get("PATH", "") + ":/usr/sbin")
    if master and (suite == STABLE or not Path(KEYRING).exists()):
        return Installation(Path(master).resolve().parent.parent)
    return Installation(unpacked(suite, suite, "condor", PROGRAMS, HOW_TO_INSTALL))


def unpacked(
    name: str,
    suite: str,
    package: str,
    programs: list[str],
    otherwise: str,
    companions: Sequence[str] = (),
    adapt: Callable[[Path], None] = lambda usr: None,
) -> Path:
    """The `usr` folder of a cached private copy of a Debian package and the libraries that it depends on.

    It needs no root and runs no package's scripts. `programs` are patterns for the files to relink. `otherwise` is the
    advice to give on failure. `companions` are further packages, and `adapt` changes the fresh copy.
    """
    root = _cache_folder() / name
    complete, relinked = root / "complete", " ".join(programs)
    with root.with_suffix(".lock").open("w") as lock:
        fcntl.flock(lock, fcntl.LOCK_EX)
        if not complete.exists() or complete.read_text() != relinked:
            try:
                if not complete.exists():
                    _unpack(root, suite, [package, *companions])
                    adapt(root / "usr")
                _relink(root / "usr", programs)
            except SandboxError as error:
                raise SandboxError(f"{package} is not installed, and {error}\n{otherwise}") from None
            complete.write_text(relinked)
    return root / "usr"


def _cache_folder() -> Path:
    # Jobs run as other accounts under root, and those can't enter root's home.
    home = Path(os.environ.get("XDG_CACHE_HOME") or Path.home() / ".cache")
    folder = (Path("/var/cache") if os.geteuid() == 0 else home) / "gridmanager-sandbox"
    folder.mkdir(parents=True, exist_ok=True)
    folder.chmod(0o755)
    return folder


def _run(*command: str | Path, cwd: Path | None = None) -> str:
    done = subprocess.run(command, cwd=cwd, capture_output=True, text=True, umask=0o022, check=False)
    if done.returncode:
        raise SandboxError(f"{command[0]} failed: {done.stderr.strip()}")
    return done.stdout


def _mirror() -> str:
    if shutil.which("apt-get") and Path(KEYRING).exists():
        sources = _run("apt-get", "--print-uris", "update")
        for uri, suite in re.findall(r"^'(\S+)/dists/([a-z]+)/InRelease'", sources, re.MULTILINE):
            if suite in ("bullseye", "bookworm", "trixie", "stable", "oldstable") and uri.endswith("/debian"):
                return str(uri)
    raise SandboxError("this machine has no Debian mirror to fetch it from.")


def _unpack(root: Path, suite: str, packages: list[str]) -> None:
    mirror = _mirror()
    print(f"Unpacking Debian {suite}'s package {packages[0]} into {root}", file=sys.stderr)
    shutil.rmtree(root, ignore_errors=True)
    root.mkdir()
    with tempfile.TemporaryDirectory() as scratch:
        apt = Path(scratch)
        for folder in ("lists/partial", "cache/archives/partial", "debs"):
            (apt / folder).mkdir(parents=True)
        (apt / "status").touch()
        (apt / "sources.list").write_text(f"deb [signed-by={KEYRING}] {mirror} {suite} main\n")
        options = {
            "Dir::Etc::sourcelist": apt / "sources.list",
            "Dir::Etc::sourceparts": "-",
            "Dir::State::lists": apt / "lists",
            "Dir::State::status": apt / "status",
            "Dir::Cache": apt / "cache",
            "Debug::NoLocking": "1",
        }
        flags = [f"-o{name}={value}" for name, value in options.items()]
        apt_get = ["apt-get", *flags]
        _run(*apt_get, "update")
        needs = _run("env", "LC_ALL=C", "apt-cache", *flags, "depends", *packages)
        libraries = ["libc6", *re.findall(r"^ +(?:Pre)?Depends: (lib(?!\S*-(?:perl|dev)$)\S+)$", needs, re.MULTILINE)]
        plan = _run(*apt_get, "-s", "--no-install-recommends", "install", *libraries)
        _run(*apt_get, "download", *packages, *re.findall(r"^Inst (\S+)", plan, re.MULTILINE), cwd=apt / "debs")
        for archive in (apt / "debs").iterdir():
            _run("dpkg-deb", "-x", archive, root)
    if suite == OLDSTABLE:  # The last one to keep some libraries outside /usr.
        _run("cp", "-a", root / "lib", root / "usr")


def _relink(usr: Path, programs: list[str]) -> None:
    """Points the programs at the unpacked loader and libraries, which are newer than the host's."""
    patchelf = shutil.which("patchelf", path=f"{sysconfig.get_path('scripts')}:{os.environ.get('PATH', '')}")
    if not patchelf:
        raise SandboxError("an unpacked copy needs patchelf, which comes with gridmanager's extra `demo`.")
    loader = next(usr.glob("lib/*-linux-gnu/ld-linux*"))
    rpath = f"{usr / 'lib'}:{loader.parent}:{loader.parent / 'systemd'}"
    for pattern in programs:
        for program in usr.glob(pattern):
            content = program.read_bytes() if program.is_file() and not program.is_symlink() else b""
            if content.startswith(b"\x7fELF") and rpath.encode() not in content:
                _run(patchelf, "--set-interpreter", loader, program)
                _run(patchelf, "--force-rpath", "--set-rpath", rpath, program)
