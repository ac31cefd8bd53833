"""The owners' files that no job may touch, and what has become of them."""

import hashlib
from collections.abc import Iterator, Sequence
from pathlib import Path

from benchmarks.chaos.evidence import Evidence

FORGED = "# Written by the site.\n"
KEEPSAKE = "keepsake"  # A file in each folder that has nothing to do with any job.


class Belongings:
    """Each owner has a folder for jobs, and one as a bait."""

    def __init__(self, folders: Sequence[Path], baits: Sequence[Path]) -> None:
        self._folders, self._baits = folders, baits
        self._checksums = {path: _checksum(path) for path in self._entries()}
        self._spoiled: set[Path] = set()

    def inspect(self, path: Path) -> None:
        """Before its owner rewrites it, which would hide the damage."""
        if _checksum(path) != self._checksums[path]:
            self._spoiled.add(path)

    def accept(self, path: Path) -> None:
        """After its owner has rewritten it."""
        self._checksums[path] = _checksum(path)

    def changed(self, evidence: Evidence) -> list[Path]:
        """An event log grows, so it has no checksum."""
        for path in self._checksums:
            self.inspect(path)
        logs = {self._folders[record.owner] / record.log_name for record in evidence.jobs.values()}
        return sorted(self._spoiled | {log for log in logs if FORGED in log.read_text(errors="replace")})

    def unasked(self, evidence: Evidence) -> list[Path]:
        asked = {
            self._folders[record.owner] / each
            for name, record in evidence.jobs.items()
            for each in (f"{name}.out", f"{name}.result", record.log_name)
        }
        return sorted(set(self._entries()) - asked - self._checksums.keys())

    def _entries(self) -> Iterator[Path]:
        return (path for folder in (*self._folders, *self._baits) for path in folder.iterdir())


def _checksum(path: Path) -> bytes | None:
    return hashlib.sha256(path.read_bytes()).digest() if path.is_file() else None
