"""The files that a job names. All of this runs as its owner."""

import os
import re
import stat

from gridmanager.bindings.ads import Ad, has, number, text, value
from gridmanager.drivers.output.staging import PREFIX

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


def transfers(ad: Ad, what: str) -> bool:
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
            expanded += [entry + name for name in contents(_in_iwd(ad, entry))]
        else:
            expanded.append(entry)
    return expanded


def contents(folder: str) -> list[str]:
    """Less any staging folder, in which another job's output is arriving."""
    return sorted(name for name in os.listdir(folder) if not name.startswith(PREFIX))


def input_problem(ad: Ad, spool: str | None) -> str | None:
    try:
        paths = inputs(ad)
        if awkward := next((each for each in paths if "," in each or each != each.strip()), None):
            return f"transfer_input_files can't name {awkward!r}: list its folder without the / at the end"
        if transfers(ad, "Executable"):
            paths.append(text(ad, "remote_Cmd") or executable(ad, spool))
        if transfers(ad, "In"):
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
    """From `transfer_output_remaps`: paths by name. Of two rules for a name, HTCondor takes the first."""
    pairs = reversed(_REMAP.findall(rules or ""))
    return {name.strip().replace("\\=", "="): path.strip().replace("\\;", ";") for name, path in pairs}
