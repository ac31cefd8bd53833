"""The commands that need no daemon: `run`, `audit`, `check` and `condor-config`.

They import the service late, so that the other commands start quickly.
"""

import os
import shutil
import signal
import sys
import sysconfig
from pathlib import Path

import click

from gridmanager.access_point import stock_wrapper
from gridmanager.cli import tables
from gridmanager.cli.common import config_option, json_option, load, print_json, say, warn, with_settings
from gridmanager.core.text import plural, printable
from gridmanager.service.api.protocol import Exit, RefusalError
from gridmanager.settings.schema import Settings

_FIND_THE_SCHEDD = (
    "Check that it runs (`condor_q`), that CONDOR_CONFIG names its configuration, that local.schedd is its name or"
    " null, and that its ALLOW_READ admits this account."
)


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
    from gridmanager.service import daemon

    daemon.run(*load(config))


@click.command()
@json_option
@with_settings
def audit(settings: Settings, as_json: bool) -> Exit:
    """Poll every site once and report. Needs no daemon, and changes nothing.

    Exits with 1 if a job is missing or a resource isn't up.
    """
    from gridmanager.service import audit as one_round

    report = one_round.audit(settings)
    troubled = [job for job in report["jobs"] if job["state"] in ("missing", "invalid")]
    if as_json:
        print_json(report)
    else:
        tables.show(tables.status(report) + (["", *tables.jobs(troubled)] if troubled else []))
    if report["local"]["state"] != "up":
        raise RefusalError(Exit.UNKNOWN, f"the local schedd can't be read. {_FIND_THE_SCHEDD}")
    fine = all(row["state"] == "up" and not row["reason"] and not row["missing"] for row in report["resources"])
    return Exit.FINE if fine else Exit.BAD_NEWS


@click.command()
@click.option("--offline", is_flag=True, help="Check the settings file alone.")
@json_option
@config_option
def check(config: Path | None, offline: bool, as_json: bool) -> None:
    """Validate the settings, then try the local schedd."""
    settings, path = load(config)
    findings = [(Exit.FINE, f"{path or 'The built-in defaults'}: the settings are valid (mode {settings.mode}).")]
    if not offline:
        findings += _try_schedd(settings)
    if as_json:
        print_json([{"ok": status is Exit.FINE, "message": text} for status, text in findings])
    else:
        for status, text in findings:
            (say if status is Exit.FINE else warn)(text)
    sys.exit(max(status for status, _ in findings))


def _try_schedd(settings: Settings) -> list[tuple[Exit, str]]:
    from gridmanager.service import audit as one_round
    from gridmanager.workers.messages import Conflict

    found = one_round.check(settings)
    if found.schedd is None:
        return [(Exit.UNKNOWN, f"the local schedd can't be read: {found.reason}. {_FIND_THE_SCHEDD}")]
    findings = [
        (Exit.FINE, f"The local schedd {found.schedd.name} answers, and has {plural(found.jobs, 'job')} of ours.")
    ]
    if not found.schedd.journal:
        note = "This account can't read its job queue log, so each look at the queue will be a full, slower read."
        findings.append((Exit.FINE, note))
    if isinstance(found.conflict, Conflict):
        status = Exit.BAD_NEWS if found.conflict.passing else Exit.USAGE
        findings.append((status, f"manage mode would be refused: {found.conflict.reason}"))
    elif found.conflict:
        findings.append((Exit.UNKNOWN, f"the schedd's configuration can't be read: {found.conflict.reason}"))
    elif settings.mode == "manage":
        findings.append((Exit.FINE, "The stock gridmanager leaves these jobs alone."))
    return findings


@click.command("condor-config")
@with_settings
def condor_config(settings: Settings) -> None:
    """Print the HTCondor configuration that manage mode needs.

    Save it as, say, /etc/condor/config.d/90-gridmanager.conf, then run condor_reconfig.
    """
    folders = (os.path.dirname(os.path.abspath(sys.argv[0])), sysconfig.get_path("scripts"), os.environ.get("PATH", ""))
    wrapper = shutil.which(stock_wrapper.NAME, path=os.pathsep.join(folders))
    if wrapper is None:
        raise RefusalError(Exit.USAGE, f"{stock_wrapper.NAME} is not installed beside gridmanager; reinstall with pip")
    constraint = settings.local.constraint
    stock = f"{stock_wrapper.STOCK}$(GRIDMANAGER_STOCK:$(SBIN)/condor_gridmanager)"
    print("# condor_gridmanager leaves these HTCondor-C jobs to gridmanager, and keeps all other grid jobs:")
    print(f"#   ({printable(constraint)})")
    print(f"GRIDMANAGER = {os.path.abspath(wrapper)}")
    print(f"GRIDMANAGER_ARGS = $(GRIDMANAGER_ARGS) {stock} {stock_wrapper.leave_option(constraint)}")
