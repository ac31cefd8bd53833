"""HTCondor's own configuration, as this process last read it."""

from typing import Any

import htcondor2


def configured(name: str, default: object = None) -> Any:
    """The setting, in the type that HTCondor gives it."""
    return htcondor2.param.get(name, default)
