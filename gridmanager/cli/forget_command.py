"""`forget`: retires a site."""

from typing import Any

import click

from gridmanager.cli import tables
from gridmanager.cli.all_instances import Host, show_rows, with_settings_or_host
from gridmanager.cli.common import dry_run_option, json_option, reason_option
from gridmanager.cli.tables import Json
from gridmanager.core.text import plural
from gridmanager.service.api import protocol
from gridmanager.settings.schema import Settings


@click.command()
@click.argument("resource", metavar="SITE")
@reason_option
@dry_run_option
@json_option
@with_settings_or_host
def forget(asked: Settings | Host, as_json: bool, **options: Any) -> None:
    """Retire SITE, which has no jobs: stop asking it, and drop it from status and the metrics.

    Its totals and incidents stay. SITE may be a glob; if any of its sites has jobs, none is forgotten.
    """
    request = protocol.Forget(**options)
    show_rows(asked, request, as_json, lambda rows: [line for row in rows for line in _result(row, request.dry_run)])


def _result(row: Json, dry_run: bool) -> list[str]:
    verb = "is already" if not row["changed"] else "would be" if dry_run else "is now"
    text = f"{row['resource']} {verb} forgotten. Its totals stay."
    if row["copies"]:
        text += f" It may still have {plural(row['copies'], 'unwanted job')} of ours, which only its staff can remove."
    if row["drained"]:
        text += " It stays drained."
    return tables.wrapped(": ".join([*tables.origin(row), text]), "", "  ")
