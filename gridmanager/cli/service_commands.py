"""The commands that need no daemon: `run`, `audit`, `check` and `condor-config`.

They import the service late, so that the other commands start quickly.
"""

import os
import shutil
import signal
import sys
import sysconfig
import syslog
from pathlib import Path

import click

from gridmanager.access_point import stock_wrapper
from gridmanager.cli import status_table, tables
from gridmanager.cli.common import config_option, json_option, load, print_json, say, warn, with_settings
from gridmanager.core.text import printable
from gridmanager.core.verdicts import TROUBLED
from gridmanager.service.api.protocol import Exit, RefusalError
from gridmanager.settings.schema import Settings


@click.command()
@config_option
def run(config: Path | None) -> None:
    """Run the daemon in the foreground.

    SIGHUP reloads the settings. SIGTERM and SIGINT stop it cleanly.
    """
    # Until the daemon's own handlers are in place.
    signal.signal(signal.SIGHUP, lambda *_: None)
    for stop in (signal.SIGTERM, signal.SIGINT):
        signal.signal(stop, lambda *_: sys.exit(Exit.FINE))
    from gridmanager.report.log import stderr_is_journal
    from gridmanager.service import daemon

    try:
        daemon.run(*load(config))
    except RefusalError as refusal:
        if not stderr_is_journal():
            raise
        print(f"<{syslog.LOG_ERR}>gridmanager: {printable(str(refusal))}", file=sys.stderr)
        sys.exit(refusal.status)


@click.command()
@json_option
@with_settings
def audit(settings: Settings, as_json: bool) -> Exit:
    """Poll every site once and report. Needs no daemon, and changes nothing.

    Exits with 1 if a job is missing or hidden from its credential, a resource isn't up, or a site holds
    our jobs or starts none.
    """
    from gridmanager.drivers import GRID_TYPES
    from gridmanager.service import audit as one_round
    from gridmanager.service.checkup import FIND_THE_SCHEDD

    report = one_round.audit(settings)
    shared = {row["reason"] for row in report["resources"]}
    hidden = [
        job
        for job in report["jobs"]
        if job["state"] == "unknown" and job["reason"] not in shared and GRID_TYPES[job["grid_type"]].view_of
    ]
    troubled = [job for job in report["jobs"] if job["state"] in ("missing", "invalid")] + hidden
    if as_json:
        print_json(report)
    else:
        tables.show(status_table.status([report]) + (["", *tables.jobs(troubled)] if troubled else []))
    if report["local"]["state"] != "up":
        raise RefusalError(Exit.UNKNOWN, f"the local schedd can't be read. {FIND_THE_SCHEDD}")
    fine = all(row["state"] == "up" and not row["reason"] and not row["missing"] for row in report["resources"])
    fine = fine and not any(row["verdict"] in TROUBLED for row in (*report["sites"], *report["resources"]))
    return Exit.FINE if fine and not hidden else Exit.BAD_NEWS


@click.command()
@click.option("--offline", is_flag=True, help="Check the settings file alone.")
@click.option(
    "--reload", is_flag=True, help="Check what a reload needs: the settings file, its log.file and its hooks."
)
@json_option
@config_option
def check(config: Path | None, offline: bool, reload: bool, as_json: bool) -> None:
    """Validate the settings, then try the local schedd."""
    settings, path = load(config)
    findings = [(Exit.FINE, f"{path or 'The built-in defaults'}: the settings are valid (mode {settings.mode}).")]
    if not offline:
        from gridmanager.service import checkup

        findings += checkup.reload_problems(settings, path) if reload else checkup.check(settings, path)
    if as_json:
        print_json([{"ok": status is Exit.FINE, "message": text} for status, text in findings])
    else:
        for status, text in findings:
            (say if status is Exit.FINE else warn)(text)
    sys.exit(max(status for status, _ in findings))


@click.command("condor-config")
@with_settings
def condor_config(settings: Settings) -> None:
    """Print the HTCondor configuration that manage mode needs.

    Save it as, say, /etc/condor/config.d/90-gridmanager.conf, then run condor_reconfig. On a host with several
    schedds it changes only the one that the settings are for, so give each a file of its own.
    """
    folders = (os.path.dirname(os.path.abspath(sys.argv[0])), sysconfig.get_path("scripts"), os.environ.get("PATH", ""))
    wrapper = shutil.which(stock_wrapper.NAME, path=os.pathsep.join(folders))
    if wrapper is None:
        raise RefusalError(Exit.USAGE, f"{stock_wrapper.NAME} is not installed beside gridmanager; reinstall with pip")
    from gridmanager.service import checkup

    local_name = checkup.local_name(settings)
    print(
        stock_wrapper.configuration(
            os.path.abspath(wrapper), settings.local.constraint, settings.grid_types, local_name
        ),
        end="",
    )
