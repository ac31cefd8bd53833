"""A job's arguments and environment, from either of HTCondor's two syntaxes. A `prefix` goes before each attribute."""

import re

from gridmanager.bindings.ads import Ad, text
from gridmanager.drivers.transfers import UnfitError

_WORD = re.compile(r"(?:'(?:[^']|'')*'|[^\s'])+|(')", re.ASCII)
_QUOTED = re.compile(r"'((?:[^']|'')*)'")


def words(line: str, what: str) -> list[str]:
    """HTCondor's newer syntax for arguments and the environment: single quotes protect, and two stand for one."""
    found = list(_WORD.finditer(line))
    if any(each[1] for each in found):
        raise UnfitError("a quote is not closed", f"Failed to read job {what}")
    return [_QUOTED.sub(lambda quoted: quoted[1].replace("''", "'"), each[0]) for each in found]


def arguments(ad: Ad, prefix: str = "") -> list[str]:
    new = text(ad, f"{prefix}Arguments")
    return re.findall(r"\S+", text(ad, f"{prefix}Args") or "", re.ASCII) if new is None else words(new, "arguments")


def environment(ad: Ad, prefix: str = "") -> dict[str, str]:
    new, old = text(ad, f"{prefix}Environment"), text(ad, f"{prefix}Env") or ""
    entries = old.split(text(ad, f"{prefix}EnvDelim") or ";") if new is None else words(new, "environment")
    return dict(each.lstrip().partition("=")[::2] for each in entries if each.strip())
