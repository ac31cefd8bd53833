"""Finds what a service that runs as root would rely on although another account can change it."""

import os
import pwd
import shutil
import stat
from collections.abc import Iterator
from pathlib import Path

from gridmanager.service.api.protocol import SOCKET_NAME
from gridmanager.settings.schema import Settings

_SHARED = stat.S_IWGRP | stat.S_IWOTH


def of_state(folder: Path) -> list[str]:
    """Folders within it are left out: they may be other instances'."""
    inside = folder.glob("*") if os.path.isdir(folder) else ()
    files = [each for each in inside if each.name != SOCKET_NAME and not os.path.isdir(each)]
    return _complaints("state_dir", [folder, *files], to_be_made=True)[:1]


def of_settings(settings: Settings, file: Path | None) -> list[str]:
    """Whoever can change the file can name a hook. The log is opened afresh once rotated, so its place counts."""
    programs = [Path(shutil.which(hook.command[0]) or hook.command[0]) for hook in settings.hooks]
    return [
        *_complaints("the settings file", [file] if file else []),
        *_complaints("log.file", [_holding_log(settings.log.file.absolute().parent)] if settings.log.file else []),
        *_complaints("hooks", [each for each in programs if each.is_absolute() or len(each.parts) > 1]),
    ]


def _holding_log(folder: Path) -> Path:
    """The log is opened with care in a folder that others can write to. But nobody else may replace the folder."""
    is_there = folder.is_dir() and not folder.is_symlink()
    return folder.parent if is_there and not folder.parent.stat().st_mode & _SHARED else folder


def _complaints(setting: str, paths: list[Path], to_be_made: bool = False) -> list[str]:
    if os.geteuid() != 0:
        return []
    return [
        f"{setting}: {flaw}, so root can't rely on {path}. Let only root write there, or use another place"
        for path in paths
        if (flaw := _flaw(path.absolute(), to_be_made))
    ]


def _flaw(path: Path, to_be_made: bool) -> str | None:
    """A folder such as /tmp will do on the way, since nobody else can replace what root has there."""
    real = Path(os.path.realpath(path))
    last = real if to_be_made else next(each for each in (real, *real.parents) if os.path.exists(each))
    for place, status in _way(path, set()):
        if status.st_uid != 0:
            return f"{place} belongs to {_name(status.st_uid)}"
        if status.st_mode & _SHARED and not stat.S_ISLNK(status.st_mode):
            is_sticky = stat.S_ISDIR(status.st_mode) and status.st_mode & stat.S_ISVTX
            if not is_sticky or Path(os.path.realpath(place)) == last:
                return f"other accounts can write to {place}"
    return None


def _way(path: Path, followed: set[int]) -> Iterator[tuple[Path, os.stat_result]]:
    """All that is there between the root and the path, and on the way of each link."""
    for place in (*reversed(path.parents), path):
        try:
            status = os.lstat(place)
        except (OSError, ValueError):
            return
        yield place, status
        if stat.S_ISLNK(status.st_mode) and status.st_ino not in followed:
            yield from _way(place.parent / place.readlink(), followed | {status.st_ino})


def _name(uid: int) -> str:
    try:
        return pwd.getpwuid(uid).pw_name
    except KeyError:
        return f"uid {uid}"
