"""What must survive a restart although neither queue holds it."""

from collections.abc import Mapping
from typing import Protocol


class Facts(Protocol):
    def facts(self, kind: str) -> Mapping[str, str]: ...
    def set_fact(self, kind: str, key: str, value: str) -> None: ...
    def drop_fact(self, kind: str, key: str) -> None: ...
    async def flush(self) -> bool: ...


def is_news(store: Facts, kind: str, key: str, value: str = "") -> bool:
    """True the first time, restarts included, until the fact is dropped."""
    if key in store.facts(kind):
        return False
    store.set_fact(kind, key, value)
    return True


class Unsaved:
    """Facts that last as long as the process."""

    def __init__(self) -> None:
        self._facts: dict[str, dict[str, str]] = {}

    def facts(self, kind: str) -> Mapping[str, str]:
        return self._facts.setdefault(kind, {})

    def set_fact(self, kind: str, key: str, value: str) -> None:
        self._facts.setdefault(kind, {})[key] = value

    def drop_fact(self, kind: str, key: str) -> None:
        self._facts.get(kind, {}).pop(key, None)

    async def flush(self) -> bool:
        return True
