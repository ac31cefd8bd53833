"""The drains that commands gave. They are orders, so they have a file of their own and outlive the history."""

import asyncio
import os
from collections.abc import Callable, Mapping
from pathlib import Path

import msgspec

from gridmanager.core.downtimes import Drain
from gridmanager.disk import flush_folder

NAME = "drains.json"
VERSION = 1
PATIENCE = 20.0  # Seconds that `flush` gives a disk that hangs.


class UnreadableDrains(Exception):
    """The message says why, and what to do."""


class _Stored(msgspec.Struct):
    format: int
    drains: dict[str, dict[str, Drain]]


class DrainFile:
    """Facts whose values are drains, as JSON. `on_save` is told why a save failed, or None if it did not."""

    def __init__(self, folder: Path, on_save: Callable[[str | None], None]) -> None:
        self._path, self._on_save = folder.absolute() / NAME, on_save
        self._drains = self._load()
        self._saved = self._text()
        self._turn = asyncio.Lock()
        self._saving: set[asyncio.Task[bool]] = set()

    def facts(self, kind: str) -> Mapping[str, str]:
        return {key: msgspec.json.encode(drain).decode() for key, drain in self._drains.get(kind, {}).items()}

    def set_fact(self, kind: str, key: str, value: str) -> None:
        self._drains.setdefault(kind, {})[key] = msgspec.json.decode(value, type=Drain)

    def drop_fact(self, kind: str, key: str) -> None:
        self._drains.get(kind, {}).pop(key, None)

    async def flush(self) -> bool:
        """Whether everything so far is durably on disk. A save that has begun is never cut short."""
        save = asyncio.create_task(self._save())
        self._saving.add(save)
        save.add_done_callback(self._saving.discard)
        await asyncio.wait([save], timeout=PATIENCE)
        return save.done() and save.result()

    def _load(self) -> dict[str, dict[str, Drain]]:
        try:
            stored = msgspec.json.decode(self._path.read_bytes(), type=_Stored)
        except FileNotFoundError:
            return {}
        except (OSError, msgspec.DecodeError, UnicodeDecodeError) as error:
            cure = "Mend it, or move it away and drain those sites again"
            raise UnreadableDrains(f"{self._path} can't be read, so the drains aren't known: {error}. {cure}") from None
        if stored.format > VERSION:
            raise UnreadableDrains(f"{self._path} is from a later release: upgrade gridmanager, or move the file away")
        return stored.drains

    def _text(self) -> bytes:
        return msgspec.json.format(msgspec.json.encode(_Stored(VERSION, self._drains))) + b"\n"

    async def _save(self) -> bool:
        async with self._turn:
            if (text := self._text()) == self._saved:
                return True
            try:
                await asyncio.to_thread(self._write, text)
            except OSError as error:
                self._saved = b""  # The file may be the old one or the new.
                self._on_save(f"{self._path}: {error.strerror}")
                return False
            self._saved = text
            self._on_save(None)
            return True

    def _write(self, text: bytes) -> None:
        draft = Path(f"{self._path}.new")
        with open(os.open(draft, os.O_WRONLY | os.O_CREAT | os.O_TRUNC, 0o600), "wb") as file:
            file.write(text)
            file.flush()
            os.fsync(file.fileno())
        draft.rename(self._path)
        flush_folder(self._path.parent)
