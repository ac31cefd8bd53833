"""One site's state machine, against a site that the test scripts and a clock that it turns."""

import random
from dataclasses import dataclass, field
from itertools import pairwise

import pytest

from gridmanager.core.credentials import Identity, Inspection
from gridmanager.core.failures import Cause, Failure
from gridmanager.core.health import Health
from gridmanager.core.pacing import NEVER
from gridmanager.core.site import calls
from gridmanager.core.site.calls import Changed, Part, Polled, Question
from gridmanager.core.site.credentials import Credential, judge
from gridmanager.core.site.machine import SiteMachine, Timing

TIMEOUT = 30
REFUSED, TIMED_OUT, DENIED, TOO_LARGE = (
    Failure(cause, str(cause)) for cause in (Cause.REFUSED, Cause.TIMED_OUT, Cause.DENIED, Cause.TOO_LARGE)
)
UP, DOWN = Health.UP, Health.DOWN
ASKS_THE_SITE = (Question.PING, Question.VERIFY, Question.POLL, Question.PROBE, Question.CHANGES)


@dataclass
class Site:
    """Each rule gives a call's result and how long that takes, or None to leave it to the next."""

    machine: SiteMachine
    rules: list = field(default_factory=list)
    now: float = 0.0
    address: str = "here"
    credentials: dict = field(default_factory=dict)
    ends: dict = field(default_factory=dict)
    asked: list = field(default_factory=list)
    answered: list = field(default_factory=list)
    notices: list = field(default_factory=list)
    was_down: bool = False

    def add(self, owner, token="token", view=""):
        credential = self.credentials[owner] = Credential(Identity(owner, token))
        self.machine.credentials.add(credential)
        self.machine.inspected(credential, Inspection(None, token), view, self.now)
        return credential

    def _outcome(self, call):
        usual = {
            Question.LOCATE: self.address,
            Question.VERIFY: call.credential.view,
            Question.POLL: Polled(self.now, self.now, {}, cursor=0),
            Question.PROBE: [0] * 6,
            Question.CHANGES: Changed([]),
            Question.HEARTBEAT: True,
        }
        return next(filter(None, (rule(call) for rule in self.rules)), (usual.get(call.question), 0.1))

    def run(self, seconds):
        machine, until = self.machine, self.now + seconds
        for _ in range(1_000_000):
            wake_at = machine.advance(self.now)
            self.ends = {call: end for call, end in self.ends.items() if call in machine.calls}
            for call in (each for each in machine.calls if each not in self.ends):
                result, takes = self._outcome(call)
                self.ends[call] = self.now + takes, result
                self.asked.append((self.now, call))
            self.notices += machine.notices
            machine.notices.clear()
            self.was_down |= machine.reach.outage is not None
            self.now = min(until, wake_at, *(end for end, _ in self.ends.values()))
            if call := next((each for each, (end, _) in self.ends.items() if end <= self.now), None):
                if not isinstance(result := self.ends.pop(call)[1], Failure):
                    self.answered.append((self.now, call))
                machine.apply(call, result, self.now)
            elif self.now == until:
                return self
        raise AssertionError("the machine spins")

    def heal(self):
        """Calls that were hanging get their answers."""
        self.rules, self.ends = [], {}

    def health(self, owner):
        return judge(self.credentials[owner], self.machine.reach)[0]

    def polls(self, view="", since=0):
        found = ((at, call) for at, call in self.answered if call.question is Question.POLL and at >= since)
        return [at for at, call in found if call.part.view == view]

    def longest_gap(self, view=""):
        times = [*self.polls(view), self.now]
        return max(later - earlier for earlier, later in pairwise(times))

    def reports(self):
        return [each for each in self.notices if isinstance(each, calls.PollFails)]


def site(*owners, directory="collector", views=False, heartbeats=True):
    made = Site(SiteMachine("", Timing(60, None if views else 5, 5, 120), directory, None, heartbeats))
    for owner in owners:
        made.add(owner, view=owner if views else "")
    return made.run(70)


def fails(failure, takes=0.1, owner=None, questions=ASKS_THE_SITE, when=lambda call: True):
    def rule(call):
        if call.question in questions and owner in (None, call.credential.owner) and when(call):
            return failure, takes
        return None

    return rule


def hangs(**which):
    return fails(TIMED_OUT, TIMEOUT, **which)


NO_HEARTBEAT = fails(False, NEVER, questions=[Question.HEARTBEAT])
DEAD = [fails(REFUSED), fails(False, questions=[Question.HEARTBEAT])]


def test_a_site_is_found_and_then_polled_in_its_slots():
    here = site("ann").run(120)
    assert [call.question for _, call in here.asked[:2]] == [Question.LOCATE, Question.PING]
    assert [round(at) for at in here.polls()] == [0, 60, 120, 180]
    assert (here.health("ann"), here.machine.reach.address) == (UP, "here")


def test_a_site_with_no_directory_is_never_looked_up():
    here = site("ann", directory=None, heartbeats=False)
    here.rules = DEAD
    assert here.run(100).health("ann") is DOWN
    here.heal()
    assert here.run(130).health("ann") is UP
    assert {call.question for _, call in here.asked}.isdisjoint({Question.LOCATE, Question.HEARTBEAT})


@pytest.mark.parametrize("arrives_after", range(300, 420, 15))
def test_a_site_that_one_owners_calls_took_down_is_tried_at_once_for_a_newcomer(arrives_after):
    here = site("ann")
    here.rules = [hangs(owner="ann")]
    assert here.run(arrives_after).health("ann") is DOWN
    here.add("bob")
    assert here.run(1).health("bob") is UP


OURS = Failure(Cause.TIMED_OUT, "the token file can't be read", local=True)
ONE_OWNER = {
    "calls with a token hang": [hangs(owner="ann")],
    "its file can't be read in time": [fails(OURS, 5, "ann")],
    **{f"they end as {cause}": [fails(Failure(cause, "why"), owner="ann")] for cause in Cause},
}


@pytest.mark.parametrize("heartbeats", [True, False])
@pytest.mark.parametrize("rules", ONE_OWNER.values(), ids=ONE_OWNER)
def test_one_owners_trouble_is_named_and_is_no_outage(rules, heartbeats):
    here = site("ann", "bob", heartbeats=heartbeats)
    assert here.machine.credentials.reader().owner == "ann"
    here.rules = rules
    here.run(1000)
    assert not here.was_down and here.machine.answering and here.health("bob") is UP
    assert here.longest_gap() <= 60 + TIMEOUT + 1
    assert judge(here.credentials["ann"], here.machine.reach)[1]
    assert [each.credential.owner for each in here.reports()] in (["ann"], [])
    here.heal()
    assert judge(here.run(130).credentials["ann"], here.machine.reach) == (UP, None)


def test_a_hanging_token_keeps_no_other_owner_from_a_new_site():
    here = site()
    here.rules = [hangs(owner="ann"), hangs(owner="ann", questions=[Question.LOCATE])]
    here.add("ann"), here.add("bob")
    assert here.run(TIMEOUT + 5).health("bob") is UP and not here.was_down


def test_trouble_on_this_host_is_never_an_outage():
    here = site("ann")
    here.rules = [fails(OURS, 5)]
    assert not here.run(1000).was_down


OUTAGES = {
    "it refuses": (DEAD, 10),
    "it is frozen": ([hangs(), NO_HEARTBEAT], 5 + 4 + TIMEOUT + 1),
    "it hangs for every owner, and answers heartbeats": ([hangs()], 3 * TIMEOUT + 10),
}


@pytest.mark.parametrize(("rules", "within"), OUTAGES.values(), ids=OUTAGES)
def test_an_outage_is_found_and_its_end_brings_a_poll_at_once(rules, within):
    here = site("ann", "bob")
    here.rules = rules
    assert {here.run(within).health(owner) for owner in ("ann", "bob")} == {DOWN}
    here.run(3000)
    here.heal()
    back_at = here.now
    here.run(6 if len(rules) > 1 else 125)
    assert here.polls(since=back_at) and here.health("ann") is here.health("bob") is UP


def test_a_frozen_sites_calls_give_way_to_one_ping():
    here = site("ann")
    here.rules = [hangs(), NO_HEARTBEAT]
    assert {call.question for call in here.run(12).machine.calls} == {Question.PING, Question.HEARTBEAT}


@pytest.mark.parametrize("takes", [0.1, 10], ids=["quick", "slow"])
def test_a_site_that_stops_answering_heartbeats_is_still_called(takes):
    here = site("ann")
    here.rules = [hangs(), NO_HEARTBEAT]
    assert here.run(100).health("ann") is DOWN
    slow = fails(None, takes, questions=[Question.PING])
    here.rules = [NO_HEARTBEAT, slow, fails(Polled(0, 0, {}), takes, questions=[Question.POLL])]
    assert here.run(200).health("ann") is UP
    here.was_down, since = False, here.now
    assert len(here.run(600).polls(since=since)) >= 10 and not here.was_down


def test_a_poll_that_keeps_its_site_silent_is_not_cut_off_for_ever():
    here = site("ann")
    here.rules = [
        fails(Polled(0, 0, {}), 10, questions=[Question.POLL]),
        fails(True, 8, questions=[Question.HEARTBEAT]),
    ]
    assert here.run(600).longest_gap() < 120 and not here.was_down


def test_a_site_that_has_moved_is_followed_with_no_outage():
    here = site("ann")
    here.address = "there"
    here.rules = [fails(REFUSED, when=lambda call: here.machine.reach.address == "here")]
    assert here.run(10).polls(since=70) and not here.was_down and not here.reports()


def test_a_refusal_counts_only_when_it_is_repeated():
    here, refusals = site("ann"), iter([True])
    here.rules = [fails(DENIED, questions=[Question.POLL], when=lambda call: next(refusals, False))]
    assert here.run(60).health("ann") is UP and len(here.polls()) == 3 and not here.reports()


def test_polls_that_fail_at_a_site_that_is_up_are_reported_once():
    here = site("ann")
    here.rules = [fails(TOO_LARGE, questions=[Question.POLL])]
    assert here.run(600).reports() == [calls.PollFails(TOO_LARGE)]
    assert not here.machine.answering and not here.was_down


@pytest.mark.parametrize(("failure", "takes", "gap"), [(TOO_LARGE, 0.1, 61), (TIMED_OUT, TIMEOUT, 200)])
def test_a_poll_that_is_too_much_is_narrowed_down_to_its_owner(failure, takes, gap):
    here = site("ann", "bob")
    here.rules = [fails(failure, takes, questions=[Question.POLL], when=lambda call: call.part.owner != "bob")]
    assert here.run(2000).longest_gap() < gap and here.machine.answering
    assert [each.part for each in here.reports() if each.part] == [*here.machine.failing] == [Part(), Part("", "ann")]
    here.heal()
    assert not here.run(120).machine.failing


def test_it_is_narrowed_down_even_if_that_owner_has_gone():
    here = site("ann", "bob")
    here.machine.remove(here.credentials["ann"])
    here.rules = [fails(TOO_LARGE, questions=[Question.POLL], when=lambda call: call.part.owner is None)]
    assert here.run(600).longest_gap() < 61


def test_a_certificate_that_cannot_be_verified_is_an_outage_only_for_those_who_need_it():
    here, untrusted = site("ann", "bob", "cy"), Failure(Cause.UNTRUSTED, "unknown authority")
    here.rules = [fails(untrusted, owner="ann")]
    assert [here.run(300).health(owner) for owner in ("ann", "bob")] == [DOWN, UP] and not here.was_down
    here.rules = [fails(untrusted)]
    assert here.run(300).machine.reach.outage == untrusted


@pytest.mark.parametrize("views", [False, True], ids=["credentials", "views"])
def test_one_owners_many_hanging_calls_hold_up_neither_a_refresh_nor_the_others(views):
    here = site("bob", views=views)
    here.rules = [hangs(owner="ann")]
    for number in range(300):
        here.add("ann", f"token {number}", f"user {number}" if views else "")
    here.run(100).machine.refresh(here.now)
    assert calls.Refreshed() in here.run(2 * TIMEOUT + 5).notices
    assert here.run(600).longest_gap("bob" if views else "") <= 60 + TIMEOUT + 1


@pytest.mark.parametrize("is_new", [False, True], ids=["after an outage", "at a new site's directory"])
def test_thousands_of_refused_tokens_keep_no_other_owner_waiting(is_new):
    here = site() if is_new else site("bob")
    here.rules = [hangs()]
    here.run(0 if is_new else 200).heal()
    here.run(0 if is_new else 200).rules = [fails(DENIED, owner="ann", questions=list(Question)[:4])]
    for number in range(2000):
        here.add("ann", f"token {number}")
    if is_new:
        here.add("bob")
    since = here.now
    assert here.run(61).polls(since=since) and here.health("bob") is UP


def test_a_view_that_hangs_delays_no_other():
    here = site("ann", "bob", directory=None, views=True)
    here.rules = [fails(TIMED_OUT, 200, "ann")]
    assert here.run(1000).longest_gap("bob") < 61 and not here.was_down
    assert [each.part for each in here.reports()] == [Part("ann")]


def test_thousands_of_one_owners_credentials_keep_no_other_waiting():
    here = site()
    for number in range(5000):
        here.add("ann", f"token {number}")
    here.run(5).add("bob")
    assert here.run(0.5).health("bob") is UP


def test_only_some_polls_need_a_new_session():
    polls = [call.fresh for _, call in site("ann").run(1200).answered if call.question is Question.POLL]
    assert polls[0] and polls[1:21].count(True) == 4


@pytest.mark.parametrize("rules", [[], DEAD, [fails(DENIED)], [hangs(), NO_HEARTBEAT]])
def test_a_refresh_always_ends(rules):
    here = site("ann", "bob")
    here.rules = rules
    here.run(500).machine.refresh(here.now)
    asked_at = here.now
    assert here.run(3 * TIMEOUT).notices.count(calls.Refreshed()) == 1
    assert bool(here.polls(since=asked_at)) is (not rules)


@pytest.mark.parametrize("seed", range(60))
def test_after_any_faults_a_sound_site_is_up_for_all(seed):
    chance, owners = random.Random(seed), ("ann", "bob", "cy")
    here = site(*owners, directory=chance.choice(["collector", None]), views=seed % 3 == 0, heartbeats=seed % 2 == 0)
    failures = [*(Failure(cause, "why") for cause in Cause), OURS]
    for _ in range(30):
        questions = chance.sample([*ASKS_THE_SITE, Question.LOCATE], chance.randint(1, 6))
        fault = fails(
            chance.choice(failures), chance.choice([0.1, 3, TIMEOUT]), chance.choice([None, *owners]), questions
        )
        here.rules = [fault, *chance.choice([[], [NO_HEARTBEAT], DEAD[1:]])]
        owner = chance.choice(owners)
        match chance.randrange(5):
            case 0:
                here.machine.call_failed(here.credentials[owner], chance.choice(failures), here.now)
            case 1:
                here.machine.remove(here.credentials[owner])
                here.add(owner, view=owner if seed % 3 == 0 else "")
            case 2:
                here.machine.refresh(here.now)
        here.run(chance.choice([1, 10, 100]))
    here.heal()
    assert [judge(here.run(200).credentials[owner], here.machine.reach) for owner in owners] == [(UP, None)] * 3
    assert here.machine.answering and not here.machine.failing
    assert len(here.asked) < 5000


def test_a_refresh_waits_for_new_polls_although_a_view_hangs():
    here = site("ann", "bob", directory=None, views=True)
    here.rules = [fails(TIMED_OUT, 200, "ann"), fails(Polled(0, 0, {}), 3, "bob", [Question.POLL])]
    here.run(60).machine.refresh(here.now)
    assert calls.Refreshed() not in here.run(2).notices


def test_a_token_that_keeps_changing_does_not_put_off_an_outage():
    here = site("ann", "bob", heartbeats=False)
    here.rules = [hangs()]
    for number in range(20):
        here.run(10).machine.inspected(here.credentials["bob"], Inspection(None, str(number)), "", here.now)
    assert here.was_down


@pytest.mark.parametrize("questions", [ASKS_THE_SITE, (Question.LOCATE,)], ids=["by the site", "by its directory"])
def test_a_reload_cuts_short_the_back_off_after_a_refusal(questions):
    here = site()
    here.rules = [fails(DENIED, questions=questions)]
    here.add("ann")
    assert here.run(1000).health("ann") is Health.DENIED
    here.heal()
    here.machine.configure(Timing(60, 5, 5, 120), here.now)
    assert here.run(1).health("ann") is UP
