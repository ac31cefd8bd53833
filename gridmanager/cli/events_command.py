"""`events`: the recorded events, as JSON lines or for people."""

import json
import sys
import time
from collections.abc import Iterator
from typing import Any

import click
from msgspec.structs import replace

from gridmanager.cli import client, tables
from gridmanager.cli.all_instances import Host, with_settings_or_host
from gridmanager.cli.common import print_json, print_json_text
from gridmanager.cli.filters import period_options, resource_option
from gridmanager.cli.tables import Json
from gridmanager.core.text import epoch
from gridmanager.core.times import short_time
from gridmanager.service.api import protocol
from gridmanager.settings.schema import Settings
from gridmanager.settings.values import read_event


@click.command()
@click.option("--follow", is_flag=True, help="Go on printing events as they happen, through restarts of the daemon.")
@click.option("--after", type=click.IntRange(0, 2**63 - 1), default=0, metavar="SEQ", help="Start after this `seq`.")
@period_options(None)
@resource_option
@click.option("--event", "names", multiple=True, type=read_event, metavar="NAME", help="Only these. May be repeated.")
@click.option("--json", "as_json", is_flag=True, help="Print JSON lines, as a pipe gets anyway.")
@click.option("--text", "as_text", is_flag=True, help="Print sentences, as a terminal gets anyway.")
@with_settings_or_host
def events(asked: Settings | Host, names: tuple[str, ...], as_json: bool, as_text: bool, **options: Any) -> None:
    """Print the recorded events, oldest first."""
    request = protocol.Events(names=list(names), **options)
    if as_json and as_text:
        raise click.UsageError("Give either --json or --text.")
    if request.follow and request.until is not None:
        raise click.UsageError("--follow has no end, so it takes no --until.")
    if request.after and isinstance(asked, Host):
        raise click.UsageError("Each instance counts `seq` for itself, so --all takes --since and not --after.")
    as_text = as_text or (sys.stdout.isatty() and not as_json)
    if isinstance(asked, Host):
        found = asked.stream(lambda each: map(json.loads, _lines(each, request)), request.follow)
    elif as_text:
        found = map(json.loads, _lines(asked, request))
    else:
        for line in _lines(asked, request):
            print_json_text(line.rstrip(), flush=request.follow)
        return
    days: set[str] = set()
    for event in found:
        if not as_text:
            print_json(event)
        elif event["level"] != "debug" or names:
            tables.show(sentences(event, days))
        if request.follow:
            sys.stdout.flush()


def _lines(settings: Settings, request: protocol.Events) -> Iterator[bytes]:
    connected = False
    # A filter may search long and find nothing.
    timeout = None if request.follow or request.resource or request.names else client.READ_TIMEOUT
    while True:
        try:
            client.ask(settings, protocol.Events(2**63 - 1))
            connected = True
            for line in client.lines(settings, request, timeout):
                if client.is_reply(line):
                    return
                if request.follow:
                    request = replace(request, after=json.loads(line)["seq"])
                yield line
        except client.NoDaemonError:
            if not (request.follow and connected):
                raise
            time.sleep(0.5)


def sentences(event: Json, days: set[str]) -> list[str]:
    """A day that is not among `days` yet gets a heading, and is added."""
    moment = epoch(event["time"])
    day = short_time(moment, "%A %Y-%m-%d, times in %Z")
    heading = [] if day in days else [day]
    days.add(day)
    parts = [f"{each}:" for each in tables.origin(event)]
    parts += [f"{event['level'].title()}:"] if event["level"] in ("warning", "error") else []
    if event.get("job") and event.get("resource"):
        parts.append(f"Job {event['job']} of {event.get('owner')} at {tables.schedd_of(event['resource'])}:")
    parts.append(event["message"])
    parts += [f"{name.title()}: {event[name]}{'.' * (name == 'by')}" for name in ("by", "reason") if event.get(name)]
    return [*heading, *tables.wrapped(" ".join(parts), f"{short_time(moment, '%H:%M:%S')}  ", " " * 10)]
