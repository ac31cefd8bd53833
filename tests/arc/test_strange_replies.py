"""Replies that a sound A-REX can't be made to give, from a server on loopback that says what it is told to."""

import json
import re
import ssl
import threading
from datetime import UTC, datetime, timedelta
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer

import pytest
from classad2 import ClassAd

from gridmanager.access_point import accounts
from gridmanager.bindings.credentials import Credential
from gridmanager.core.failures import CallError, Cause
from gridmanager.core.jobs import Intent, LocalJob, Status
from gridmanager.core.plans import intents
from gridmanager.core.plans.changes import Plan
from gridmanager.core.plans.facts import Case
from gridmanager.drivers.arc import output
from gridmanager.drivers.arc.connection import Connection, body
from gridmanager.drivers.arc.driver import ArcDriver
from gridmanager.drivers.arc.rest import Rest
from gridmanager.drivers.arc.site import LIST_EVERY
from gridmanager.drivers.interface import Known, Task
from gridmanager_sandbox.certificates import Authority

JSON = {"Content-Type": "application/json"}
SILENCE = object()
TOKEN = "the.secret.token"


class Handler(BaseHTTPRequestHandler):
    def do_GET(self):
        self.rfile.read(int(self.headers["Content-Length"] or 0))
        self.server.asked.append(self.path)
        if (reply := self.server.replies.pop(0)) is SILENCE:
            self.rfile.read()  # Until the client hangs up.
            return
        status, headers, content = reply
        self.send_response(status)
        for name, value in {"Content-Length": len(content), **headers}.items():
            self.send_header(name, value)
        self.end_headers()
        self.wfile.write(content.encode())

    do_POST = do_HEAD = do_GET


@pytest.fixture(scope="module")
def authority():
    return Authority()


@pytest.fixture
def serve(authority, tmp_path, monkeypatch):
    """Takes the replies, in order, and gives a client of a server that will make them."""
    (tmp_path / authority.file_name).write_bytes(authority.certificate)
    monkeypatch.setenv("X509_CERT_DIR", str(tmp_path))
    server = ThreadingHTTPServer(("127.0.0.1", 0), Handler)

    def start(*replies, certificate=None):
        (tmp_path / "host.pem").write_bytes(certificate or authority.host())
        context = ssl.SSLContext(ssl.PROTOCOL_TLS_SERVER)
        context.load_cert_chain(tmp_path / "host.pem")
        server.socket = context.wrap_socket(server.socket, server_side=True)
        server.replies, server.asked = [*replies], start.asked
        threading.Thread(target=server.serve_forever, args=[0.01]).start()
        return Rest(Connection(f"https://localhost:{server.server_port}", Credential("ann", TOKEN)))

    start.asked = []
    yield start
    server.shutdown()
    server.server_close()


def rows(*jobs):
    return 201, JSON, json.dumps({"job": jobs[0] if len(jobs) == 1 else jobs})


def failure(call, *arguments):
    with pytest.raises(CallError) as raised:
        call(*arguments)
    return raised.value.failure


@pytest.mark.parametrize(
    ("reply", "cause"),
    [
        pytest.param(
            (500, {"Content-Type": "text/plain"}, "User can't be assigned configuration"), Cause.DENIED, id="500"
        ),
        pytest.param(
            (403, {"Content-Type": "text/plain"}, f"Bad token {TOKEN}"), Cause.DENIED, id="the token is echoed"
        ),
        pytest.param((307, {"Location": "/elsewhere"}, ""), Cause.REFUSED, id="a redirect"),
        pytest.param((404, {}, ""), Cause.REJECTED, id="no such service"),
        pytest.param((200, {}, "<html>"), Cause.CUT_SHORT, id="not JSON"),
        pytest.param((200, {"Content-Length": 99}, "{}"), Cause.CUT_SHORT, id="half a reply"),
        pytest.param((200, JSON, ""), Cause.CUT_SHORT, id="no word of the job"),
        pytest.param(rows({"id": "other", "status-code": "404"}), Cause.CUT_SHORT, id="another job"),
        pytest.param(rows({"id": "one", "status-code": "500"}), Cause.REJECTED, id="an error for the job"),
    ],
)
def test_only_a_plain_no_says_that_a_job_is_absent(serve, reply, cause):
    failed = failure(serve(reply).states, ["one"])
    assert failed.cause is cause and TOKEN not in failed.reason
    assert serve.asked == ["/jobs?action=status"]


def test_arc_6_leaves_out_empty_lists_and_those_of_one(serve):
    rest = serve((200, JSON, ""), rows({"id": "one", "status-code": "200", "state": "QUEUING"}))
    assert (rest.listing(), rest.states(["one"])) == ({}, {"one": "QUEUING"})


@pytest.mark.parametrize(
    "certificate",
    [
        pytest.param(lambda authority: Authority().host(), id="an unknown authority"),
        pytest.param(lambda authority: authority.host("other.example.org"), id="another host"),
        pytest.param(lambda authority: authority.host(lifetime=-60), id="expired"),
    ],
)
def test_a_server_that_cannot_be_verified_is_sent_nothing(serve, authority, certificate):
    assert failure(serve(certificate=certificate(authority)).listing).cause is Cause.UNTRUSTED
    assert serve.asked == []


def test_an_authority_may_be_in_the_systems_bundle_only(serve, tmp_path, monkeypatch):
    (tmp_path / "bundle").write_bytes((other := Authority()).certificate)
    monkeypatch.setenv("SSL_CERT_FILE", str(tmp_path / "bundle"))
    assert serve((200, JSON, ""), certificate=other.host()).listing() == {}


@pytest.mark.parametrize(
    ("listing", "problem"),
    [
        pytest.param(SILENCE, "timed out", id="too slow"),
        pytest.param(rows({"id": "one"}, {"id": "two"}), "more than 1 jobs", id="too long"),
    ],
)
def test_statuses_keep_coming_while_the_listing_fails(serve, listing, problem):
    status, driver = rows({"id": "one", "status-code": "200", "state": "QUEUING"}), ArcDriver(None)
    replies = [status, listing, *[status] * LIST_EVERY, rows({"id": "one"})]
    driver.rest, driver.credential = serve(*replies), Credential("ann", TOKEN)
    known = Known({"one": "PREPARING"}, afresh=True, listing_may_take=3)
    answers = []
    for _ in range(LIST_EVERY + 1):
        answers.append(driver.poll([], 1, known))
        known.driver_state = answers[-1].driver_state
    assert {ad.site_status for answer in answers for ad in answer.ads} == {"QUEUING"}
    assert all(problem in answer.unlisted for answer in answers[:-1]) and answers[-1].unlisted is None
    assert serve.asked.count("/jobs") == 2


def test_a_poll_that_must_list_fails_with_its_listing(serve):
    driver = ArcDriver(None)
    driver.rest, driver.credential = serve(rows({"id": "one"}, {"id": "two"})), Credential("ann", TOKEN)
    assert failure(driver.poll, [], 1, Known(afresh=True)).cause is Cause.TOO_LARGE


def test_a_reply_has_a_limit(serve):
    with serve((200, JSON, " " * 101)).connection.stream("GET", "/jobs") as reply:
        assert failure(body, reply, 100).cause is Cause.TOO_LARGE


@pytest.mark.parametrize(
    ("second", "expected"),
    [
        pytest.param(("200", "PREPARING"), {"one": "QUEUING", "two": "PREPARING"}, id="nothing has changed"),
        pytest.param(("200", "QUEUING"), {"one": "QUEUING", "two": "QUEUING"}, id="one has moved on"),
        pytest.param(("404", ""), {"one": "QUEUING"}, id="one is denied"),
    ],
)
def test_copies_that_still_wait_take_one_request(serve, second, expected):
    said = {"one": ("200", "QUEUING"), "two": second}
    driver = ArcDriver(None)
    reply = rows(*({"id": each, "status-code": code, "state": word} for each, (code, word) in said.items()))
    driver.rest, driver.credential = serve(reply), Credential("ann", TOKEN)
    answer = driver.look(said, Known({"one": "QUEUING", "two": "PREPARING"}))
    assert {ad.id: ad.site_status for ad in answer.ads} == expected


def fetch(rest, folder, **attributes):
    folder.mkdir(exist_ok=True)
    ad = ClassAd({"Iwd": str(folder), "TransferOutput": "made", **attributes})
    task = Task(LocalJob("1.0", "ap#1.0#7", "ann", Status.RUNNING, "arc ce"), "one", repr(ad))
    [(_, result)] = output.fetch(rest, [(task, rest.infos(["one"])["one"])], "test")
    return result


def ended(*states, **fields):
    activity = {"State": ["arcrest:FAILED", *states], "ExitCode": "0", **fields}
    return rows({"id": "one", "status-code": "200", "info_document": {"ComputingActivity": activity}})


def test_wall_time_is_not_multiplied_by_the_cores(serve, tmp_path):
    error = "LRMS error: (271) job killed: wall"
    rest = serve(ended(UsedTotalWallTime="160", RequestedSlots="8", ExitCode="271", Error=error), (200, {}, ""))
    values = fetch(rest, tmp_path / "job").values
    assert [values[name] for name in ("RemoteWallClockTime", "CpusProvisioned", "ExitReason")] == [20, 8, error]


@pytest.mark.parametrize(
    "usage",
    [
        pytest.param({"RemoteWallClockTime": 20.0, "GridManagerSiteUser": "ann"}, id="as we write it"),
        pytest.param({"RemoteWallClockTime": 160.0 + 25}, id="stock has the cores in it, and the run as it saw it"),
    ],
)
def test_eight_cores_for_twenty_seconds_count_as_160(usage):
    job = {"ClusterId": 1, "ProcId": 0, "JobStatus": 4, "GridResource": "arc ce", "RequestCpus": 8}
    dates = {"JobCurrentStartDate": 1000, "EnteredCurrentStatus": 1025}
    counted = accounts._account(ClassAd({**job, **dates, **usage}), None, "").usage
    assert (counted.cores, counted.wall) == (8, 20)


@pytest.mark.parametrize("name", ["..", "../beside", "/absolute", "", "x" * 256])
def test_a_name_from_the_site_cannot_lead_out_of_its_folder(serve, tmp_path, name):
    rest = serve(ended(), (200, JSON, json.dumps({"file": [name, "proper"]})), (200, {}, "output"))
    result = fetch(rest, tmp_path / "job")
    assert "no name of a file in that folder" in result.refused[0] and result.values["ExitCode"] == 0
    assert [
        str(path.relative_to(tmp_path)) for path in tmp_path.rglob("*") if path.suffix != ".pem" and "job" in path.parts
    ] == ["job", "job/made", "job/made/proper"]
    assert len(serve.asked) == 3


def test_a_site_replaces_no_executable_and_follows_no_link_in_a_folder(serve, tmp_path):
    (made := tmp_path / "job/made").mkdir(parents=True)
    (made / "run.sh").write_text("own")
    (made / "link").symlink_to(tmp_path)
    listings = [json.dumps(each) for each in ({"file": "run.sh", "dir": "link"}, {"file": "planted"})]
    rest = serve(ended(), (200, JSON, listings[0]), (200, {}, "theirs"), (200, JSON, listings[1]), (200, {}, "theirs"))
    assert "made/link: it is a link" in fetch(rest, tmp_path / "job", Cmd="made/run.sh").unfit
    assert (made / "run.sh").read_text() == "own" and not (tmp_path / "planted").exists()


def test_a_file_that_is_cut_short_leaves_the_old_one_whole(serve, tmp_path):
    (tmp_path / "job").mkdir()
    (tmp_path / "job/made").write_text("the last run's")
    with pytest.raises(CallError):
        fetch(serve(ended(), (200, {"Content-Length": "100"}, "half")), tmp_path / "job")
    assert [path.read_text() for path in (tmp_path / "job").iterdir()] == ["the last run's"]


def test_a_file_that_the_site_denied_for_a_moment_is_not_taken_for_one_that_the_job_never_made(serve, tmp_path):
    back = rows({"id": "one", "status-code": "200", "state": "FINISHED"})
    assert fetch(serve(ended(), (404, {}, ""), back, (200, {}, "")), tmp_path / "job").trouble


def test_a_job_whose_upload_to_storage_failed_has_not_succeeded(serve, tmp_path):
    rest = serve(ended("nordugrid:FAILED::FINISHING", Error="no space"), (200, {}, "kept"))
    assert re.match("File stage-out failed: .* to its URL: no space", fetch(rest, tmp_path / "job").unfit)
    assert (tmp_path / "job/made").read_text() == "kept"


def cached(word, age):
    since = (datetime.now(UTC) - timedelta(seconds=age)).isoformat()
    activity = {"State": [f"arcrest:{word}", "nordugrid:INLRMS"], "SubmissionTime": since, "ExitCode": "1"}
    return rows({"id": "one", "status-code": "200", "info_document": {"ComputingActivity": activity}})


IN_BATCH, UNLISTED = rows({"id": "one", "state": "RUNNING"}), (200, JSON, "")
FILE, NO_FILE, TAKEN = (200, {}, ""), (404, {}, ""), rows({"id": "one", "status-code": "202"})
CANCELLED = (200, {}, "Job is canceled by external request")


@pytest.mark.parametrize(
    ("killing", "word", "age", "replies", "expected"),
    [
        pytest.param(False, "QUEUING", 600, [IN_BATCH, NO_FILE, NO_FILE, TAKEN], "killing", id="it queues"),
        pytest.param(False, "QUEUING", 5, [IN_BATCH], "later", id="it has only just come"),
        pytest.param(False, "QUEUING", 600, [IN_BATCH, FILE], "job_move_dropped", id="the cache is behind"),
        pytest.param(False, "RUNNING", 600, [IN_BATCH], "job_move_dropped", id="it runs"),
        pytest.param(True, "RUNNING", 600, [IN_BATCH, TAKEN], "later", id="it started before the kill landed"),
        pytest.param(True, "KILLED", 600, [UNLISTED, CANCELLED], "killed", id="dead, unlisted"),
        pytest.param(True, "FINISHED", 600, [UNLISTED, NO_FILE], "job_move_dropped", id="it ended by itself"),
    ],
)
def test_a_move_spares_a_copy_that_has_started_and_never_keeps_one_that_it_killed(
    serve, killing, word, age, replies, expected
):
    replies = [cached(word, age), *replies]
    local = LocalJob("1.0", "here#1.0#1", "ann", Status.IDLE, "arc here", "arc here one")
    local.intent = Intent("move", to="arc there", killing=killing)
    driver = ArcDriver(None)
    driver.rest, driver.credential = serve(*replies), Credential("ann", TOKEN)
    [(_, result)] = driver.withdraw([Task(local, "one", "")])
    plan = intents.withdrawn(Case(local, "one"), result, 0) if result.copy else Plan()
    assert len(serve.asked) == len(replies)
    if expected.startswith("job_"):
        assert [each.event for each in plan.announcements] == [expected]
    else:
        intended = Intent("move", to="arc there", killing=True, killed=expected == "killed")
        assert (plan.changes, plan.announcements) == ([intents.intend(intended)] * (expected != "later"), [])
