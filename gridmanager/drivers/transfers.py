"""Which files a job takes and leaves, under which names in its folder at a site. All of this runs as its owner."""

import os
import stat
from collections.abc import Iterator, Mapping
from typing import NamedTuple

from gridmanager.bindings.ads import Ad, text, value
from gridmanager.drivers import files
from gridmanager.drivers.interface import GridType

STAGE_IN_FAILED, STAGE_OUT_FAILED = GridType.input_failure, GridType.output_failure


class UnfitError(ValueError):
    """The job can't go as it is. The message says why. `heading` is the one that stock gives its hold reason."""

    def __init__(self, problem: str, heading: str | None = None) -> None:
        super().__init__(problem)
        self.heading = heading


class File(NamedTuple):
    """`name` is relative to the job's folder at the site, and `place` is a path or a URL."""

    name: str
    place: str
    size: int = 0
    executable: bool = False

    @property
    def is_url(self) -> bool:
        return not self.place.startswith("/")


def iwd(ad: Ad) -> str:
    return os.path.join("/", text(ad, "Iwd") or "", "")


def _place(ad: Ad, path: str) -> str:
    return os.path.join(iwd(ad), path) if files.is_file(path) else path


def stream(ad: Ad, name: str) -> str | None:
    """The job's `In`, `Out` or `Err`, if it has one."""
    path = text(ad, name)
    return path if path and path != os.devnull else None


def program(ad: Ad, spool: str | None) -> File | None:
    if value(ad, "TransferExecutable") is False:
        return None
    path = files.executable(ad, spool)
    return File(os.path.basename(path), path, executable=True)


def inputs(ad: Ad, spool: str | None) -> list[File]:
    entries = files.listed(ad, "TransferInput")
    if (stdin := stream(ad, "In")) and value(ad, "TransferIn") is not False:
        entries.append(stdin)
    named = [File(os.path.basename(entry), _place(ad, entry)) for entry in entries]
    found: dict[str, File] = {}
    try:
        for file in (each for top in (*named, program(ad, spool)) if top for each in _expanded(top)):
            if file.name in found and os.path.normpath(found[file.name].place) != os.path.normpath(file.place):
                raise UnfitError(f"{found[file.name].place} and {file.place} would both be {file.name} at the site")
            found[_checked(file.name)] = file
    except OSError as error:
        raise UnfitError(f"can't read {error.filename}: {error.strerror}", STAGE_IN_FAILED) from None
    except UnfitError as error:
        raise UnfitError(str(error), STAGE_IN_FAILED) from None
    return list(found.values())


def _expanded(file: File) -> Iterator[File]:
    """A `folder/` has no name, so what it holds goes to the top."""
    if file.is_url:
        yield file
        return
    descriptor = files.open_to_read(file.place)
    status = os.fstat(descriptor)
    os.close(descriptor)
    if stat.S_ISREG(status.st_mode):
        yield file._replace(size=status.st_size)
    elif not stat.S_ISDIR(status.st_mode) or file.executable:
        raise UnfitError(f"{file.place} is not a file")
    else:
        for name in files.contents(file.place):
            path = os.path.join(file.place, name)
            if os.path.islink(path) and os.path.isdir(path):
                raise UnfitError(f"{path} is a link to a folder, which can't be sent")
            yield from _expanded(File(os.path.join(file.name, name), path))


def outputs(ad: Ad, streams: Mapping[str, str]) -> list[File]:
    """`streams` are the names of `Out` and `Err` at the site."""
    remaps = files.remaps(text(ad, "TransferOutputRemaps"))
    names = dict.fromkeys(_checked(os.path.normpath(entry)) for entry in files.listed(ad, "TransferOutput"))
    found = [File(name, _place(ad, remaps.get(name) or os.path.basename(name))) for name in names]
    for attribute, name in streams.items():
        if (path := stream(ad, attribute)) and value(ad, f"Transfer{attribute}") is not False:
            found.append(File(name, _place(ad, path)))
    return found


def is_plain(name: str) -> bool:
    """Whether it is one step of a path, and leads neither up nor out."""
    return name not in ("", ".", "..") and "/" not in name and "\0" not in name


def _checked(name: str) -> str:
    """Sites keep their lists of files a line to each."""
    if not all(map(is_plain, name.split("/"))) or not name.isprintable():
        raise UnfitError(f"{name!r} can't be the name of a file in the job's folder at the site")
    return name
