"""What is made of a site's counts and changes."""

import pytest

from gridmanager.core.jobs import RemoteAd, Status
from gridmanager.core.site.copies import KnownCopies

IDLE, RUNNING, DONE = RemoteAd("a", Status.IDLE), RemoteAd("b", Status.RUNNING), RemoteAd("c", Status.COMPLETED)


def by_id(*ads):
    return {ad.id: ad for ad in ads}


def counts(idle=1, running=1, completed=1):
    return [idle, running, 0, completed, 0, 0]


NEWS = {
    "nothing happened": (counts(), [], (False, False, True)),
    "an ad that comes again is no news": (counts(), [RUNNING], (False, False, True)),
    "a job started": (counts(0, 2), [RemoteAd("a", Status.RUNNING)], (True, True, True)),
    "a job arrived": (counts(2), [RemoteAd("d", Status.IDLE)], (True, True, True)),
    "output became ready": (counts(), [RemoteAd("c", Status.COMPLETED, output_ready=True)], (False, True, True)),
    "a transfer counts as running": (counts(), [RemoteAd("b", Status.TRANSFERRING_OUTPUT)], (False, True, True)),
    "a finished job left": (counts(completed=0), [], (True, False, True)),
    "a live job vanished": (counts(running=0), [], (True, False, False)),
    "one vanished as another started": (counts(0, 1), [RemoteAd("a", Status.RUNNING)], (True, True, False)),
    "a job ended with no time stamp": (counts(1, 0, 2), [], (True, False, False)),
}


@pytest.mark.parametrize(("probed", "changes", "expected"), NEWS.values(), ids=NEWS)
def test_whether_the_counts_moved_there_was_news_and_it_adds_up(probed, changes, expected):
    copies = KnownCopies()
    copies.take_poll(by_id(IDLE, RUNNING, DONE), cursor=100)
    moved = copies.take_counts(probed)
    copies.take_changes(changes, cursor=None)
    assert (moved, copies.changing, copies.adds_up()) == expected


def test_counts_that_are_back_at_the_last_probes_after_changes_have_moved_once():
    copies = KnownCopies()
    copies.take_poll(by_id(IDLE, RUNNING, DONE), cursor=100)
    copies.take_changes([RemoteAd("a", Status.RUNNING)], cursor=None)
    copies.take_changes([], cursor=None)
    assert [copies.take_counts(counts()) for _ in range(2)] == [True, False]


def test_counts_that_the_changes_explain_have_not_moved_again():
    copies = KnownCopies()
    copies.take_poll(by_id(IDLE, RUNNING, DONE), cursor=100)
    copies.take_counts(counts(0, 2))
    copies.take_changes([RemoteAd("a", Status.RUNNING)], cursor=None)
    assert not copies.take_counts(counts(0, 2))


def test_the_cursor_stays_until_an_answer_has_one_and_a_poll_may_set_it_back():
    copies, cursors = KnownCopies(), []
    for take, cursor in (
        (copies.take_poll, 100),
        (copies.take_changes, None),
        (copies.take_changes, 130),
        (copies.take_poll, 20),
    ):
        take({}, cursor)
        cursors.append(copies.cursor)
    assert cursors == [100, 100, 130, 20]
