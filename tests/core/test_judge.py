"""The judge over a fleet in memory: what it announces and stores, and whom a verdict throttles."""

import asyncio
import math
from types import SimpleNamespace

import pytest

from gridmanager.cli.status_table import site_table
from gridmanager.core.comparison import Census
from gridmanager.core.credentials import Identity
from gridmanager.core.jobs import OUR_HOLD, LocalJob, RemoteAd, Status
from gridmanager.core.outcomes import Evidence, Outcome
from gridmanager.core.tracking import Presence
from gridmanager.core.verdicts import Run, Sample
from gridmanager.drivers import parse_resource
from gridmanager.service.announcer import Announcer
from gridmanager.service.api.status_rows import resource_rows, site_row
from gridmanager.service.clock import Clock
from gridmanager.service.quality.judge import Judge
from gridmanager.service.quality.reviews import take_census
from gridmanager.service.state.facts import Unsaved
from gridmanager.service.state.fleet import Fleet, Resource, SiteState
from gridmanager.settings.schema import Settings


class Court:
    def __init__(self):
        self.now, self.events, self.store, self.names = 1.8e9, [], Unsaved(), []
        self.clock = Clock(lambda: self.now, lambda: self.now)
        self.restart()

    def restart(self):
        self.fleet = Fleet()
        for name in self.names:
            self.resource(*name)
        announcer = Announcer(self.events.append, self.clock)
        runtime = SimpleNamespace(clock=self.clock, settings=Settings, announcer=announcer, tasks=None)
        self.judge = Judge(runtime, self.fleet, self.store, lambda resource: None)
        self.judge.recall()

    def resource(self, site, owner="ann", token=None):
        self.names = [*{*self.names, (site, owner, token)}]
        name, identity = parse_resource(f"condor {site} cm"), Identity(owner, token)
        state = self.fleet.sites.setdefault(name.key, SiteState(name, Settings().for_site(name), self.clock, owner))
        return state.resources.setdefault(identity, Resource(state, identity))

    def end(self, count, *where, seconds=900, failed=False, group=None):
        outcome = Outcome(self.now, evidence=Evidence(2 * failed), seconds=seconds, exited=True)
        for _ in range(count):
            self.judge.note(self.resource(*where), group, outcome, Sample("1.0", "7.0", "exit code 1" * failed or None))
        self.judge.save()

    def review(self, after=0):
        """Returns what is announced."""
        self.now += after
        self.events.clear()
        asyncio.run(self.judge._review_all())
        return [(each.name, each.fields["verdict"]) for each in self.events]


@pytest.fixture
def court():
    court = Court()
    court.end(30, "fine")
    return court


def fail_over_six_tokens(court):
    for token in "abcdef":
        court.end(4, "it", "ann", token, failed=True)


def test_failures_over_six_tokens_are_announced_once_and_survive_a_restart(court):
    fail_over_six_tokens(court)
    assert court.review() == [("owner_degraded", "failing"), ("site_degraded", "failing")]
    assert (court.events[-1].fields["jobs"], began := court.now) == (24, court.resource("it").site.standing.since)
    court.restart()
    assert (court.review(60), court.resource("it").site.standing.since) == ([], began)
    court.end(10, "it", "ann", "a")
    assert court.review(60) == [("owner_recovered", "good"), ("site_recovered", "good")]
    assert court.events[-1].fields["seconds"] == 120


def test_only_an_owners_own_jobs_throttle_that_owner(court):
    fail_over_six_tokens(court)
    court.end(1, "it", "bob", failed=True)
    assert ("site_degraded", "failing") in court.review()
    assert (court.resource("it", "ann", "a new token").degraded, court.resource("it", "bob").degraded) == (True, False)


def test_a_trial_job_is_remembered_before_it_starts(court):
    court.end(24, "it", failed=True)
    court.review()
    court.resource("it").standings[None].trials["9.0"] = court.now
    court.judge.note_submission(court.resource("it"), None)
    court.judge.save()
    court.restart()
    assert list(court.resource("it").standings[None].trials) == ["9.0"]


def test_one_bad_token_does_not_throttle_its_owners_others(court):
    court.end(24, "it", "ann", "bad", failed=True)
    assert court.review() == [("resource_degraded", "failing"), ("site_degraded", "failing")]
    assert not court.resource("it", "ann", "another").degraded


def test_a_black_hole_is_cleared_by_long_runs_and_not_by_quick_successes(court):
    court.end(12, "it", seconds=1)
    assert court.review() == [("resource_degraded", "black_hole"), ("site_degraded", "black_hole")]
    court.end(50, "it", seconds=1)
    assert court.review(60) == []
    court.end(10, "it")
    assert court.review(60) == [("resource_recovered", "good"), ("site_recovered", "good")]
    assert court.events[-1].fields["jobs"] == 62


def test_a_flaky_site_throttles_nothing_until_it_gets_worse(court):
    court.end(20, "it", failed=True)
    court.end(22, "it")
    assert (court.review()[-1], court.resource("it").degraded) == (("site_degraded", "flaky"), False)
    court.end(80, "it", failed=True)
    assert court.review(60) == [("resource_degraded", "failing"), ("site_degraded", "failing")]
    assert (court.events[-1].fields["previous"], court.resource("it").degraded) == ("flaky", True)


def test_a_site_is_not_called_good_while_its_verdict_waits_for_jobs_elsewhere():
    court = Court()
    court.judge._censuses[court.resource("queueing")] = {None: Census(idle=9, oldest_idle=court.now)}
    court.judge._counted_at[court.resource("queueing").site] = math.inf
    court.end(24, "it", seconds=5, failed=True)
    site = court.resource("it").site

    def row():
        return site_row(site, resource_rows(site, list(site.resources.values()), False))

    assert (court.review(), row()["verdict"], row()["condition"]) == ([], None, "suspect")
    assert row()["suspicion"] == "of 24 jobs in the last 1h, 24 failed: exit code 1"
    assert "24 failed: exit code 1; jobs elsewhere have yet" in site_table([row()])[-1]
    court.judge._censuses[court.resource("queueing")] = {None: Census()}
    assert (court.review(60)[-1], row()["suspicion"]) == (("site_degraded", "failing"), None)


def elsewhere(court, census):
    court.judge._censuses[resource := court.resource("other")] = {None: census}
    court.judge._counted_at[resource.site] = math.inf


def shown(court):
    site = court.resource("it").site
    row = site_row(site, resource_rows(site, list(site.resources.values()), False))
    return row["verdict"], row["condition"]


@pytest.mark.parametrize(("verdict", "failures", "seconds"), [("flaky", 20, 400), ("black_hole", 0, 1)])
def test_nor_is_one_whose_verdict_by_comparison_waits(court, verdict, failures, seconds):
    """All that it can be compared with started long before its trouble."""
    court.end(30, "fine")
    elsewhere(court, Census(idle=9, oldest_idle=court.now))
    court.end(failures, "it", seconds=seconds, failed=True)
    court.end(22, "it", seconds=seconds)
    assert (court.review(), shown(court)) == ([], (None, "suspect"))
    elsewhere(court, Census())
    assert (court.review(60)[-1], shown(court)) == (("site_degraded", verdict), (verdict, verdict))


def test_nor_is_one_that_has_nothing_to_be_compared_with_yet():
    flaky, hole = Court(), Court()
    elsewhere(flaky, Census(idle=9, oldest_idle=flaky.now))
    flaky.end(20, "it", failed=True)
    flaky.end(22, "it")
    elsewhere(hole, Census(running=[Run(int(hole.now) - 200, 200)] * 20))
    hole.end(24, "it", seconds=60)
    for court in (flaky, hole):
        assert (court.review(), shown(court)) == ([], (None, "suspect"))
    assert (flaky.review(1300), shown(flaky)[0]) == ([], "good")


def test_one_trouble_is_one_warning(court):
    def levels():
        court.review(60)
        return sorted((each.level, each.name, each.fields.get("part_of")) for each in court.events)

    court.end(24, "it", failed=True, group="A1")
    assert levels() == [*[("info", "resource_degraded", "site")] * 2, ("warning", "site_degraded", None)]
    court.end(24, "shared", failed=True, group="A1")
    court.end(24, "shared", "bob")
    assert levels() == [("info", "resource_degraded", "resource"), ("warning", "resource_degraded", None)]


def test_a_forgotten_site_ends_its_verdict_and_leaves_nothing_stored(court):
    court.end(24, "it", failed=True)
    court.review()
    court.fleet.sites.pop(court.resource("it").site.key).resources.clear()
    assert court.review(60) == [("resource_recovered", None), ("site_recovered", None)]
    assert all("fine" in key for kind in ("standing", "site_standing") for key in court.store.facts(kind))


def test_a_history_with_only_the_standings_of_resources_gives_the_site_its_verdict(court):
    fail_over_six_tokens(court)
    for key in list(court.store.facts("site_standing")):
        court.store.drop_fact("site_standing", key)
    court.restart()
    assert court.review()[-1] == ("site_degraded", "failing")


def test_such_a_history_keeps_the_beginning_of_a_verdict_that_all_of_a_sites_resources_have(court):
    court.end(24, "it", failed=True)
    court.review()
    began = court.now
    for key in list(court.store.facts("site_standing")):
        court.store.drop_fact("site_standing", key)
    court.restart()
    standing = court.resource("it").site.standing
    assert (court.review(60), standing.verdict, standing.since) == ([], "failing", began)


@pytest.mark.parametrize(("hold", "held"), [(OUR_HOLD, 0), ((12, 2), 1)], ids=["a user's, carried there", "the site's"])
def test_the_hold_of_a_copy_whose_job_is_being_removed_counts_only_if_it_is_the_sites(court, hold, held):
    resource, local = court.resource("it"), LocalJob("1.0", "ap#1.0#1", "ann", Status.REMOVED, "condor it cm")
    ad = RemoteAd("7.0", Status.HELD, hold=hold)
    resource.jobs[local.id] = SimpleNamespace(local=local, ad=ad, presence=Presence.FOUND, group=None)
    assert take_census(resource)[None].held == held
