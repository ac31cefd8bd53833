"""Completion in the shell, with the names of the sites that the daemon knows."""

import re
from pathlib import Path

import click
from click.shell_completion import BashComplete, CompletionItem, FishComplete, ZshComplete

from gridmanager.cli import instances
from gridmanager.cli.all_instances import Host
from gridmanager.cli.tables import schedd_of
from gridmanager.service.api import protocol
from gridmanager.settings import loader

PATIENCE = 2.0  # Seconds. The user is waiting at the prompt.
_PLAIN = re.compile(r"\w[\w.@+-]*", re.ASCII)  # Names come from jobs, and the shell puts them on the line unquoted.
_SCRIPTS = {
    "bash-completion/completions/gridmanager": BashComplete,
    "zsh/site-functions/_gridmanager": ZshComplete,
    "fish/vendor_completions.d/gridmanager.fish": FishComplete,
}


def scripts(group: click.Group) -> dict[str, str]:
    """Each shell's script, by its place under a `share` folder."""
    return {
        place: shell(group, {}, "gridmanager", "_GRIDMANAGER_COMPLETE").source() for place, shell in _SCRIPTS.items()
    }


def offer_sites(command: click.Command) -> None:
    """Makes every SITE of the command complete to a site's name."""
    for parameter in command.params:
        if parameter.metavar in ("SITE", "[SITE]"):
            parameter.type = _Site()


class _Site(click.types.StringParamType):
    def shell_complete(self, ctx: click.Context, param: click.Parameter, incomplete: str) -> list[CompletionItem]:
        config = loader.locate(ctx.params.get("config") or ctx.find_root().params.get("config"))
        names = _sites(config, bool(ctx.params.get("everywhere")))
        wanted = (name for name in names if _PLAIN.fullmatch(name) and name.lower().startswith(incomplete.lower()))
        return [CompletionItem(name) for name in sorted(wanted)]


def _sites(config: Path | None, everywhere: bool) -> set[str]:
    try:
        found = instances.find(config) if everywhere else [instances.Instance("", loader.load(config))]
    except (loader.SettingsError, protocol.RefusalError):
        return set()
    statuses = Host(found, PATIENCE).statuses()
    known = {row["schedd"] for status in statuses for row in status["resources"]}
    return known | {schedd_of(each) for status in statuses for each in status["drained"]}
