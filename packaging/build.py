"""Builds the wheel, the .deb and the .rpm. Both system packages hold the same tree of files."""

import gzip
import os
import platform
import re
import shutil
import subprocess
import sys
import tempfile
import tomllib
from pathlib import Path
from string import Template

import click

from gridmanager import __version__
from gridmanager.cli import shipped_files
from gridmanager.cli.main import gridmanager
from gridmanager.settings.loader import DEFAULT_FILE
from gridmanager_sandbox.install import STABLE, SandboxError, unpacked

HERE = Path(__file__).resolve().parent
CHECKOUT = HERE.parent
PROJECT = tomllib.loads((CHECKOUT / "pyproject.toml").read_text())["project"]
HOME = Path("/opt/gridmanager")
RUNTIME = HOME / "runtime"
GLIBC = 34  # EL9 has 2.34.
DEBIAN_PYTHONS = (11, 12, 13)  # Debian 12, Ubuntu 24.04 and Debian 13.
EL9_PYTHONS = (11, 12)
RPM_PACKAGES = ("rpm", "rpm-common")
PIP = (sys.executable, "-m", "pip", "--quiet", "--disable-pip-version-check")


class Filled(Template):
    delimiter = "@@"  # The templates have shell variables of their own.


def run(*command: str | Path) -> None:
    if not shutil.which(command[0]):
        raise click.ClickException(f"{command[0]} is needed, and is not installed.")
    done = subprocess.run(command, capture_output=True, text=True, check=False)
    if done.returncode:
        raise click.ClickException(f"{' '.join(map(str, command))} failed:\n{done.stdout}{done.stderr}")


def rpmbuild(work: Path) -> list[str | Path]:
    """The installed program, or else an unpacked copy of Debian's, whose settings are split over two packages."""
    if shutil.which("rpmbuild"):
        return ["rpmbuild"]
    try:
        programs, common = (unpacked(each, STABLE, each, ["bin/rpm*"], "Install rpmbuild.") for each in RPM_PACKAGES)
    except SandboxError as error:
        raise click.ClickException(str(error)) from None
    for usr in (programs, common):
        shutil.copytree(usr / "lib" / "rpm", work / "settings", symlinks=True, dirs_exist_ok=True)
    return ["env", f"RPM_CONFIGDIR={work / 'settings'}", programs / "bin" / "rpmbuild"]


def inside(tree: Path, place: Path | str) -> Path:
    return tree / Path(place).relative_to("/")


def put(tree: Path, place: Path | str, text: str, mode: int = 0o644) -> None:
    shipped_files.write(inside(tree, place), text)
    inside(tree, place).chmod(mode)


def link(tree: Path, place: Path | str, target: Path | str) -> None:
    inside(tree, place).parent.mkdir(parents=True, exist_ok=True)
    inside(tree, place).symlink_to(target)


def remove(path: Path) -> None:
    shutil.rmtree(path) if path.is_dir() else path.unlink()


def install_libraries(folder: Path, wheel: Path, minors: tuple[int, ...]) -> None:
    """One folder serves several Pythons, since a compiled module has its Python's version in its name."""
    wanted = PROJECT["dependencies"]
    systems = ["manylinux2014", *(f"manylinux_2_{minor}" for minor in range(GLIBC, 16, -1))]
    platforms = [f"--platform={system}_{platform.machine()}" for system in systems]
    locked = ["--constraint", str(CHECKOUT / "requirements.lock"), "--only-binary=:all:", *platforms]
    for minor in minors:
        with tempfile.TemporaryDirectory() as one:
            run(*PIP, "install", "--no-compile", "--target", one, f"--python-version=3.{minor}", *locked, *wanted)
            shutil.copytree(one, folder, dirs_exist_ok=True)
    run(*PIP, "install", "--no-compile", "--no-deps", "--upgrade", "--target", folder, wheel)
    for pattern in ("bin", "gridmanager-*/direct_url.json", "gridmanager_sandbox"):
        for path in list(folder.glob(pattern)):
            remove(path)


def lay_out(tree: Path, wheel: Path, minors: tuple[int, ...]) -> None:
    """A virtual environment that still lacks its Python, and the files that the system looks for elsewhere."""
    oldest = f"python3.{minors[0]}"
    install_libraries(inside(tree, RUNTIME / "lib" / oldest / "site-packages"), wheel, minors)
    for minor in minors[1:]:
        link(tree, RUNTIME / "lib" / f"python3.{minor}", oldest)
    put(tree, RUNTIME / "pyvenv.cfg", "home = /usr/bin\ninclude-system-site-packages = false\n")
    for name, entry in PROJECT["scripts"].items():
        module, _, function = entry.partition(":")
        launcher = fill("launcher", python=RUNTIME / "bin" / "python", module=module, function=function)
        put(tree, HOME / ("bin" if name == "gridmanager" else "libexec") / name, launcher, 0o755)
    put(tree, HOME / "libexec" / "stand-in", (HERE / "stand-in.sh").read_text(), 0o755)
    link(tree, "/usr/bin/gridmanager", shipped_files.USUAL_PROGRAM)
    units, share = Path("/usr/lib/systemd/system"), Path("/usr/share")
    for file in shipped_files.catalogue(gridmanager, shipped_files.USUAL_PROGRAM, units, share):
        put(tree, file.place, file.text)
    for page in list(inside(tree, share / "man").glob("*/*.1")):
        page.with_name(f"{page.name}.gz").write_bytes(gzip.compress(page.read_bytes(), mtime=0))
        page.unlink()
    manual = inside(tree, share / "doc" / "gridmanager")
    shutil.copytree(CHECKOUT / "docs", manual / "docs")
    shutil.copy(CHECKOUT / "CHANGELOG.md", manual)
    shutil.copy(CHECKOUT / "README.md", manual)
    for path in tree.rglob("*"):
        if not path.is_symlink():
            path.chmod(0o755 if path.stat().st_mode & 0o100 else 0o644)  # Whatever modes the checkout has.


def fill(template: str, **values: object) -> str:
    common = {"version": __version__, "summary": PROJECT["description"], "glibc": f"2.{GLIBC}"}
    common |= {"functions": (HERE / "functions.sh").read_text(), "description": (HERE / "description").read_text()}
    return Filled((HERE / template).read_text()).substitute(common, **values)


def build_deb(tree: Path, wheel: Path, release: int, out: Path) -> None:
    link(tree, RUNTIME / "bin" / "python", "/usr/bin/python3")
    lay_out(tree, wheel, DEBIAN_PYTHONS)
    inside(tree, "/usr/share/zsh/site-functions").rename(inside(tree, "/usr/share/zsh/vendor-completions"))
    files = sorted(str(path.relative_to(tree)) for path in tree.rglob("*") if path.is_file() and not path.is_symlink())
    control = fill(
        "deb/control",
        release=release,
        architecture={"x86_64": "amd64", "aarch64": "arm64"}[platform.machine()],
        size=sum((tree / each).stat().st_size for each in files) // 1024,
        oldest=f"3.{DEBIAN_PYTHONS[0]}",
        too_new=f"3.{DEBIAN_PYTHONS[-1] + 1}",
        description=re.sub(r"(?m)^(?=.)", " ", (HERE / "description").read_text().strip()),
    )
    put(tree, "/DEBIAN/control", control)
    put(tree, "/DEBIAN/conffiles", f"{DEFAULT_FILE}\n")
    for script in ("postinst", "prerm", "postrm"):
        put(tree, f"/DEBIAN/{script}", fill(f"deb/{script}"), 0o755)
    run("dpkg-deb", "--root-owner-group", "-Zgzip", "-z6", "--build", tree, out)


def build_rpm(tree: Path, wheel: Path, release: int, out: Path) -> None:
    pythons = [f"python3.{minor}" for minor in reversed(EL9_PYTHONS)]
    put(tree, RUNTIME / "bin" / "python", fill("python.sh", pythons=" ".join(pythons)), 0o755)
    lay_out(tree, wheel, EL9_PYTHONS)
    spec = tree.with_suffix(".spec")
    functions = (HERE / "functions.sh").read_text().replace("%", "%%")
    python = f"({' or '.join(pythons)})"
    spec.write_text(fill("rpm.spec", release=release, tree=tree, python=python, functions=functions))
    work = tree.with_suffix(".work")
    macros = {"_topdir": work, "_tmppath": work, "_dbpath": work / "database", "_rpmdir": out}
    defined = [f"--define={name} {value}" for name, value in macros.items()]
    run(*rpmbuild(work), "-bb", *defined, spec)


@click.command(help=__doc__)
@click.option("--release", default=1, help="The system packages' number within this version.")
@click.option("--out", type=click.Path(path_type=Path), default=CHECKOUT / "dist", help="Where they go.")
def main(release: int, out: Path) -> None:
    os.umask(0o022)
    with tempfile.TemporaryDirectory() as folder:
        scratch = Path(folder)
        built = scratch / "built"
        run(*PIP, "wheel", "--no-deps", "--no-build-isolation", "--wheel-dir", built, CHECKOUT)
        (wheel,) = built.iterdir()
        build_deb(scratch / "deb", wheel, release, built)
        build_rpm(scratch / "rpm", wheel, release, built)
        out.mkdir(parents=True, exist_ok=True)
        for package in sorted(built.iterdir()):
            for earlier in out.glob(f"gridmanager*{package.suffix}"):
                earlier.unlink()  # The install commands name them with a glob.
            print(shutil.move(package, out))


if __name__ == "__main__":
    main()
