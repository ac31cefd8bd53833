"""`diagnose`: what is wrong with a site, as a ticket for its administrators."""

import contextlib
import time
from pathlib import Path
from typing import TYPE_CHECKING

import click
import msgspec

from gridmanager.cli import client, tables
from gridmanager.cli.common import json_option, print_json, warn, with_settings
from gridmanager.cli.tables import Json
from gridmanager.core.text import epoch
from gridmanager.core.verdicts import BAD
from gridmanager.service.api import protocol
from gridmanager.service.api.protocol import Exit, RefusalError
from gridmanager.settings.schema import Settings

if TYPE_CHECKING:
    from gridmanager.service.diagnosis import Diagnosis

DAEMON_TIMEOUT = 10.0  # Seconds. `diagnose` does without a daemon that hangs.
MOST_CAUSES = 10


@click.command()
@click.argument("resource", metavar="SITE")
@click.option("--owner", metavar="NAME", help="Try it as this owner, with the credential that their jobs name.")
@click.option(
    "--credential", type=click.Path(path_type=Path, readable=False), metavar="FILE", help="A token or a proxy to try."
)
@json_option
@with_settings
def diagnose(settings: Settings, resource: str, owner: str | None, credential: Path | None, as_json: bool) -> Exit:
    """Try each stage of reaching SITE, and print a ticket that says what is wrong there, since when, and why.

    SITE is a site's name, or a whole GridResource. Only the verdict and the causes need the daemon. Exits with 1
    if a stage fails or the verdict is bad.
    """
    from gridmanager.cli.ticket import ticket
    from gridmanager.service import diagnosis

    try:
        # Its answer decides whose credential is shown to which site.
        known = client.ask(settings, protocol.Status(), DAEMON_TIMEOUT, trusted_only=True)
    except RefusalError:
        known = None
    found = diagnosis.diagnose(settings, resource, owner, credential, known)
    failures = _failures(settings, found, owner) if known else []
    stages = [*found.stages, found.verdict_stage]
    if as_json:
        *tried, verdict = msgspec.to_builtins(stages)
        since = found.judged and found.judged.since
        print_json([*tried, {**verdict, "since": since, "failures": failures[:MOST_CAUSES]}])
    else:
        if found.identity.credential and any(each.ok is False for each in found.stages):
            others = " Other jobs there have another --owner or --credential." * found.has_others
            warn(f"the credential that was tried is {found.identity.credential}.{others}")
        tables.show(ticket(found, failures))
    return Exit.BAD_NEWS if any(stage.ok is False for stage in stages) else Exit.FINE


def _failures(settings: Settings, found: "Diagnosis", owner: str | None) -> list[Json]:
    """Those that the verdict rests on, and all since."""
    judged = found.judged if found.judged and found.judged.verdict in BAD else None
    began = epoch(judged.since) if judged else time.time()
    request = protocol.Failures(
        since=max(began - settings.for_site(found.site).quality.window, 0),
        resource=str(found.site),
        owner=(judged and judged.owner) or owner,
        group=judged.group if judged else None,
        only_blamed=True,
    )
    with contextlib.suppress(RefusalError):  # As for a site that it has never seen.
        return list(client.ask(settings, request, 2 * DAEMON_TIMEOUT, trusted_only=True))
    return []
