"""HTCondor's release numbers, for the behaviour that differs between them."""

import re

BINDING = "SEC_FS_ENFORCE_CHANNEL_BINDING"
WITHOUT_BINDING = f"{BINDING} = false"
_BINDS_FROM = ((24, 0, 22), (24, 12, 22), (25, 0, 12))  # In the series before 25.11.1 that were given it later.


def release_of(version: str) -> tuple[int, ...]:
    """From a daemon's `CondorVersion`. It is empty if that has no number."""
    return tuple(int(each) for each in re.findall(r"\d+", version)[:3])


def binds_channels(version: str) -> bool:
    """Whether that release can take part in FS authentication with channel binding, on which the bindings insist."""
    release = release_of(version)
    return release >= (25, 11, 1) or any(release[:2] == each[:2] and release >= each for each in _BINDS_FROM)
