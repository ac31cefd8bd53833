"""Which letters a job gets, what a mailer is given, and that each goes out once."""

import asyncio
import email
import os
import pwd
import shutil
import tempfile
from pathlib import Path
from types import SimpleNamespace

import classad2
import htcondor2
import psutil
import pytest

from gridmanager.access_point.mail import letters, mailer
from gridmanager.access_point.mail.letters import ALWAYS, COMPLETE, ERROR, NEVER, START
from gridmanager.access_point.requests import Letter, SendMail
from gridmanager.core.jobs import LocalJob
from gridmanager.core.tracking import Job
from gridmanager.drivers import location_of
from gridmanager.service.manage.outbox import Outbox
from gridmanager.service.state.facts import Unsaved
from gridmanager.service.tasks import Tasks
from gridmanager_sandbox import wait_for
from tests.harness.processes import has_ended

NOBODY = pwd.getpwnam("nobody")
RECORDS = 'id -u > "$0.uid"; printf "%s\\n" "$@" > "$0.arguments"; cat > "$0.input"'


@pytest.fixture
def configure():
    names = ("SENDMAIL", "MAIL", "MAIL_FROM", "EMAIL_DOMAIN", "CONDOR_IDS")
    before = {name: str(htcondor2.param.get(name, "")) for name in names}

    def change(**settings):
        for name, setting in settings.items():
            htcondor2.param[name] = str(setting)

    change(SENDMAIL="", MAIL="", EMAIL_DOMAIN="home.example", CONDOR_IDS=f"{NOBODY.pw_uid}.{NOBODY.pw_gid}")
    yield change
    change(**before)


@pytest.fixture
def program():
    folder = Path(tempfile.mkdtemp(prefix="mail-"))
    folder.chmod(0o777)

    def write(script):
        (path := folder / "mailer").write_text(f"#!/bin/sh\n{script}\n")
        path.chmod(0o755)
        return path

    yield write
    shutil.rmtree(folder)


def letter(wish=COMPLETE, **attributes):
    ad = {"ClusterId": 3, "ProcId": 1, "Owner": "ann", "JobStatus": 4, "ExitCode": 0, "JobNotification": wish}
    return letters.due(classad2.ClassAd(ad | attributes), 1000)


@pytest.mark.parametrize(
    ("job", "wishes"),
    [
        pytest.param({}, {ALWAYS, COMPLETE, START}, id="a success"),
        pytest.param({"ExitCode": 1}, {ALWAYS, COMPLETE, ERROR, START}, id="a failure"),
        pytest.param({"ExitCode": 7, "JobSuccessExitCode": 7}, {ALWAYS, COMPLETE, START}, id="its own success"),
        pytest.param({"ExitBySignal": True, "ExitSignal": 9}, {ALWAYS, COMPLETE, ERROR, START}, id="a signal"),
        pytest.param({"JobStatus": 5, "HoldReasonCode": 0}, {ALWAYS, ERROR}, id="held for a failure"),
        pytest.param({"JobStatus": 5, "HoldReasonCode": 1}, set(), id="held by its user"),
        pytest.param({"JobStatus": 5, "HoldReasonCode": 3}, set(), id="held by its policy"),
        pytest.param({"JobStatus": 5, "HoldReasonCode": 0, "Managed": "Schedd"}, set(), id="held long ago"),
        pytest.param({"JobStatus": 3}, set(), id="removed"),
        pytest.param({"JobStatus": 2}, {START}, id="running"),
        pytest.param({"JobStatus": 1}, set(), id="idle"),
    ],
)
def test_who_gets_mail(job, wishes):
    assert {wish for wish in (NEVER, ALWAYS, COMPLETE, ERROR, START) if letter(wish, **job)} == wishes


@pytest.mark.parametrize(
    ("asked", "recipients"),
    [
        ("bob, o'hara+jobs@lab.example", ["bob@home.example", "o'hara+jobs@lab.example"]),
        ("Bob Lee <bob@lab.example>", ["bob@lab.example"]),
        *((odd, ["ann@home.example"]) for odd in ("", "-oQ/tmp", "|tee", "/tmp/file", "a$b@c", "a@b;c", "é@lab")),
        ("bob@lab.example\nBcc:eve@far.example", ["bob@lab.example"]),
        ("a " * 10_000, ["a@home.example"] * letters.MOST_RECIPIENTS),
    ],
    ids=lambda each: str(each)[:30],
)
def test_only_plain_addresses_are_used(configure, asked, recipients):
    assert letter(NotifyUser=asked).recipients == recipients


@pytest.mark.parametrize("setting", ["SENDMAIL", "MAIL"])
def test_a_jobs_text_stays_text(configure, program, setting):
    path = program(RECORDS)
    configure(**{setting: path}, MAIL_FROM="pool@ap.example")
    odd = classad2.ExprTree(r'"x\n.\n~!touch it\nBcc: eve@far.example\351' + "y" * 5000 + '"')
    made = letter(Cmd=odd, Arguments=odd, JobBatchName=odd, Iwd=odd, Note=odd, NotifyUser=odd, EmailAttributes="note")
    assert mailer.send(SendMail("ann", made, 60)) is None
    given, arguments = Path(f"{path}.input").read_text(), Path(f"{path}.arguments").read_text().splitlines()
    if setting == "MAIL":
        assert arguments == ["-s", "[Condor] Condor Job 3.1", "-r", "pool@ap.example", *made.recipients]
    else:
        message = email.message_from_string(given)
        assert (arguments, message["Subject"], message["Bcc"]) == (["-t", "-i"], "[Condor] Condor Job 3.1", None)
    assert not [line for line in given.splitlines() if line.startswith(("~", ".", "Bcc")) or len(line.encode()) > 998]
    assert "\nnote = " in given
    assert int(Path(f"{path}.uid").read_text()) == (os.geteuid() or NOBODY.pw_uid)


@pytest.mark.skipif(os.geteuid() != 0, reason="only root could send as root")
def test_nothing_is_sent_as_root(configure, program):
    configure(SENDMAIL=(path := program(RECORDS)), CONDOR_IDS="0.0")
    assert "no account but root" in mailer.send(SendMail("root", letter(), 60))
    assert mailer.send(SendMail("nobody", letter(), 60)) is None
    assert int(Path(f"{path}.uid").read_text()) == NOBODY.pw_uid


def test_a_mailer_that_fails_or_hangs_is_named(configure, program):
    assert mailer.send(SendMail("ann", letter(), 60)) == "neither SENDMAIL nor MAIL names a program"
    configure(SENDMAIL="/no/such/mailer")
    assert mailer.send(SendMail("ann", letter(), 60)) == "/no/such/mailer: No such file or directory"
    configure(SENDMAIL=(path := program("echo queue is full >&2; exit 73")))
    assert mailer.send(SendMail("ann", letter(), 60)) == f"{path} ended with status 73: queue is full"
    program('sleep 600 & echo $! > "$0.pid"; wait')
    assert mailer.send(SendMail("ann", letter(), 2)) == f"{path} did not end within 2 s"
    pid = int(Path(f"{path}.pid").read_text())
    wait_for(lambda: not psutil.pid_exists(pid) or has_ended(psutil.Process(pid)), "the mailer's child to end")


def test_each_letter_goes_once_across_a_restart_and_a_hung_one_stops_no_other_owner():
    store, sent = Unsaved(), []

    class Tracked(Job):
        __hash__ = object.__hash__

    def post(*jobs):
        tracked = (Tracked(LocalJob(job, f"ap#{job}#1", owner, None, ""), location_of) for job, owner in jobs)
        return {job: Letter("end", ["a@b"], job.local.id, "") for job in tracked}

    async def live(hangs_for, until):
        async def call(request, *_):
            sent.append(request.letter.subject)
            await asyncio.sleep(600 if request.owner == hangs_for else 0)

        tasks, announcer = Tasks(pytest.fail), SimpleNamespace(chore_done=lambda *_: None)
        calls = SimpleNamespace(children=SimpleNamespace(call=call))
        outbox = Outbox(SimpleNamespace(store=store, tasks=tasks, announcer=announcer, calls=calls))
        outbox.start()
        await outbox.post(post(("1.0", "ann"), ("1.1", "ann"), ("2.0", "bob")))
        async with asyncio.timeout(60):
            while until not in sent:
                await asyncio.sleep(0.01)
        await tasks.stop(grace=0.05)

    asyncio.run(live(hangs_for="ann", until="2.0"))
    assert sent == ["1.0", "2.0"]
    asyncio.run(live(hangs_for=None, until="1.1"))
    assert sent == ["1.0", "2.0", "1.1"]
