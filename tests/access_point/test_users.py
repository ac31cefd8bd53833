"""The schedd is asked for its users' accounts only when the answer may have changed."""

import contextlib

import classad2
import pytest

from gridmanager.access_point import queue_log, reader
from gridmanager.access_point.requests import ReadLocal


class Schedd:
    maps_users = True

    def __init__(self):
        self.user, self.accounts, self.asked = "ann@here", {"bob@here": "pool7"}, 0

    def fetch(self, jobs, names=(), where="true"):
        job = {"ClusterId": 1, "ProcId": 0, "User": self.user, "Owner": self.user.partition("@")[0]}
        return {"1.0": classad2.ClassAd(job)}

    def calling(self):
        return contextlib.nullcontext(self)

    def queryUserAds(self, constraint, names):
        self.asked += 1
        return [classad2.ClassAd({"User": user, "OsUser": account}) for user, account in self.accounts.items()]


@pytest.mark.parametrize(
    ("written", "user", "asked", "account"),
    [
        (b"", "ann@here", 1, "ann"),
        (b"103 0.0 NextClusterNum 3\n", "ann@here", 1, "ann"),
        (b"", "bob@here", 2, "pool7"),
        (b'103 0.2 OsUser "pool8"\n', "ann@here", 2, "pool8"),
        (b"102 0.2\n101 0.3 Owner (empty)\n", "ann@here", 2, "pool8"),
    ],
    ids=["the same user", "a new cluster", "a new user", "an edited record", "a new record"],
)
def test_a_second_read(tmp_path, written, user, asked, account):
    log, schedd = tmp_path / "job_queue.log", Schedd()
    log.write_bytes(b"107 1\n")
    first = reader.read(schedd, ReadLocal("true", str(log), queue_log.end(str(log)), ["1.0"], 10))
    log.write_bytes(log.read_bytes() + written)
    schedd.user, schedd.accounts["ann@here"] = user, "pool8"
    [job] = reader.read(schedd, ReadLocal("true", str(log), first.cursor, ["1.0"], 10)).decoded()
    assert (schedd.asked, job.account) == (asked, account)
