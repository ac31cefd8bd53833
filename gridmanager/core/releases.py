"""HTCondor's release numbers, for the behaviour that differs between them."""

import re


def release_of(version: str) -> tuple[int, ...]:
    """From a daemon's `CondorVersion`. It is empty if that has no number."""
    return tuple(int(each) for each in re.findall(r"\d+", version)[:3])
