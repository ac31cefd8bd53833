"""`diagnose`: why a site does badly."""

from pathlib import Path

import click
import msgspec

from gridmanager.cli import client, quality_tables, tables
from gridmanager.cli.common import json_option, print_json, with_settings
from gridmanager.service.api import protocol
from gridmanager.service.api.protocol import Exit, RefusalError
from gridmanager.settings.schema import Settings

DAEMON_TIMEOUT = 10.0  # Seconds. `diagnose` does without a daemon that hangs.


@click.command()
@click.argument("resource")
@click.option("--owner", metavar="NAME", help="Try it as this owner, with the credential that their jobs name.")
@click.option(
    "--credential", type=click.Path(path_type=Path, readable=False), metavar="FILE", help="A token or a proxy to try."
)
@json_option
@with_settings
def diagnose(settings: Settings, resource: str, owner: str | None, credential: Path | None, as_json: bool) -> Exit:
    """Try each stage of reaching RESOURCE, and say which fails and why.

    RESOURCE is a site's name, or a whole GridResource. Only the verdict needs the daemon. Exits with 1 if a
    stage fails.
    """
    from gridmanager.service import diagnosis

    try:
        # Its answer decides whose credential is shown to which site.
        known = client.ask(settings, protocol.Status(), DAEMON_TIMEOUT, trusted_only=True)["resources"]
    except RefusalError:
        known = None
    heading, stages = diagnosis.diagnose(settings, resource, owner, credential, known)
    rows = msgspec.to_builtins(stages)
    print_json(rows) if as_json else tables.show(quality_tables.diagnosis(heading, rows))
    return Exit.BAD_NEWS if any(stage.ok is False for stage in stages) else Exit.FINE
