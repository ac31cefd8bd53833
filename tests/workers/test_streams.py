"""Children read the end of whatever a job's owner has made of its stderr, as that owner."""

import asyncio
import contextlib
import os
import pwd
import tempfile
from pathlib import Path

import pytest

from gridmanager.core.failures import Failure
from gridmanager.drivers.requests import FindCauses, ReadEnd, StderrFile
from gridmanager.workers.children import Children
from gridmanager_sandbox.hung_mount import hung_mount

OWNER = "nobody" if os.geteuid() == 0 else pwd.getpwuid(os.geteuid()).pw_name


@pytest.fixture
def folder():
    with tempfile.TemporaryDirectory() as name:
        os.chmod(name, 0o755)
        yield Path(name)


def own(path, content):
    path.write_bytes(content)
    os.chown(path, pwd.getpwnam(OWNER).pw_uid, -1)
    return path


def call(*requests):
    async def main():
        with contextlib.closing(Children()) as children:
            return [await children.call(each, OWNER, None, 120) for each in requests]

    return asyncio.run(main())


def lines(found):
    return [each.line for each in found]


def test_odd_files_say_nothing_and_stop_no_others(folder):
    os.mkfifo(folder / "pipe", 0o666)
    (folder / "endless").symlink_to("/dev/zero")
    (folder / "foreign").symlink_to("/etc/passwd")
    own(folder / "binary", bytes(range(128, 256)) * 500)
    with own(folder / "huge", b"").open("r+b") as file:
        file.seek(2**36)
        file.write(b"\nat the very end\n")
    (folder / "linked").symlink_to(own(folder / "plain", b"one\ncaf\xe9 is closed\n"))
    names = ["pipe", "endless", "foreign", "binary", "absent", ".", "nul\0", "huge", "linked"]
    files = [*(StderrFile(f"{folder}/{name}") for name in names), StderrFile(f"{folder}/plain", written_by=1000)]
    found, foreign = call(FindCauses(OWNER, files), ReadEnd(OWNER, f"{folder}/foreign", 100))
    assert lines(found) == [""] * 7 + ["at the very end", "caf\\xe9 is closed", ""]
    assert foreign.reason.endswith("is a link to another account's file")


@pytest.mark.skipif(os.geteuid() != 0, reason="it takes a second account and a mount")
def test_a_private_file_and_a_mount_that_hangs(folder):
    (folder / "private").write_text("root's own\n")
    (folder / "private").chmod(0o600)
    (folder / "mount").mkdir()
    own(folder / "plain", b"no space\n")
    files = [StderrFile(f"{folder}/{name}") for name in ("private", "plain", "mount/err", "plain")]
    with hung_mount(folder / "mount"):
        found, private = call(FindCauses(OWNER, files), ReadEnd(OWNER, f"{folder}/private", 100))
    assert lines(found) == ["", "no space"]
    assert isinstance(private, Failure) and "Permission denied" in private.reason
