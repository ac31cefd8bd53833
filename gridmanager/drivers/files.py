"""The files that a job names. All of this runs as its owner."""

import contextlib
import os
import re
import stat

from gridmanager.bindings.ads import Ad, number, text, value
from gridmanager.bindings.configuration import configured

_URL = re.compile(r"[a-zA-Z][\w+.-]*://")
_REMAP = re.compile(r"((?:\\=|[^;=])+)=((?:\\;|[^;])*)")  # A backslash escapes only what would end the name or path.


def _in_iwd(ad: Ad, path: str) -> str:
    return os.path.join(text(ad, "Iwd") or "/", path)


def _listed(ad: Ad, name: str) -> list[str]:
    return [entry.strip() for entry in (text(ad, name) or "").split(",") if entry.strip()]


def _is_file(path: str | None) -> bool:
    return bool(path and path != os.devnull and not _URL.match(path))


def executable(ad: Ad) -> str:
    """`copy_to_spool` leaves no trace in the ad: the copy is simply there."""
    cluster = number(ad, "ClusterId") or 0
    spooled = f"{configured('SPOOL')}/{cluster % 10000}/cluster{cluster}.ickpt.subproc0"
    if os.access(spooled, os.R_OK):
        return spooled
    command = text(ad, "Cmd") or ""
    return _in_iwd(ad, command) if _is_file(command) and value(ad, "TransferExecutable") is not False else command


def expanded_inputs(ad: Ad) -> str | None:
    """`TransferInput` with each `folder/` replaced by what it holds, or None if it names none."""
    entries = _listed(ad, "TransferInput")
    overridden = value(ad, "remote_TransferInput") is not None
    if overridden or not any(entry.endswith("/") and _is_file(entry) for entry in entries):
        return None
    expanded = []
    for entry in entries:
        if entry.endswith("/") and _is_file(entry):
            expanded += [entry + name for name in sorted(os.listdir(_in_iwd(ad, entry)))]
        else:
            expanded.append(entry)
    return ",".join(expanded)


def input_problem(ad: Ad) -> str | None:
    paths = _listed(ad, "remote_TransferInput" if value(ad, "remote_TransferInput") is not None else "TransferInput")
    if value(ad, "TransferExecutable") is not False and value(ad, "remote_Cmd") is None:
        paths.append(executable(ad))
    if value(ad, "TransferIn") is not False:
        paths.append(text(ad, "In") or "")
    for path in (_in_iwd(ad, each) for each in paths if _is_file(each)):
        try:
            descriptor = os.open(path, os.O_RDONLY | os.O_NONBLOCK | os.O_NOCTTY)
        except OSError as error:
            return f"can't read {path}: {error.strerror}"
        mode = os.fstat(descriptor).st_mode
        os.close(descriptor)
        if not (stat.S_ISREG(mode) or stat.S_ISDIR(mode)):
            return f"{path} is neither a file nor a folder"
    return None


def _streams(ad: Ad) -> list[str]:
    wanted = [name for name in ("Out", "Err") if value(ad, f"Transfer{name}") is not False]
    return [_in_iwd(ad, path) for name in wanted if (path := text(ad, name)) and _is_file(path)]


def output_problem(ad: Ad, copy: Ad) -> str | None:
    remaps = _remaps(ad)
    outputs = [_in_iwd(ad, remaps.get(name, name)) for name in _listed(copy, "SpooledOutputFiles")]
    for path in _streams(ad) + [each for each in outputs if "://" not in each and "_condor_std" not in each]:
        # HTCondor makes the missing folders on the way.
        nearest = path
        while not os.path.lexists(nearest):
            nearest = os.path.dirname(nearest)
        if not os.access(nearest, os.W_OK):
            return f"can't write {path}: {nearest} is not writable by the job's owner"
    return None


def _remaps(ad: Ad) -> dict[str, str]:
    pairs = _REMAP.findall(text(ad, "TransferOutputRemaps") or "")
    return {name.strip().replace("\\=", "="): path.strip().replace("\\;", ";") for name, path in pairs}


def make_durable(jobs: list[tuple[Ad, Ad]]) -> None:
    """Flushes the fetched output to disk, since the site's copy is about to go."""
    paths: set[str] = set()
    for ad, copy in jobs:
        remaps = _remaps(ad)
        paths.update(
            _streams(ad), (_in_iwd(ad, remaps.get(each, each)) for each in _listed(copy, "SpooledOutputFiles"))
        )
    for path in (*paths, *{os.path.dirname(path) for path in paths}):
        with contextlib.suppress(OSError):
            descriptor = os.open(path, os.O_RDONLY | os.O_NONBLOCK | os.O_NOCTTY)
            try:
                os.fsync(descriptor)
            finally:
                os.close(descriptor)
