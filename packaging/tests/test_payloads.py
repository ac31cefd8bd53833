"""What can be checked without installing: the .rpm as `rpm` sees it, and both packages' files at work."""

import json
import re
import subprocess

import pytest
from container import CHECKOUT, need

from gridmanager import __version__
from gridmanager_sandbox import Sandbox

# The newest symbol versions in EL9's glibc 2.34, its libstdc++ from GCC 11, and its zlib 1.2.11.
EL9_SYMBOLS = {"GLIBC": "2.34", "GLIBCXX": "3.4.29", "CXXABI": "1.3.13", "GCC": "7.0.0", "ZLIB": "1.2.9"}
LIBRARIES_OF = {
    "glibc": "ld-linux-x86-64 ld-linux-aarch64 libc libdl libm libpthread libresolv librt libutil",
    "libgcc": "libgcc_s",
    "libstdc++": "libstdc++",
    "zlib": "libz",
}
EVERY_MODULE = """
import importlib, pkgutil, gridmanager
for module in pkgutil.walk_packages(gridmanager.__path__, "gridmanager."):
    if not module.name.endswith("__main__"):
        print(importlib.import_module(module.name).__file__)
"""


def output(*command, **options):
    done = subprocess.run(command, capture_output=True, text=True, timeout=120, **options)
    assert done.returncode == 0, done.stdout + done.stderr
    return done.stdout


@pytest.fixture(scope="module")
def query(rpm):
    need("rpm", "rpm")
    return lambda *options: output("rpm", "--query", "--package", *options, rpm)


@pytest.fixture(scope="module")
def trees(tmp_path_factory, query, rpm, deb):
    found = {kind: tmp_path_factory.mktemp(kind) for kind in ("rpm", "deb")}
    output("sh", "-c", 'rpm2archive --nocompression - < "$0" | tar -x', rpm, cwd=found["rpm"])
    output("dpkg-deb", "--extract", deb, found["deb"])
    return found


def test_the_rpm_holds_everything_and_root_owns_it(query):
    listing = query("--queryformat", "[%{FILENAMES} %{FILEUSERNAME} %{FILEMODES:perms} %{FILEFLAGS:fflags}|\n]")
    files = {line.split()[0]: line.split()[1:] for line in listing.splitlines()}
    expected = {
        "/usr/bin/gridmanager",
        "/opt/gridmanager/libexec/gridmanager-stock",
        "/usr/share/man/man1/gridmanager-drain.1.gz",
        "/usr/share/bash-completion/completions/gridmanager",
        *(f"/usr/lib/systemd/system/{each.name}" for each in (CHECKOUT / "systemd").iterdir()),
        *(f"/usr/share/gridmanager/{each.name}" for each in (CHECKOUT / "config").iterdir()),
    }
    assert expected - set(files) == set()
    assert files["/etc/gridmanager/gridmanager.yaml"] == ["root", "-rw-r--r--", "cn|"]  # %config(noreplace)
    modes = {(user, mode) for user, mode, _ in files.values()}
    assert modes == {("root", each) for each in ("-rw-r--r--", "-rwxr-xr-x", "drwxr-xr-x", "lrwxrwxrwx")}
    assert [name for name in files if re.search(r"/(gridmanager_sandbox|jwt|patchelf)\b|direct_url", name)] == []
    assert [name for name in files if not name.startswith("/opt/gridmanager") and "gridmanager" not in name] == []


def test_the_rpm_asks_for_el9s_python_and_offers_no_library(query):
    requires = {each for each in query("--requires").splitlines() if not each.startswith(("rpmlib(", "config("))}
    tools = {"/bin/sh", "coreutils", "findutils", "grep", "procps-ng", "sed", "util-linux"}
    assert requires == {"(python3.12 or python3.11)", "bash", "glibc >= 2.34", "libgcc", "libstdc++", "zlib", *tools}
    assert all(re.match(r"(config\()?gridmanager\b", each) for each in query("--provides").splitlines())


@pytest.mark.parametrize(
    ("tag", "last"),
    [
        ("POSTTRANS", "after_install"),
        ("PREUN", 'if [ "$1" -eq 0 ]; then before_removal; fi'),
        ("POSTUN", "after_removal"),
    ],
)
def test_the_rpms_scripts_are_the_functions_that_the_deb_runs(query, tag, last):
    script = query("--queryformat", f"%{{{tag}}}")
    assert script.split() == f"{(CHECKOUT / 'packaging/functions.sh').read_text()} {last}".split()
    output("bash", "--posix", "-n", input=script)


def test_the_rpm_has_each_compiled_module_for_both_pythons(trees):
    old, new = ({each.name.partition(".")[0] for each in trees["rpm"].rglob(f"*.cpython-3{n}-*.so")} for n in (11, 12))
    assert old
    assert old == new


def test_compiling_at_installation_warns_of_nothing(trees, tmp_path):
    """Some libraries have escapes that newer Pythons warn of. `is` with a literal does that in all."""
    (tmp_path / "runtime/lib").mkdir(parents=True)
    (tmp_path / "runtime/lib/library.py").write_text("x = 1\ny = x is 1\n")
    (tmp_path / "runtime/bin").symlink_to(trees["deb"] / "opt/gridmanager/runtime/bin")
    (line,) = re.findall(r".*compileall.*", (CHECKOUT / "packaging/functions.sh").read_text())
    assert output("sh", "-c", f"home={tmp_path}; exec 2>&1; {line}") == ""
    assert list(tmp_path.rglob("library.*.pyc"))


def test_every_library_suits_el9(trees):
    need("readelf", "binutils")
    libraries = [each for each in trees["rpm"].rglob("*.so*") if each.is_file()]
    facts = output("readelf", "--wide", "--dynamic", "--version-info", *libraries)

    def numbers(version):
        return [int(each) for each in version.split(".")]

    outside = set(re.findall(r"\(NEEDED\).*\[(.*)\]", facts)) - {each.name for each in libraries}
    assert {name.partition(".so")[0] for name in outside} <= set(" ".join(LIBRARIES_OF.values()).split())
    needed = set(re.findall(rf"Name: ({'|'.join(EL9_SYMBOLS)})_([\d.]+)", facts))
    assert {"GLIBC", "GLIBCXX"} <= {family for family, _ in needed}
    assert [each for each in needed if numbers(each[1]) > numbers(EL9_SYMBOLS[each[0]])] == []


@pytest.fixture(scope="module")
def pool():
    with Sandbox() as box:
        access_point, site = box.pool("ap"), box.pool("site")
        description = f"universe = grid\ngrid_resource = {site.resource}\nexecutable = /bin/true\nhold = true\nqueue"
        access_point.submit(description, box.owners[0], box.workdir(box.owners[0]))
        yield access_point


@pytest.mark.parametrize("kind", ["rpm", "deb"])
def test_the_unpacked_files_run_on_python_3_11(trees, pool, kind):
    need("/usr/bin/python3.11", "python3.11")

    def run(*command):
        mounted = ["unshare", "--mount", "sh", "-c", 'mount --bind "$0" /opt && exec "$@"', trees[kind] / "opt"]
        environment = {"PATH": "/usr/bin:/bin", "CONDOR_CONFIG": pool.env["CONDOR_CONFIG"]}
        return subprocess.run([*mounted, *command], env=environment, cwd="/", capture_output=True, text=True)

    program = "/opt/gridmanager/bin/gridmanager"
    assert run(program, "--version").stdout == f"gridmanager {__version__}\n"
    imported = run("/opt/gridmanager/runtime/bin/python", "-I", "-c", EVERY_MODULE)
    assert (imported.returncode, imported.stderr) == (0, "")
    assert all(each.startswith("/opt/gridmanager/") for each in imported.stdout.splitlines())
    audit = run(program, "audit", "--json")
    assert audit.returncode == 0, audit.stdout + audit.stderr
    assert [each["state"] for each in json.loads(audit.stdout)["resources"]] == ["up"]
    demo = run(program, "demo")
    assert (demo.returncode, "pip" in demo.stderr) == (2, True)
