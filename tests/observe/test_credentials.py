"""Each credential is judged by itself, as its owner, and none is ever shown."""

import os
import tempfile
import time
from pathlib import Path

import pytest

from tests.harness.queues import drop
from tests.harness.seeding import local_jobs, seed
from tests.harness.services import alarms, audit, polls, states, watch

ATTRIBUTE = {"token": "scitokens_file", "proxy": "x509userproxy"}


@pytest.mark.parametrize("kind", ["token", "proxy"])
def test_good_expired_and_rotated_credentials(box, access, kind):
    site = box.pool("site", tokens=kind == "token", proxies=kind == "proxy")
    write, owners = getattr(box, kind), (box.owners[0], box.owners[-1])
    first, second = (write(box.workdir(owner) / kind, owner) for owner in owners)
    [one] = seed(box, access, site, 1, owners[0], f"{ATTRIBUTE[kind]} = {first}")
    [two] = seed(box, access, site, 1, owners[1], f"{ATTRIBUTE[kind]} = {second}")
    write(second, owners[1], lifetime=-60)
    secrets = [first.read_text(), second.read_text()]
    service = watch(box, access).start()

    assert "expired at" in service.wait_event("resource_denied", credential=str(second))["reason"]
    polls(service, site)
    assert states(service.jobs()) == {one.id: ("found", "IDLE"), two.id: ("found", "IDLE")}

    write(second, owners[1])
    service.wait_event("resource_up", credential=str(second))
    write(first, owners[0], subject="stranger")  # The one that the polls have used so far.
    assert "the site refuses it" in service.wait_event("resource_denied", credential=str(first))["reason"]
    drop(site, one.remote_id)
    service.wait_event("job_missing", job=one.id)
    secrets += [first.read_text(), second.read_text()]

    write(first, owners[0])
    service.wait_event("resource_up", credential=str(first))
    assert {row["state"] for row in service.status()["resources"]} == {"up"}
    assert [name for name, _ in alarms(service)] == ["resource_denied", "resource_denied", "job_missing"]
    service.stop()
    written = b"".join(path.read_bytes() for path in service.folder.rglob("*") if path.is_file())
    pieces = [piece for secret in secrets for piece in secret.replace(".", "\n").split("\n") if len(piece) > 40]
    assert pieces
    assert not [piece for piece in pieces if piece.encode() in written]


def test_each_unusable_file_denies_only_its_own_resource(box, access):
    site, owner = box.pool("site", tokens=True), box.owners[0]
    folder = box.workdir(owner)
    box.token(folder / "good", owner)
    locked = box.token(folder / "locked", owner)
    locked.chmod(0)  # Root could still read it.
    (folder / "empty").write_text("\n")
    (folder / "prose").write_text("correct horse battery staple\n")
    os.mkfifo(folder / "pipe")
    expected = {
        "good": "up: None",
        "locked": "is not readable by its job's owner",
        "absent": "No such file",
        "empty": "is empty",
        "prose": "does not hold a token",
        "pipe": "is not a regular file",
        "": "denied: the site refuses it: authentication failed",
    }
    [pair] = seed(box, access, site, extra='+ScitokensFile = "{}"'.format(folder / "good"))
    for name in list(expected)[1:]:
        local_jobs(box, access, site.resource, extra=f'+ScitokensFile = "{name and folder / name}"')

    status, report = audit(watch(box, access))

    rows = {os.path.basename(row["credential"] or ""): row for row in report["resources"]}
    assert (status, rows.keys()) == (1, expected.keys())
    for name, words in expected.items():
        assert words in f"{rows[name]['state']}: {rows[name]['reason']}"
        assert rows[name]["state"] == ("up" if name == "good" else "denied")
    assert states(report["jobs"])[pair.id] == ("found", "IDLE")
    assert "horse" not in str(report)


@pytest.fixture
def memory_folder():
    """On a busy disk, a rewrite can stall for longer than the moment that a test means it to take."""
    with tempfile.TemporaryDirectory(dir="/dev/shm") as folder:
        os.chmod(folder, 0o755)
        yield Path(folder)


def test_a_token_that_is_empty_for_a_moment_raises_no_alarm(memory_folder, box, access):
    site, owner = box.pool("site", tokens=True), box.owners[0]
    token = box.token(memory_folder / "token", owner)
    seed(box, access, site, extra=f"scitokens_file = {token}")
    service = watch(box, access).start()
    polls(service, site)

    for _ in range(3):
        token.write_bytes(b"")
        time.sleep(0.4)  # The rewrite itself, which lasts a poll interval.
        box.token(token, owner)
        polls(service, site)

    assert alarms(service) == []
