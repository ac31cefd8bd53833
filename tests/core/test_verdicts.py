import random

import msgspec
import pytest

from gridmanager.core.admission import Claim, share, trial_capacity
from gridmanager.core.comparison import Census, Comparison, Elsewhere
from gridmanager.core.judging import review
from gridmanager.core.outcomes import Evidence, Outcome
from gridmanager.core.verdicts import DEGRADED, Counts, Run, Sample, Standing, explain
from gridmanager.settings.schema import Quality

RULES = Quality()
HOUR = 3600
LETTERS = {"s": Evidence.SUCCEEDED, "r": Evidence.RAN, "f": Evidence.FAILED, "h": Evidence.HELD}
SAMPLE = Sample("1.0", "7.0", "exit code 1")
FINE, FAILING, HOLDING = Counts(succeeded=20), Counts(failed=20), Counts(held=20)


class Place:
    """Restarts after every review, so each test also shows that the stored form is enough."""

    def __init__(self, *elsewhere):
        self.standing, self.now, self.census = Standing(), 1.8e9, Census()
        self.elsewhere = [Elsewhere(counts) for counts in elsewhere]

    def sees(self, letters="", after=0):
        self.now += after
        for letter in letters:
            self.standing.note(Outcome(self.now, evidence=LETTERS[letter]), SAMPLE, RULES)
        review(Comparison(self.standing, self.census, lambda: self.elsewhere, self.now, RULES), self.now, RULES)
        self.standing = msgspec.json.decode(msgspec.json.encode(self.standing), type=Standing)
        return self.standing.verdict

    def starts_a_job(self):
        self.standing.note(Outcome(self.now, started=True), SAMPLE, RULES)


CASES = {
    "too few": ("f" * 9, [], None),
    "a black hole": ("f" * 10, [], "failing"),
    "just the share": ("ss" + "f" * 8, [], "failing"),
    "just under it": ("sss" + "f" * 7, [], "good"),
    "routine kills": ("r" * 10, [], "good"),
    "holds": ("h" * 10, [], "holding"),
    "nothing runs, in two ways": ("f" * 4 + "h" * 6, [], "holding"),
    "mended before anyone looked": ("f" * 90 + "s" * 10, [], "good"),
    "they run elsewhere": ("f" * 10, [FINE], "failing"),
    "they fail everywhere": ("f" * 10, [FAILING, FAILING], "bad_jobs"),
    "they are held everywhere": ("h" * 10, [HOLDING], "bad_jobs"),
    "they fail at many small sites": ("f" * 10, [Counts(failed=2)] * 5, "bad_jobs"),
    "one failure elsewhere": ("f" * 10, [Counts(failed=1)], "failing"),
    "a second black hole is no excuse": ("f" * 10, [Counts(failed=9000), FINE], "failing"),
    "nor is a site that holds": ("f" * 10, [HOLDING], "failing"),
    "even while the only good site has had few jobs": ("f" * 10, [Counts(held=5), Counts(succeeded=5)], "failing"),
    "and the other way round": ("h" * 10, [Counts(failed=5), Counts(succeeded=5)], "holding"),
}


@pytest.mark.parametrize("name", CASES)
def test_verdicts(name):
    letters, elsewhere, verdict = CASES[name]
    assert Place(*elsewhere).sees(letters) == verdict


@pytest.mark.parametrize("seed", range(5))
@pytest.mark.parametrize("bad", [0.7, 0.8, 0.9])
def test_a_site_near_the_threshold_does_not_flap(seed, bad):
    chance, place = random.Random(seed), Place()
    verdicts = [place.sees(chance.choice("fh") if chance.random() < bad else "s", 30) for _ in range(400)]
    degraded = [verdict in DEGRADED for verdict in verdicts]
    assert degraded == sorted(degraded)


def test_successes_clear_a_site_and_its_old_failures_are_not_held_against_it():
    place = Place()
    assert place.sees("f" * 500) == "failing"
    assert explain(place.standing, place.now, RULES) == "of 500 jobs in the last 1h, 500 failed: exit code 1"
    assert place.sees("s" * 9, 60) == "failing"
    assert place.sees("s") == "good"
    assert (place.sees("f" * 9), place.standing.counts.failed) == ("good", 509)
    assert place.sees("f") == "failing"


def test_a_verdict_lapses_with_its_last_evidence_unless_the_jobs_are_still_held():
    failing, holding = Place(), Place()
    failing.sees("f" * 10)
    assert failing.sees("f", 0.9 * HOUR) == failing.sees(after=0.9 * HOUR) == "failing"
    assert failing.sees(after=0.2 * HOUR) is None
    holding.census = Census(held=10)
    assert holding.sees("h" * 10) == holding.sees(after=9 * HOUR) == "holding"
    holding.census = Census()
    assert holding.sees() is None


def test_blame_moves_with_the_evidence_but_not_back_and_forth():
    place = Place()
    assert place.sees("f" * 10) == "failing"
    place.elsewhere = [Elsewhere(FAILING)]
    assert place.sees() == "bad_jobs"
    place.elsewhere = [Elsewhere(Counts(succeeded=500, failed=20), lately_bad=True)]
    assert place.sees() == "bad_jobs"
    place.elsewhere = [Elsewhere(FAILING), Elsewhere(FINE)]
    assert place.sees() == "failing"
    place.elsewhere = [Elsewhere(FAILING)]
    assert place.sees("f" * 10, 1.01 * HOUR) == "failing"


def test_a_site_that_starts_nothing_is_stalled_although_its_pilots_are_replaced():
    place, verdicts = Place(), []
    for _ in range(13):
        place.census = Census(idle=5, oldest_idle=place.now + HOUR / 4)
        verdicts.append(place.sees(after=HOUR / 4))
        place.census = Census()
        place.sees(after=HOUR / 4)
    assert verdicts == [None] * 12 + ["stalled"]
    place.starts_a_job()
    assert place.sees() is None


def test_an_outage_or_a_start_begins_the_wait_afresh():
    place = Place()
    waiting = place.census = Census(idle=1, oldest_idle=place.now - 5 * HOUR)
    assert place.sees() is None
    place.census = waiting._replace(answering=False)
    assert place.sees(after=9 * HOUR) is None
    place.census = waiting
    assert place.sees(after=5 * HOUR) is None
    place.starts_a_job()
    assert (place.sees(after=5 * HOUR), place.sees(after=HOUR)) == (None, "stalled")


def test_a_site_that_is_full_of_our_jobs_is_stalled_only_when_it_leaves_their_room_empty():
    full, emptying = Place(), Place()
    for place in (full, emptying):
        place.census = Census(idle=5, oldest_idle=place.now, running=[Run(int(place.now), 0)] * 3)
        assert place.sees() is place.sees(after=20 * HOUR) is None
    emptying.census = emptying.census._replace(running=emptying.census.running[1:])
    assert (emptying.sees(after=5 * HOUR), emptying.sees(after=HOUR)) == (None, "stalled")
    assert (full.sees(after=51 * HOUR), full.sees(after=HOUR)) == (None, "stalled")


def test_jobs_that_were_held_before_anyone_looked_count_while_nothing_else_is_known():
    place, mended, everywhere = Place(), Place(), Place(HOLDING)
    mended.sees("s")
    for each in (place, mended, everywhere):
        each.census = Census(held=36, hold_reason="no route")
    assert [each.sees(after=2 * HOUR) for each in (place, mended, everywhere)] == ["holding", None, "bad_jobs"]
    assert explain(place.standing, place.now, RULES) == "it holds 36 of 36 jobs: no route"


def test_trials_pause_after_a_failure_and_grow_with_success():
    place = Place()

    def room(on_trial=0, after=0):
        return trial_capacity(place.standing, on_trial, place.now + after, 10, HOUR)

    place.sees("f" * 10)
    assert (room(after=9), room(after=10), room(2, after=10)) == (0, 3, 1)
    place.sees("fff", 100)
    assert (room(after=49), room(after=50)) == (0, 3)
    place.sees("fff", 3000)
    assert (room(after=599), room(after=600)) == (0, 3)
    place.sees("sss", 600)
    assert room() == 6


@pytest.mark.parametrize(
    ("room", "claims", "given"),
    [
        (10, [(0, 1000), (0, 1000)], [5, 5]),
        (10, [(0, 1000), (0, 2)], [8, 2]),
        (4, [(96, 1000), (0, 10)], [0, 4]),
        (1, [(3, 9), (3, 9)], [1, 0]),
        (0, [(0, 9)], [0]),
        (99, [(0, 1), (5, 0)], [1, 0]),
    ],
)
def test_fair_shares(room, claims, given):
    assert list(share(room, {place: Claim(*claim) for place, claim in enumerate(claims)}).values()) == given


def test_shares_use_all_the_room_and_favour_nobody():
    chance = random.Random(1)
    for _ in range(300):
        claims = {owner: Claim(chance.randrange(20), chance.randrange(20)) for owner in range(4)}
        given = share(room := chance.randrange(50), claims)
        assert sum(given.values()) == min(room, sum(claim.wants for claim in claims.values()))
        served = [claims[owner].has + more for owner, more in given.items() if more]
        wanting = [claims[owner].has + more for owner, more in given.items() if more < claims[owner].wants]
        assert max(served, default=0) <= min(wanting, default=99) + 1
