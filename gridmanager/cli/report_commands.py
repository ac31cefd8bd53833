"""`report` and `diagnose`: how sites are doing, and why."""

from pathlib import Path
from typing import Any

import click
import msgspec

from gridmanager.cli import client, quality_tables, tables
from gridmanager.cli.all_instances import Host, show_rows, with_settings_or_host
from gridmanager.cli.common import json_option, print_json, with_settings
from gridmanager.cli.filters import period_options, resource_option
from gridmanager.service.api import protocol
from gridmanager.service.api.protocol import Exit, RefusalError
from gridmanager.settings.schema import Settings

DAEMON_TIMEOUT = 10.0  # Seconds. `diagnose` does without a daemon that hangs.


@click.command()
@period_options()
@click.option(
    "--by",
    type=click.Choice(["site", "owner", "group"], case_sensitive=False),
    default="site",
    show_default=True,
    help="What a row is.",
)
@resource_option
@click.option("--owner", metavar="NAME", help="Only this owner's jobs.")
@json_option
@with_settings_or_host
def report(asked: Settings | Host, as_json: bool, **options: Any) -> None:
    """Show outcomes over time, worst first."""
    request = protocol.Report(**options)
    show_rows(asked, request, as_json, lambda rows: quality_tables.report(rows, request), _worst_first)


def _worst_first(row: tables.Json) -> tuple[float, float]:
    """As within one instance, 1 of 1 doesn't outrank 900 of 1,000."""
    ended = sum(row[each] for each in ("succeeded", "failed", "held", "missing"))
    return -(row["bad_share"] or 0) * ended / (ended + 1), 1 if row["availability"] is None else row["availability"]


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
