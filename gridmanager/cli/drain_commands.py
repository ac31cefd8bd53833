"""`drain`, `resume` and `downtimes`."""

from typing import Any

import click

from gridmanager.cli import client, drain_tables, tables
from gridmanager.cli.all_instances import Host, with_settings_or_host
from gridmanager.cli.common import dry_run_option, json_option, print_json, reason_option, say, warn
from gridmanager.cli.filters import any_time, coming_time
from gridmanager.service.api import protocol
from gridmanager.service.api.protocol import Exit
from gridmanager.settings.schema import Settings


def _name(text: str) -> str:
    if not text.strip():
        raise ValueError("it is empty")
    return text


owner_option = click.option("--owner", type=_name, metavar="NAME", help="Only this owner's jobs.")
group_option = click.option("--group", type=_name, metavar="NAME", help="Only the jobs with this value of group_by.")


@click.command()
@click.argument("resource", metavar="[SITE]", required=False)
@click.option("--start", type=any_time, metavar="TIME", help="A time, also a past one, or a duration from now.")
@click.option("--until", type=coming_time, metavar="TIME", help="In the same forms. Default: until resumed.")
@owner_option
@group_option
@reason_option
@dry_run_option
@json_option
@with_settings_or_host
def drain(asked: Settings | Host, resource: str | None, as_json: bool, **options: Any) -> Exit:
    """Send no new jobs to SITE. Those already there carry on.

    SITE may be a glob, or a site with no jobs yet. With --owner or --group it may be left out, for all sites. A
    time with no zone is this host's. In observe mode a drain only quiets alerts.
    """
    return _set_drained(asked, _request(resource, True, options), as_json)


@click.command()
@click.argument("resource", metavar="[SITE]", required=False)
@click.option("--id", type=_name, metavar="ID", help="End just this drain, from `gridmanager downtimes`.")
@owner_option
@group_option
@reason_option
@dry_run_option
@json_option
@with_settings_or_host
def resume(asked: Settings | Host, resource: str | None, as_json: bool, **options: Any) -> Exit:
    """Send jobs to a drained SITE again.

    If no drain of it is in force, this cancels those to come. An outage that a feed announces is overridden by its
    id, or while it lasts by the site's name, and never by a glob.
    """
    return _set_drained(asked, _request(resource, False, options), as_json)


def _request(resource: str | None, drained: bool, options: dict[str, Any]) -> protocol.Drain:
    described = resource is not None or options["owner"] or options["group"]
    if described and options.get("id"):
        raise click.UsageError("--id names one drain, so leave out SITE, --owner and --group.")
    if not described and not options.get("id"):
        raise click.UsageError(f"Name a SITE, {'' if drained else 'an --id, '}an --owner or a --group.")
    return protocol.Drain("*" if resource is None else resource, drained, **options)


def _set_drained(asked: Settings | Host, request: protocol.Drain, as_json: bool) -> Exit:
    rows = asked.drain(request) if isinstance(asked, Host) else client.ask(asked, request)
    if as_json:
        print_json(rows)
    else:
        for row in rows:
            result = drain_tables.result(row, request.drained, request.dry_run)
            say(": ".join([*tables.origin(row), result]))
    for warning in drain_tables.warnings(rows) if request.drained else ():
        warn(warning)
    if request.drained and len({row["enforced"] for row in rows}) > 1:
        return Exit.BAD_NEWS  # Some of the host's schedds stop submitting, and the others go on.
    return Exit.FINE if all(row["drained"] == request.drained for row in rows) else Exit.BAD_NEWS


@click.command()
@json_option
@with_settings_or_host
def downtimes(asked: Settings | Host, as_json: bool) -> None:
    """List current and coming drains and announced downtimes, with their ids, and who, why and when."""
    request = protocol.Downtimes(feeds=True)
    reply = asked.rows(request) if isinstance(asked, Host) else client.ask(asked, request)
    rows = sorted((each for each in reply if "source" not in each), key=lambda row: row["start"] or "")
    if as_json:
        print_json(rows)
    elif rows or not (isinstance(asked, Host) and asked.refusals):
        tables.show(drain_tables.downtimes(rows))
    for warning in drain_tables.feed_warnings([each for each in reply if "source" in each]):
        warn(warning)
