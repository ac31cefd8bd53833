"""`files`: the units, sample files, man pages and completion scripts that come with the program."""

import os
import sys
import sysconfig
from dataclasses import dataclass
from pathlib import Path

import click

from gridmanager.cli import completion, man_pages
from gridmanager.cli.common import config_option, dry_run_option, say, warn
from gridmanager.service.api.protocol import Exit, RefusalError
from gridmanager.settings.loader import DEFAULT_FILE

USUAL_PROGRAM = Path("/opt/gridmanager/bin/gridmanager")
UNITS, SHARE = Path("/etc/systemd/system"), Path("/usr/local/share")


@dataclass(frozen=True)
class File:
    place: Path
    text: str


def catalogue(group: click.Group, program: Path, units: Path, share: Path) -> list[File]:
    found = [
        File(units / each.name, each.read_text("utf-8").replace(f"={USUAL_PROGRAM} ", f"={program} "))
        for each in _carried("systemd")
    ]
    for each in _carried("config"):
        found.append(File(share / "gridmanager" / each.name, each.read_text("utf-8")))
        if each.name == DEFAULT_FILE.name:
            found.append(File(DEFAULT_FILE, each.read_text("utf-8")))
    found += [File(share / place, text) for place, text in completion.scripts(group).items()]
    return found + [File(share / "man" / "man1" / name, text) for name, text in man_pages.pages(group).items()]


def _carried(folder: str) -> list[Path]:
    """The wheel has these folders inside the package, and a checkout has them beside it."""
    package = Path(__file__).parents[1]
    return sorted((package / folder if (package / folder).is_dir() else package.parent / folder).iterdir())


@click.command()
@click.argument("name", required=False)
@click.option("--install", is_flag=True, help="Put NAME, or every file, in its place. Nothing is started.")
@click.option("--force", is_flag=True, help="Also replace a unit that differs. The settings are never replaced.")
@click.option("--root", type=click.Path(path_type=Path), default="/", metavar="FOLDER", help="Install under FOLDER.")
@dry_run_option
@config_option
@click.pass_context
def files(
    context: click.Context, name: str | None, install: bool, force: bool, root: Path, dry_run: bool, config: object
) -> None:
    """List, print or install the systemd units, sample files, man pages and shell completion.

    With NAME, such as gridmanager.service, it prints that file. The .deb and the .rpm install all of them already.
    """
    group = context.find_root().command
    assert isinstance(group, click.Group)
    everything = catalogue(group, Path(sysconfig.get_path("scripts"), "gridmanager"), UNITS, SHARE)
    chosen = [each for each in everything if name in (None, each.place.name)]
    if not chosen:
        raise RefusalError(Exit.USAGE, f"there is no file called {name}; `gridmanager files` lists them")
    if install:
        sys.exit(max([_install(each, root, force, dry_run) for each in chosen]))
    if name:
        click.echo(chosen[0].text, nl=False)
    else:
        click.echo("\n".join(f"{each.place.name:28} {each.place}" for each in chosen))


def _install(file: File, root: Path, force: bool, dry_run: bool) -> Exit:
    target = root / file.place.relative_to("/")
    try:
        if os.path.lexists(target):
            if file.place == DEFAULT_FILE or (target.exists() and target.read_bytes() == file.text.encode()):
                say(f"Kept {target}")
                return Exit.FINE
            if file.place.parent == UNITS and not force:
                warn(f"{target} differs, and was kept. Move your changes to `systemctl edit`, then use --force.")
                return Exit.BAD_NEWS
        if not dry_run:
            write(target, file.text)
    except OSError as error:
        advice = "Installing takes root, or a --root that you can write."
        raise RefusalError(Exit.BAD_NEWS, f"{target} can't be written: {error.strerror}. {advice}") from None
    say(f"{'Would write' if dry_run else 'Wrote'} {target}")
    return Exit.FINE


def write(target: Path, text: str) -> None:
    """Whole or not at all, and readable by everyone: any user's commands read the settings."""
    mask = os.umask(0o022)
    try:
        target.parent.mkdir(parents=True, exist_ok=True)
        draft = target.with_name(f".{target.name}.new")
        draft.write_text(text, "utf-8")
        draft.replace(target)
    finally:
        os.umask(mask)
