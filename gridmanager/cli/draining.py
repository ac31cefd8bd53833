"""`drain`, `resume` and `downtimes`."""

import time
from typing import Any

import click
import tzlocal

from gridmanager.cli import client, quality_tables, tables
from gridmanager.cli.common import dry_run_option, json_option, print_json, reason_option, say, with_settings
from gridmanager.core.downtimes import parse_time
from gridmanager.service.api import protocol
from gridmanager.service.api.protocol import Exit
from gridmanager.settings.schema import Settings


def _time(text: str) -> float:
    return parse_time(text, time.time(), tzlocal.get_localzone())


def _name(text: str) -> str:
    if not text.strip():
        raise ValueError("it is empty")
    return text


owner_option = click.option("--owner", type=_name, metavar="NAME", help="Only this owner's jobs.")
group_option = click.option("--group", type=_name, metavar="NAME", help="Only the jobs with this value of group_by.")


@click.command()
@click.argument("resource", required=False)
@click.option("--start", type=_time, metavar="TIME", help="A time, or a duration from now. Default: now.")
@click.option("--until", type=_time, metavar="TIME", help="A time, or a duration from now. Default: until resumed.")
@owner_option
@group_option
@reason_option
@dry_run_option
@json_option
@with_settings
def drain(settings: Settings, resource: str | None, as_json: bool, **options: Any) -> Exit:
    """Send no new jobs to RESOURCE. Those already there carry on.

    RESOURCE may be a glob. With --owner or --group it may be left out, for all sites. A time with no zone is this
    host's.
    """
    return _set_drained(settings, _request(resource, True, options), as_json)


@click.command()
@click.argument("resource", required=False)
@owner_option
@group_option
@reason_option
@dry_run_option
@json_option
@with_settings
def resume(settings: Settings, resource: str | None, as_json: bool, **options: Any) -> Exit:
    """Send jobs to a drained RESOURCE again.

    If no drain of it is in force, this cancels those to come.
    """
    return _set_drained(settings, _request(resource, False, options), as_json)


def _request(resource: str | None, drained: bool, options: dict[str, Any]) -> protocol.Drain:
    if resource is None and not (options["owner"] or options["group"]):
        raise click.UsageError("Name a RESOURCE, an --owner or a --group.")
    return protocol.Drain("*" if resource is None else resource, drained, **options)


def _set_drained(settings: Settings, request: protocol.Drain, as_json: bool) -> Exit:
    rows = client.ask(settings, request)
    if as_json:
        print_json(rows)
    else:
        for row in rows:
            say(quality_tables.drain_result(row, request.drained, request.dry_run))
    return Exit.FINE if all(row["drained"] == request.drained for row in rows) else Exit.BAD_NEWS


@click.command()
@json_option
@with_settings
def downtimes(settings: Settings, as_json: bool) -> None:
    """List current and coming drains, with who, why and when."""
    rows = client.ask(settings, protocol.Downtimes())
    print_json(rows) if as_json else tables.show(quality_tables.downtimes(rows))
