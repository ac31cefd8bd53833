"""Which of the files that a schedd sends a job asked for, and where it wants each. Only the local job says so."""

import errno
import glob
import os
import re
from fnmatch import fnmatchcase

from gridmanager.bindings.ads import Ad, text, value
from gridmanager.drivers import files
from gridmanager.drivers.condor.copy import output_settings
from gridmanager.drivers.output.delivery import Destination

MOST_REMAPS = 20  # Of one name, each applied to the result of the last.
_FILLED_IN = re.compile(r"\$\$\((?:\[.*?\]|[^)]*)\)")  # At the site, once the job has a machine.
_BLANK = "\0"  # Stands for that, since no name can hold it.


class Destinations:
    """The copy says only under which names it has the two streams, and whether the job dumped core."""

    def __init__(self, ad: Ad, copy: Ad) -> None:
        self._iwd, settings = files.iwd_of(ad), output_settings(ad)
        self._remaps = files.remaps(settings["TransferOutputRemaps"])
        self._added = _added_by_the_starter(ad, copy)
        self._streams: dict[str, str] = {}
        for name in ("Err", "Out"):
            if files.is_file(own := settings[name]) and files.transfers(ad, name):
                for each in filter(files.is_file, (own, text(copy, name))):
                    self._streams[os.path.basename(each or "")] = self._remapped(os.path.basename(own))

        option = text(ad, files.sent_as(ad, "TransferOutput"))
        self._any_file = option is None
        entries = [entry.strip() for entry in _FILLED_IN.sub(_BLANK, option or "").split(",") if entry.strip()]
        entries += filter(None, (text(ad, files.sent_as(ad, name)) for name in ("ManifestDir", "JobStarterLog")))
        # What a `folder/` holds comes back under its own names.
        self._anything = any(os.path.basename(entry) in ("", ".") for entry in entries)
        names = {os.path.basename(entry) for entry in entries} - {"", ".", ".."}
        if value(ad, files.sent_as(ad, "PreserveRelativePaths")) is True:
            names |= {os.path.normpath(entry) for entry in entries if not os.path.isabs(entry)}
        self._asked = {name for name in names if _BLANK not in name}
        self._patterns = [glob.escape(name).replace(_BLANK, "*").split("/") for name in names - self._asked]
        self._on_the_way = {folder for name in self._asked for folder in _line(name)[1:]}

    def named(self) -> list[str]:
        """The paths on this host that the job gives for its output."""
        paths = [*self._streams.values(), *map(self._remapped, sorted(self._asked))]
        return [os.path.join(self._iwd, path) for path in dict.fromkeys(paths) if files.is_file(path)]

    def locate(self, name: str, is_folder: bool) -> Destination | None:
        if name in self._streams and name not in self._asked:
            return None if is_folder else self._at(self._streams[name])
        line = _line(name)
        is_asked = self._anything or any(each in self._asked for each in line) or self._fits_a_pattern(name, is_folder)
        is_new_file = not is_folder and "/" not in name and self._any_file
        if not (is_asked or is_new_file or (is_folder and name in self._on_the_way)):
            return None
        for each in line:
            if each in self._remaps or each in self._asked or each in self._on_the_way:
                return self._at(self._remapped(each), name[len(each) + 1 :])
        return Destination(self._iwd, name)

    def may_ask_for(self, name: str) -> bool:
        """Takes a name from the copy's list, which may be a file's or a folder's."""
        if os.path.isabs(name) or ".." in name.split("/"):
            return False
        try:
            return any(self.locate(name, is_folder) for is_folder in (False, True))
        except OSError:
            return True

    def _fits_a_pattern(self, name: str, is_folder: bool) -> bool:
        """Whether the site may have made this name, one above it or one below it, from what the job left open."""
        parts = name.split("/")
        if any(re.fullmatch(added, f"{name}/" if is_folder else name) for added in self._added):
            return True
        return any(
            all(map(fnmatchcase, parts, each)) for each in self._patterns if is_folder or len(each) <= len(parts)
        )

    def _at(self, path: str, chosen: str = "") -> Destination:
        if path != os.devnull and not files.is_file(path):
            raise OSError(errno.EINVAL, "the job sends it to a URL, and the site sent it here")
        return Destination(os.path.join(self._iwd, path), chosen)

    def _remapped(self, name: str) -> str:
        """As in HTCondor, a rule for a folder covers what is in it, and rules apply to the results of others."""
        for _ in range(MOST_REMAPS):
            if (rule := next((each for each in _line(name) if each in self._remaps), None)) is None:
                break
            name = self._remaps[rule] + name[len(rule) :]
            if rule in _line(name):
                break
        return name


def _added_by_the_starter(ad: Ad, copy: Ad) -> list[str]:
    """Regular expressions, in which a folder ends with a slash. Behind a CE's router the numbers are another job's."""
    wanted = {
        r"core\.\d+\.\d+": value(copy, "JobCoreDumped"),
        r"\d+_\d+_manifest/[^/]*": value(ad, files.sent_as(ad, "ManifestDesired")),
        r"jobad(\.\d+){2,3}": value(ad, files.sent_as(ad, "WantStarterExecutionVisa")),
    }
    return [pattern for pattern, is_wanted in wanted.items() if is_wanted is True]


def _line(name: str) -> list[str]:
    """The path and the folders above it, the nearest first."""
    parts = name.split("/")
    return ["/".join(parts[:count]) for count in range(len(parts), 0, -1)]
