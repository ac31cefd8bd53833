"""`poll`, `move`, `abandon` and `orphans`: the commands that make the daemon act."""

from collections import defaultdict
from typing import Any

import click

from gridmanager.cli import client, status_table, tables
from gridmanager.cli.common import (
    Duration,
    dry_run_option,
    json_option,
    print_json,
    reason_option,
    say,
    warn,
    with_settings,
)
from gridmanager.cli.filters import resource_option
from gridmanager.cli.wait_command import follow, progress_bar
from gridmanager.core.text import plural, some_of
from gridmanager.service.api import protocol
from gridmanager.service.api.protocol import Exit
from gridmanager.settings.schema import Settings

MOST_NAMED = 5


@click.command()
@click.argument("resource", metavar="[SITE]", required=False)
@json_option
@with_settings
def poll(settings: Settings, resource: str | None, as_json: bool) -> Exit:
    """Poll SITE, or every site, and return when that is done."""
    rows = client.ask(settings, protocol.Poll(resource), timeout=None)
    print_json(rows) if as_json else tables.show(status_table.resource_table(rows) if rows else ["No resources."])
    return Exit.FINE if all(row["state"] == "up" and not row["reason"] for row in rows) else Exit.BAD_NEWS


def _report(rows: list[dict[str, Any]], verb: str, suffix: str, dry_run: bool, as_json: bool) -> Exit:
    groups = defaultdict(list)
    for row in rows:
        groups[row["reason"]].append(row["id"])
    done = groups.pop(None, [])
    if as_json:
        print_json(rows)
    elif done or not rows:
        did = f"Would have {verb}" if dry_run else verb.title()
        say(f"{did} {plural(len(done), 'job')}{suffix}{': ' + some_of(done, MOST_NAMED) if done else ''}.")
    for reason, ids in groups.items():
        warn(f"{some_of(ids, MOST_NAMED)} not {verb}: {reason}")
    return Exit.BAD_NEWS if groups else Exit.FINE


@click.command()
@click.argument("jobs", nargs=-1, metavar="[JOB]...")
@click.option("--to", required=True, metavar="GRIDRESOURCE", help="The new site, as grid_resource would name it.")
@click.option("--from", "source", metavar="SITE", help="Move all of this site's waiting jobs.")
@click.option("--force", is_flag=True, help="Also if running, or at an unreachable site. It may then run twice.")
@click.option("--timeout", type=Duration(), default="10m", show_default=True, help="Stop watching after this long.")
@reason_option
@dry_run_option
@json_option
@with_settings
def move(
    settings: Settings,
    jobs: tuple[str, ...],
    to: str,
    source: str | None,
    force: bool,
    timeout: float,
    reason: str | None,
    dry_run: bool,
    as_json: bool,
) -> Exit:
    """Cancel jobs at their site and send them to another. They keep their local ids."""
    if bool(jobs) == bool(source):
        raise click.UsageError("Name either jobs or --from SITE.")
    rows = client.ask(settings, protocol.Move(to, list(jobs), source, force, reason, dry_run), timeout=None)
    asked = {row["id"]: row for row in rows if row["done"]}
    unfinished = _watch_moves(settings, asked, timeout) if asked and not dry_run else False
    status = _report(rows, "moved", f" to {to}", dry_run, as_json)
    return Exit.UNKNOWN if unfinished else status


def _watch_moves(settings: Settings, asked: dict[str, dict[str, Any]], timeout: float) -> bool:
    """Corrects the rows to what came of each move. True if the time ran out first."""
    standing: dict[str, dict[str, Any]] = {}
    moving = list(asked)
    with progress_bar("Moving") as show:
        for standing in follow(settings, moving, lambda row: not row.get("moving"), timeout):
            moving = [name for name, row in standing.items() if row.get("moving")]
            show(len(asked) - len(moving), len(asked))
            if not moving:
                break
    for name in moving:
        asked[name].update(done=False, reason="its old site has not confirmed the removal yet; the move goes on")
    for name, row in standing.items():
        if not row.get("moving") and row["resource"] != asked[name]["to"] and not _has_moved(settings, name):
            asked[name].update(done=False, reason="it started or ended at its site before it could be withdrawn")
    return bool(moving)


def _has_moved(settings: Settings, job: str) -> bool:
    """A job that isn't at the new site may have been there, and have ended or failed over since."""
    (life,) = client.ask(settings, protocol.History(job))["jobs"]
    moves = [each for each in life["events"] if each["event"] in ("job_moved", "move_requested")]
    last_asked = max(
        (place for place, each in enumerate(moves) if each.get("by") not in (None, "failover")), default=-1
    )
    return any(each["event"] == "job_moved" for each in moves[last_asked + 1 :])


@click.command()
@click.argument("jobs", nargs=-1, required=True, metavar="JOB...")
@reason_option
@dry_run_option
@json_option
@with_settings
def abandon(settings: Settings, jobs: tuple[str, ...], reason: str | None, dry_run: bool, as_json: bool) -> Exit:
    """Let removed jobs leave the queue although their site can't be reached.

    Their remote copies are removed when the site is back.
    """
    rows = client.ask(settings, protocol.Abandon(list(jobs), reason, dry_run), timeout=None)
    return _report(rows, "abandoned", "", dry_run, as_json)


@click.command()
@click.option("--remove", is_flag=True, help="Check each again, and remove it from its site.")
@resource_option
@reason_option
@dry_run_option
@json_option
@with_settings
def orphans(
    settings: Settings, remove: bool, resource: str | None, reason: str | None, dry_run: bool, as_json: bool
) -> Exit:
    """List our remote jobs that no local job owns."""
    rows = client.ask(settings, protocol.Orphans(remove, resource, reason, dry_run), timeout=None)
    going = sum(not row["reason"] for row in rows)
    if as_json:
        print_json(rows)
    else:
        tables.show(tables.orphans(rows))
        if remove and rows:
            say(f"{'Would remove' if dry_run else 'Removed'} {plural(going, 'orphan')}.")
    return Exit.BAD_NEWS if going < len(rows) else Exit.FINE
