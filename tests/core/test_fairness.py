"""No owner can use up what the others need."""

from collections import Counter

import pytest

from gridmanager.access_point.reader import within_limit
from gridmanager.core.fairness import FairQueue, Quota, in_turns
from gridmanager.core.jobs import LocalJob


def taken(queue):
    return list(iter(queue.take, None))


def test_owners_take_turns_and_one_leaves_room_for_the_others():
    queue = FairQueue(for_an_owner=2, for_all=3)
    for item in ("a1", "a2", "a3", "a4"):
        queue.add("ann", item)
    assert taken(queue) == ["a1", "a2"]
    for item in ("b1", "b2", "b1"):
        queue.add("bob", item)
    assert taken(queue) == ["b1"]
    order = []
    for owner, item in (("ann", "a1"), ("ann", "a2"), ("bob", "b1")):
        queue.remove(owner, item)
        order += taken(queue)
    assert order == ["a3", "b2", "a4"]


QUOTAS = {
    "below the limit anyone is admitted": ({"ann": 9}, "ann", True),
    "at it, an owner who is alone is not": ({"ann": 10}, "ann", False),
    "but another is": ({"ann": 10}, "bob", True),
    "up to an equal share": ({"ann": 10, "bob": 5}, "bob", False),
    "which is never nothing": (dict.fromkeys("abcdefghijkl", 1), "bob", True),
    "and twice the limit is the end": (dict.fromkeys("abcdefghij", 2), "bob", False),
}


@pytest.mark.parametrize(("counts", "owner", "admitted"), QUOTAS.values(), ids=QUOTAS)
def test_quotas(counts, owner, admitted):
    quota = Quota()
    for name, count in {"gone": 3, **counts}.items():
        for _ in range(count):
            quota.add(name)
    for _ in range(3):
        quota.remove("gone")
    assert quota.admits(owner, limit=10) is admitted


def test_a_full_read_past_the_limit_keeps_another_owners_jobs():
    jobs = [LocalJob(f"{number}.0", "", "ann" if number < 30 else "bob", None, "") for number in range(33)]
    assert Counter(job.owner for job in within_limit(jobs, 10)) == {"ann": 10, "bob": 3}


@pytest.mark.parametrize(
    ("most", "attempt", "order"),
    [(None, 0, "axybcdef"), (3, 0, "axybc"), (3, 1, "axyde"), (3, 2, "axyfb")],
    ids=["all", "a few of each", "the next few", "round again"],
)
def test_an_owner_with_many_keeps_no_other_from_its_turn(most, attempt, order):
    assert "".join(in_turns(["abcdef", "x", "y"], most, attempt)) == order
