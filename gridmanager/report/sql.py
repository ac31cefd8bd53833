"""What the parts of the history's SQLite file share."""

import sqlite3
from pathlib import Path
from typing import TypeAlias

Value: TypeAlias = str | bytes | int | float | None

LOCK_PATIENCE = 1.0  # Seconds: outlasts a glance with the sqlite3 shell, and keeps `flush` prompt.


class Damaged(Exception):
    """The file is not a usable history, though SQLite itself has no complaint."""


def connect(path: Path, options: str) -> sqlite3.Connection:
    connection = sqlite3.connect(f"{path.as_uri()}?{options}", LOCK_PATIENCE, uri=True, check_same_thread=False)
    connection.text_factory = _text
    return connection


def raw(*texts: str) -> list[bytes]:
    """Text as bytes, because sqlite3 refuses the lone surrogates that stand for a name that isn't UTF-8."""
    return [text.encode(errors="surrogatepass") for text in texts]


def storable(value: Value) -> Value:
    """The value with `?` for each lone surrogate, which sqlite3 would refuse."""
    return value.encode(errors="replace").decode() if isinstance(value, str) and not value.isascii() else value


def _text(stored: bytes) -> str:
    try:
        return stored.decode(errors="surrogatepass")
    except UnicodeDecodeError as error:
        raise Damaged("it holds garbled text") from error
