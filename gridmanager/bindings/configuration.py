"""HTCondor's own configuration, as this process last read it."""

import os
from collections.abc import Mapping
from typing import Any

import htcondor2

assumed: set[str] = set()  # The settings that have the stock gridmanager's value in this process.


def configured(name: str, default: object = None) -> Any:
    """The setting, in the type that HTCondor gives it."""
    try:
        return htcondor2.param.get(name, default)
    except UnicodeDecodeError as error:
        return os.fsdecode(error.object)


def is_on(name: str, default: bool = False) -> bool:
    """A setting that is not in HTCondor's table of types comes as text, and "false" would count as true."""
    return str(configured(name, default)).strip().lower() in ("true", "1")


def configured_list(name: str) -> list[str]:
    return str(configured(name) or "").replace(",", " ").split()


def override(name: str, value: str) -> None:
    """For this process, until it reads the configuration again. A value for tools would hide a general one."""
    htcondor2.param[name] = htcondor2.param[f"TOOL.{name}"] = value


def assume(settings: Mapping[str, str]) -> None:
    """Takes the values that the administrator has given the stock gridmanager or its GAHP servers."""
    assumed.update(settings)
    for name, value in settings.items():
        os.environ[f"GRIDMANAGER_{name}"] = value  # The bindings take no text that isn't UTF-8.
        override(name, f"$ENV(GRIDMANAGER_{name})")


def use_all_ports() -> None:
    """Call it before the first connection.

    Each connection holds its port for a minute after it ends. With SO_REUSEADDR, which only a listener needs, Linux
    searches half as many ports before it looks further. Within a configured range, HTCondor does its own search.
    """
    if not any(configured(name) for name in ("LOWPORT", "IN_LOWPORT", "OUT_LOWPORT")):
        override("ALWAYS_REUSEADDR", "false")
