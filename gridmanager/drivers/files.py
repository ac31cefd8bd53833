"""The files that a job names. All of this runs as its owner."""

import errno
import os
import re
import stat
from collections.abc import Iterator

from gridmanager.bindings.ads import Ad, has, number, text, value

_URL = re.compile(r"[a-zA-Z][\w+.-]*://")
_REMAP = re.compile(r"((?:\\=|[^;=])+)=((?:\\;|[^;])*)")  # A backslash escapes only what would end the name or path.


def sent_as(ad: Ad, name: str) -> str:
    """The job's attribute that becomes `name` at the site."""
    return f"remote_{name}" if has(ad, f"remote_{name}") else name


def _in_iwd(ad: Ad, path: str) -> str:
    return os.path.join("/", text(ad, sent_as(ad, "Iwd")) or "", path)


def iwd_of(ad: Ad) -> str:
    return _in_iwd(ad, "")


def listed(ad: Ad, name: str) -> list[str]:
    return [entry.strip() for entry in (text(ad, name) or "").split(",") if entry.strip()]


def _transfers(ad: Ad, what: str) -> bool:
    return value(ad, sent_as(ad, f"Transfer{what}")) is not False


def is_file(path: str | None) -> bool:
    return bool(path and path != os.devnull and not _URL.match(path))


def executable(ad: Ad, spool: str | None) -> str:
    """`copy_to_spool` leaves no trace in the ad: the copy is simply there, in the `spool` of the job's own schedd."""
    cluster = number(ad, "ClusterId") or 0
    spooled = f"{spool}/{cluster % 10000}/cluster{cluster}.ickpt.subproc0"
    if spool and os.path.exists(spooled):
        return spooled
    command = text(ad, "Cmd") or ""
    if is_file(command) and value(ad, "TransferExecutable") is not False:
        return os.path.join("/", text(ad, "Iwd") or "", command)
    return command


def inputs(ad: Ad) -> list[str]:
    """`transfer_input_files`, with each `folder/` replaced by what it holds."""
    expanded = []
    for entry in listed(ad, sent_as(ad, "TransferInput")):
        if entry.endswith("/") and is_file(entry):
            expanded += [entry + name for name in sorted(os.listdir(_in_iwd(ad, entry)))]
        else:
            expanded.append(entry)
    return expanded


def input_problem(ad: Ad, spool: str | None) -> str | None:
    try:
        paths = inputs(ad)
        if awkward := next((each for each in paths if "," in each or each != each.strip()), None):
            return f"transfer_input_files can't name {awkward!r}: list its folder without the / at the end"
        if _transfers(ad, "Executable"):
            paths.append(text(ad, "remote_Cmd") or executable(ad, spool))
        if _transfers(ad, "In"):
            paths.append(text(ad, sent_as(ad, "In")) or "")
        for path in (_in_iwd(ad, each) for each in paths if is_file(each)):
            descriptor = open_to_read(path)
            mode = os.fstat(descriptor).st_mode
            os.close(descriptor)
            if not (stat.S_ISREG(mode) or stat.S_ISDIR(mode)):
                return f"{path} is neither a file nor a folder"
    except OSError as error:
        return f"can't read {error.filename}: {error.strerror}"
    return None


def open_to_read(path: str) -> int:
    return os.open(path, os.O_RDONLY | os.O_NONBLOCK | os.O_NOCTTY)


def remaps(rules: str | None) -> dict[str, str]:
    """From `transfer_output_remaps`: paths by name."""
    pairs = _REMAP.findall(rules or "")
    return {name.strip().replace("\\=", "="): path.strip().replace("\\;", ";") for name, path in pairs}


def _outputs(ad: Ad, copy: Ad) -> list[str]:
    """Where the files that the site has named will land."""
    places = remaps(text(ad, sent_as(ad, "TransferOutputRemaps")))
    streams = [text(ad, sent_as(ad, name)) for name in ("Out", "Err") if _transfers(ad, name)]
    # A site that passes the job on to a batch system doesn't say what it has spooled.
    asked = [os.path.basename(each.rstrip("/")) for each in listed(ad, sent_as(ad, "TransferOutput"))]
    names = [each for each in listed(copy, "SpooledOutputFiles") or asked if not each.startswith("_condor_std")]
    paths = [*streams, *(places.get(name, name) for name in names)]
    return [_in_iwd(ad, path) for path in paths if path and is_file(path)]


def output_problem(ad: Ad, copy: Ad) -> str | None:
    return write_problem(_outputs(ad, copy))


def write_problem(paths: list[str]) -> str | None:
    for path in paths:
        # A transfer makes the missing folders on the way.
        nearest = path
        while not os.path.lexists(nearest):
            nearest = os.path.dirname(nearest)
        if os.access(nearest, os.W_OK):
            continue
        if os.path.exists(nearest) and os.statvfs(nearest).f_flag & os.ST_RDONLY:
            return (
                f"can't write {path}: {nearest} is read-only for the service. If its owner can write there,"
                " ReadOnlyPaths in gridmanager's systemd unit covers it: add it to ReadWritePaths"
            )
        return f"can't write {path}: {nearest} is not writable by the job's owner"
    return None


def make_durable(jobs: list[tuple[Ad, Ad]]) -> list[str | None]:
    """Flushes fetched output to disk. Gives, for each local ad and its copy, why the site's copy must be kept."""
    return flush_all([(_outputs(ad, copy), iwd_of(ad)) for ad, copy in jobs])


def flush_all(jobs: list[tuple[list[str], str]]) -> list[str | None]:
    """The same, for each job's paths and its folder."""
    flushed: dict[str, str | None] = {}  # Jobs share folders.
    problems = []
    for outputs, iwd in jobs:
        paths = list(dict.fromkeys(each for path in outputs for each in _made_for(path, iwd)))
        flushed.update((path, _flush(path)) for path in paths if path not in flushed)
        problems.append(next(filter(None, map(flushed.get, paths)), None))
    return problems


def _made_for(path: str, iwd: str) -> Iterator[str]:
    """The path, all that is in it, and the folders that a transfer may have made on the way to it."""
    for folder, _, names in os.walk(path):
        yield from (folder, *(os.path.join(folder, name) for name in names))
    yield path
    while path.strip("/") and not iwd.startswith(os.path.join(path, "")):
        yield (path := os.path.dirname(path))


def _flush(path: str) -> str | None:
    try:
        descriptor = open_to_read(path)
        try:
            os.fsync(descriptor)
        finally:
            os.close(descriptor)
    except PermissionError:
        if not os.path.isdir(path):  # Above a folder of one's own, there may be others that one can only pass through.
            os.sync()  # The job has made a file that its owner can't read.
    except OSError as error:
        # A job needn't make every file that it names, and a pipe or a device has nothing to flush.
        if error.errno not in (errno.ENOENT, errno.EINVAL, errno.ENXIO):
            return f"can't flush {path} to disk: {error.strerror}"
    return None
