"""Whatever goes wrong between us and an ARC CE, a job runs once and is never falsely missing."""

import asyncio

import pytest
from cryptography import x509

from gridmanager.bindings.credentials import Credential
from gridmanager.drivers import parse_resource
from gridmanager.drivers.arc import staging
from gridmanager.drivers.arc.connection import Connection
from gridmanager.drivers.arc.heartbeat import heartbeat
from gridmanager.drivers.arc.rest import Rest
from gridmanager.drivers.interface import Target
from gridmanager_sandbox import wait_for
from tests.harness.arc import PROXY, TOKEN, ArcPoint, wait_cleaned
from tests.harness.queues import ABORT, PATIENCE, RUNNING, wait_ad, wait_gone
from tests.harness.services import alarms, answer, mark, polls, prose, wait_refusal


@pytest.fixture(scope="module")
def site(module_box):
    return module_box.arc("arc", slots=20)


@pytest.fixture(scope="module")
def shared(module_box):
    point = ArcPoint(module_box)
    point.start()
    return point


@pytest.fixture
def point(shared, site):
    """With the gate closed. `since` is where the test's own events begin."""
    shared.close_gate()
    shared.since = mark(shared.service)
    yield shared
    shared.open_gate()


def running(point, site, lines="", count=1):
    jobs = point.submit(site, lines, count)
    for job in jobs:
        wait_ad(point.pool, job, JobStatus=RUNNING, GridJobStatus="RUNNING")
    return jobs


def test_asking_as_someone_else_makes_no_job_missing(module_box, point, site):
    service, other = point.service, module_box.owners[1]
    [both], [by_proxy] = running(point, site, TOKEN + PROXY), running(point, site, PROXY)

    module_box.token(point.token, point.owner, subject=other)
    wait_for(lambda: "won't show it to" in (service.job(both)["reason"] or ""), "the other subject to be noticed")
    assert "back in its place" in answer(service, "why", both)[0]["advice"]
    assert "won't show it to" in " ".join(prose(service, "audit", status=1).split())
    for flaw in ({"lifetime": -60}, {"subject": "stranger"}):
        seen = mark(service)
        module_box.token(point.token, point.owner, **flaw)
        service.wait_event("resource_denied", after=seen)
        polls(service, site)
        assert [service.job(job)["state"] for job in (both, by_proxy)] == ["unknown", "found"]
        module_box.token(point.token, point.owner)
        service.wait_event("resource_up", after=seen)

    point.open_gate()
    point.assert_done([both, by_proxy])
    assert {name for name, _ in alarms(service, point.since)} == {"resource_denied"}
    wait_cleaned(site)


def test_two_subjects_of_one_owner_each_see_their_jobs(module_box, point, site):
    module_box.token(point.folder / "other", point.owner, subject=module_box.owners[1])
    jobs = running(point, site) + running(point, site, "scitokens_file = other")
    seen = mark(point.service)
    point.service.wait_event("poll", after=seen, count=6)
    assert not [each for each in point.service.events("poll", after=seen) if each["missing"]]
    assert len({point.pool.job(job)["GridManagerSiteUser"] for job in jobs}) == 2
    point.open_gate()
    point.assert_done(jobs)


def test_a_site_that_loses_sight_of_its_session_folder_for_a_while_loses_no_job(point, site):
    service, [job] = point.service, running(point, site)
    away = (site.folder / "session").rename(site.folder / "away")
    service.wait_event("poll", after=point.since, missing=1, count=3)
    away.rename(site.folder / "session")
    point.open_gate()
    point.assert_done([job])
    assert not alarms(service, point.since)


def test_jobs_share_one_delegation_which_is_renewed_with_the_proxy(module_box, point, site):
    def expiries():
        held = site.delegations().items()
        return {name: x509.load_pem_x509_certificate(pem.encode()).not_valid_after_utc for name, pem in held if pem}

    point.proxy = module_box.proxy(point.folder / "renewed", point.owner, lifetime=3600)
    before = expiries()
    jobs = point.submit(site, "x509userproxy = renewed", 6)
    point.wait_started(*jobs)
    point.service.stop()
    point.service.start()
    jobs += running(point, site, "x509userproxy = renewed")
    [(name, first)] = expiries().items() - before.items()

    module_box.proxy(point.proxy, point.owner, lifetime=7200)
    point.service.wait_event("proxy_refreshed", after=point.since, count=len(jobs))
    assert expiries().keys() == {*before, name} and (expiries()[name] - first).total_seconds() >= 3600

    site.lose_delegation(name)
    jobs += running(point, site, "x509userproxy = renewed")
    assert "PRIVATE KEY" in site.record(point.copy(jobs[-1]), "proxy") and expiries().keys() - {*before, name}
    point.open_gate()
    point.assert_done(jobs)


def test_a_hold_that_nobody_saw_stops_the_copy_as_a_removal_does(point, site):
    held, removed = running(point, site, count=2)
    first = point.copy(held)
    point.service.kill()
    point.run("condor_hold", held)
    point.run("condor_release", held)
    point.run("condor_rm", removed)
    point.service.start()
    wait_for(lambda: point.runs(held) == 2, "a second run", PATIENCE)
    wait_for(lambda: list(site.jobs()) == [point.copy(held)] != [first], "the first copies to be cleaned", PATIENCE)
    point.open_gate()
    point.assert_done([held], runs=2)
    assert point.final_events(removed) == [ABORT] and not alarms(point.service, point.since)


def test_a_hold_for_output_that_cannot_be_written_keeps_that_output(point, site):
    point.open_gate()
    in_the_way = point.write("later", "")
    [job] = point.submit(site, 'transfer_output_remaps = "$(Cluster).$(Process).result = later/result"\n')
    assert point.wait_held(job).startswith("File stage-out failed: ")
    wait_for(
        lambda: "its copy is kept" in " ".join(prose(point.service, "why", job).split()), "`why` to know of the hold"
    )
    in_the_way.unlink()
    point.run("condor_hold", job)  # As when its whole cluster is held.
    point.run("condor_release", job)
    wait_gone(point.pool, job)
    assert (point.folder / "later" / "result").read_text() == "run 1 of the input\n"


def test_a_copy_whose_input_never_came_is_replaced_and_never_runs(module_box, point, site):
    link = module_box.arc_link(site, round_trip=0.4)
    for number in range(60):  # Six go at once, so the upload lasts for ten round trips.
        point.write(f"more/{number}", "")
    point.open_gate()
    [job] = point.submit(link, "transfer_input_files = input, more")
    first = point.copy(job)
    point.service.kill()
    assert site.jobs()[first] in ("ACCEPTED", "PREPARING")
    link.round_trip = 0
    point.service.start()
    point.assert_done([job])
    assert first not in (point.folder / "starts").read_text()
    wait_cleaned(site)


def test_an_outage_is_waited_out_and_a_wipe_is_a_loss(point, site):
    service, [job, held] = point.service, running(point, site, count=2)
    first = point.copy(held)
    site.kill()
    service.wait_event("resource_down", after=point.since, schedd=site.name, pool=None, cause="refused")
    [later] = point.submit(site, PROXY)
    point.run("condor_hold", held)
    wait_ad(point.pool, held, Managed="Schedd")
    point.run("condor_release", held)
    wait_ad(point.pool, held, Managed="External", GridJobId=f"{site.resource} {first}")
    site.revive()
    wait_ad(point.pool, later, JobStatus=RUNNING)
    wait_for(lambda: point.runs(held) == 2 and first not in site.jobs(), "the held job to start afresh", PATIENCE)
    point.run("condor_rm", held)
    wait_gone(point.pool, held)
    assert not service.events(("job_missing", "job_held"), after=point.since)

    site.wipe()
    site.revive()
    for each in (job, later):
        assert "may run twice" in point.wait_held(each)
    point.open_gate()
    point.run("condor_release", job, later)
    point.assert_done([job, later], runs=2)


def test_a_job_that_cannot_go_is_held_and_costs_its_batch_nothing(point, site):
    point.open_gate()
    faults = {
        "arc_resources = </Resources><Resources>": "arc_resources is not well-formed XML",
        "batch_queue = absent": "Requested queue absent",
        "arc_rte = ENV/ABSENT": "ARC job failed: ",
        "arc_rte = ../OUTSIDE": "can't be the name of a runtime environment",
        'transfer_output_files = input\ntransfer_output_remaps = "input = file:///absent/x"': "could not send",
    }
    point.service.freeze()
    bad, good = [point.submit(site, lines)[0] for lines in faults], point.submit(site, count=2)
    point.service.thaw()
    point.assert_done(good)
    for job, words in zip(bad, faults.values(), strict=True):
        assert words in point.wait_held(job)
    wait_refusal(point.service, bad[1], "Requested queue absent")
    point.service.wait_event("job_held", job=bad[2])
    wait_for(lambda: "has no copy at" in prose(point.service, "why", bad[2]), "`why` to know that the copy is gone")
    point.run("condor_rm", *bad)
    wait_gone(point.pool, *bad)
    wait_cleaned(site)


def test_the_session_folder_tells_a_started_copy_from_a_waiting_one(module_box, point, site, monkeypatch):
    monkeypatch.setenv("X509_CERT_DIR", point.pool.env["X509_CERT_DIR"])
    full = module_box.arc("full", slots=0)
    [started], [waiting] = point.submit(site), point.submit(full)
    point.wait_started(started)
    wait_for(lambda: full.jobs() == {point.copy(waiting): "PENDING:PREPARING"}, "the other copy to wait", PATIENCE)
    for job, place in ((started, site), (waiting, full)):
        credential = Credential(point.owner, point.token.read_text().strip())
        rest = Rest(Connection(parse_resource(place.resource).key, credential))
        assert rest.has_file(point.copy(job), staging.STDOUT) is (job == started)
    point.run("condor_rm", started, waiting)
    wait_gone(point.pool, started, waiting)


def test_a_heartbeat_is_answered_only_by_a_server_that_runs(module_box, site):
    async def heartbeats():
        assert await heartbeat(Target(None, parse_resource(site.resource)))
        site.freeze()
        waiting = asyncio.create_task(heartbeat(Target(None, parse_resource(site.resource))))
        await asyncio.wait([waiting], timeout=0.5)
        answered_frozen = waiting.done()
        site.thaw()
        assert await waiting and not answered_frozen
        assert not await heartbeat(Target(None, parse_resource(f"arc localhost:{module_box.port()}")))

    asyncio.run(asyncio.wait_for(heartbeats(), 60))
