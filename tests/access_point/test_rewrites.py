"""A credential file that was good gets a second to be so again. The clock is the test's own."""

import base64
import getpass
import time

import pytest

from gridmanager.bindings import credentials
from gridmanager.bindings.requests import Inspect
from gridmanager.core.credentials import Identity

TOKEN = b"e30." + base64.urlsafe_b64encode(b'{"iss": "i", "sub": "s"}') + b".c2ln"


class Clock:
    """Files look as if nobody had touched them lately, as one does whose truncation isn't finished."""

    def __init__(self):
        self.now, self.writes = 0.0, {}

    def time(self):
        return time.time() + 60

    def monotonic(self):
        return self.now

    def sleep(self, seconds):
        self.now += seconds
        for path, moment in self.writes.items():
            if moment <= self.now:
                path.write_bytes(TOKEN)


@pytest.fixture
def clock(monkeypatch):
    monkeypatch.setattr(credentials, "time", clock := Clock())
    return clock


def token_file(path, contents=b""):
    path.write_bytes(contents)
    return Identity(getpass.getuser(), str(path))


def problems(identities, patient=True):
    return [each.problem for each in credentials.inspect_all(Inspect(identities, [patient] * len(identities)))]


@pytest.mark.parametrize("contents", [b"", TOKEN[:9]], ids=["empty", "half written"])
def test_the_second_does_not_depend_on_the_files_times(tmp_path, clock, contents):
    clock.writes[tmp_path / "token"] = 0.9
    assert problems([token_file(tmp_path / "token", contents)]) == [None]


def test_a_call_waits_for_a_file_that_is_being_truncated(tmp_path, clock):
    clock.writes[tmp_path / "token"] = 0.9
    assert credentials.load(token_file(tmp_path / "token")).token == TOKEN.decode()


def test_files_share_one_second_and_each_has_all_of_it(tmp_path, clock):
    clock.writes[tmp_path / "last"] = 0.9
    found = problems([token_file(tmp_path / name) for name in ("first", "second", "last")])
    assert [each and each.endswith("is empty") for each in found] == [True, True, None]
    assert 1 <= clock.now < 1.1


def test_a_file_that_was_bad_before_is_not_waited_for(tmp_path, clock):
    assert problems([token_file(tmp_path / "token")], patient=False)[0].endswith("is empty")
    assert clock.now == 0
