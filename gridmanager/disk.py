"""Makes changes to files outlast a power cut."""

import os
from pathlib import Path


def flush_folder(path: str | Path) -> None:
    """A file's new name is on disk only once its folder is."""
    descriptor = os.open(path, os.O_RDONLY | os.O_DIRECTORY)
    try:
        os.fsync(descriptor)
    finally:
        os.close(descriptor)
