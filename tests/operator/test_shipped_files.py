"""`files`, and the man pages and completion scripts that it makes."""

import os
import stat
import subprocess
import sysconfig
from pathlib import Path

import click
import pytest

from gridmanager.cli import man_pages
from gridmanager.cli.main import gridmanager
from tests.harness.terminal import COMMAND

CHECKOUT = Path(__file__).parents[2]
SETTINGS, UNIT = "etc/gridmanager/gridmanager.yaml", "etc/systemd/system/gridmanager.service"


def run(*arguments, **options):
    return subprocess.run([*COMMAND, *map(str, arguments)], capture_output=True, text=True, timeout=60, **options)


def test_every_sample_and_unit_is_listed_and_can_be_printed():
    listed = {line.split()[0] for line in run("files").stdout.splitlines()}
    assert listed >= {each.name for folder in ("config", "systemd") for each in (CHECKOUT / folder).iterdir()}
    assert run("files", "alerts.yml").stdout == (CHECKOUT / "config" / "alerts.yml").read_text()
    unknown = run("files", "../alerts.yml")
    assert (unknown.returncode, "no file called ../alerts.yml" in unknown.stderr) == (2, True)


@pytest.mark.parametrize("unit", ["gridmanager.service", "gridmanager@.service"])
def test_a_unit_starts_this_installation(unit):
    assert f"\nExecStart={sysconfig.get_path('scripts')}/gridmanager run" in run("files", unit).stdout


def test_installing_keeps_what_the_operator_changed(tmp_path):
    install = ("files", "--install", "--root", tmp_path)
    assert run(*install, "--dry-run").returncode == 0
    assert list(tmp_path.iterdir()) == []
    assert run(*install, umask=0o077).returncode == 0
    assert {stat.S_IMODE(each.stat().st_mode) for each in tmp_path.rglob("*")} == {0o644, 0o755}
    assert len(list(tmp_path.glob("usr/local/share/man/man1/*.1"))) == len(gridmanager.commands) + 1
    assert run(*install).returncode == 0
    unit = (tmp_path / UNIT).read_text()
    for place in (SETTINGS, UNIT):
        (tmp_path / place).write_text("# mine\n")

    kept = run(*install)
    assert (kept.returncode, f"{UNIT} differs" in kept.stderr, (tmp_path / UNIT).read_text()) == (1, True, "# mine\n")
    assert run(*install, "--force").returncode == 0
    assert [(tmp_path / place).read_text() for place in (SETTINGS, UNIT)] == ["# mine\n", unit]


def test_a_place_that_cannot_be_written_is_named(tmp_path):
    (tmp_path / "etc").touch()
    done = run("files", "--install", "--root", tmp_path)
    assert (done.returncode, f"{tmp_path}/etc/" in done.stderr, "Not a directory" in done.stderr) == (1, True, True)


def test_help_stays_text_in_a_man_page():
    option = click.Option(["--dry-run"], is_flag=True, help=r"'so \fB is plain")
    command = click.Command("try", params=[option], help="Try it.\n\n.so /etc/passwd\n\n\b\na  b\nc  d")
    lines = man_pages.pages(click.Group("tool", [command]))["tool-try.1"].splitlines()
    assert r"tool\-try \- Try it." in lines
    assert r"\&.so /etc/passwd" in lines
    assert lines[lines.index(".nf") :][:4] == [".nf", "a  b", "c  d", ".fi"]
    assert lines[lines.index(r"\fB\-\-dry\-run\fR") + 1] == r"\(aqso \efB is plain"


def test_completion_without_a_daemon_offers_no_site_and_no_error(tmp_path):
    def offered(words, config):
        asking = {"_GRIDMANAGER_COMPLETE": "bash_complete", "COMP_WORDS": words, "COMP_CWORD": str(words.count(" "))}
        done = run(env={**os.environ, **asking, "GRIDMANAGER_CONFIG": str(tmp_path / config)})
        assert (done.returncode, done.stderr) == (0, "")
        return done.stdout.split()

    (tmp_path / "good").write_text("state_dir: state")
    assert offered("gridmanager drai", "good") == ["plain,drain"]
    assert offered("gridmanager drain c", "good") == offered("gridmanager drain c", "absent") == []
