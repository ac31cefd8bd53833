"""Finds the instances on this host, for `--all`."""

import os
from dataclasses import dataclass
from pathlib import Path

from gridmanager.service.api.protocol import SOCKET_NAME, Exit, RefusalError
from gridmanager.settings import loader
from gridmanager.settings.schema import SYSTEM_STATE_FOLDER, Settings


@dataclass(frozen=True)
class Instance:
    """`problem` says why its settings can't be read. Its daemon may still be running, on those that it read earlier."""

    name: str
    settings: Settings
    problem: str | None = None


def find(named: Path | None, system: Path = loader.DEFAULT_FILE, states: Path = SYSTEM_STATE_FOLDER) -> list[Instance]:
    """One for each settings file beside `named`, or beside the system's. There, the units' state folders count too."""
    folder = (named or system).absolute().parent
    of_system = folder == system.parent
    try:
        files = sorted(each for each in folder.iterdir() if each.suffix == ".yaml" and not each.name.startswith("."))
    except OSError as error:
        if not (of_system and isinstance(error, FileNotFoundError)):
            raise RefusalError(Exit.USAGE, f"{folder} can't be listed: {error.strerror}") from None
        files = []
    if named and named.absolute() not in files:
        files.append(named)
    if named and not os.path.lexists(named):
        raise RefusalError(Exit.USAGE, f"{named} does not exist; --all takes the settings files beside it")
    found = [_read(file, states if file.name == system.name else states / file.stem, of_system) for file in files]
    if of_system:
        found += [_of_folder(each.parent, states) for each in sorted(states.glob(f"*/{SOCKET_NAME}"))]
        found += [_of_folder(states, states)] if os.path.exists(states / SOCKET_NAME) else []
    # Every installation has the plain file, whether or not that instance is used.
    used = [each for each in found if each.name != system.stem or _has_run(each)] or found
    distinct: dict[str, Instance] = {}
    for each in used or [Instance(system.stem, Settings())]:
        distinct.setdefault(os.path.realpath(each.settings.state_folders()[0]), each)
    return list(distinct.values())


def _read(file: Path, units_folder: Path, of_system: bool) -> Instance:
    try:
        settings = loader.load(file)
    except loader.SettingsError as error:
        return Instance(file.stem, Settings(state_dir=units_folder if of_system else file), str(error))
    return Instance(file.stem, Settings(state_dir=units_folder) if of_system and not settings.state_dir else settings)


def _of_folder(folder: Path, states: Path) -> Instance:
    return Instance(loader.DEFAULT_FILE.stem if folder == states else folder.name, Settings(state_dir=folder))


def _has_run(instance: Instance) -> bool:
    """Also true of a folder that this account can't look into."""
    for folder in instance.settings.state_folders():
        try:
            if {SOCKET_NAME, "history.db"} & set(os.listdir(folder)):
                return True
        except FileNotFoundError:
            continue
        except OSError:
            return True
    return False
