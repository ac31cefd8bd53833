"""The `gridmanager` command."""

import io
import sys
from pathlib import Path

import click

from gridmanager import __version__
from gridmanager.cli import (
    action_commands,
    completion,
    demo,
    diagnose_command,
    drain_commands,
    events_command,
    failure_commands,
    forget_command,
    incidents_command,
    query_commands,
    report_command,
    service_commands,
    shipped_files,
    wait_command,
)
from gridmanager.cli.common import config_option, warn
from gridmanager.service.api.protocol import RefusalError

INTERRUPTED = 130  # As a shell reports Ctrl-C.


@click.group(context_settings={"help_option_names": ["-h", "--help"]})
@click.version_option(__version__, prog_name="gridmanager", message="%(prog)s %(version)s")
@config_option
def gridmanager(config: Path | None) -> None:
    """Track and manage the jobs that an HTCondor schedd sends to remote sites.

    Exit status: 0 fine; 1 bad news, or refused; 2 wrong usage or settings; 3 could not find out.
    """


for command in (
    *(service_commands.run, service_commands.audit, service_commands.check, service_commands.condor_config),
    *(query_commands.status, query_commands.jobs, query_commands.why, query_commands.history),
    *(action_commands.poll, action_commands.move, action_commands.abandon, action_commands.orphans),
    *(report_command.report, incidents_command.incidents, events_command.events, forget_command.forget),
    *(failure_commands.failures, failure_commands.tail),
    *(drain_commands.drain, drain_commands.resume, drain_commands.downtimes),
    *(diagnose_command.diagnose, wait_command.wait, shipped_files.files, demo.demo),
):
    completion.offer_sites(command)
    gridmanager.add_command(command)


def main() -> None:
    if isinstance(sys.stdout, io.TextIOWrapper):
        sys.stdout.reconfigure(errors="backslashreplace")
    try:
        gridmanager.main(prog_name="gridmanager", standalone_mode=False)
    except RefusalError as refusal:
        warn(str(refusal))
        sys.exit(refusal.status)
    except click.ClickException as error:
        error.show()
        sys.exit(error.exit_code)
    except click.Abort:
        sys.exit(INTERRUPTED)
