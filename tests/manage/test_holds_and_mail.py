"""What a job's owner is told: a hold for each release, one removal, and the mail that the stock gridmanager sends."""

import email
import pwd
import re

import pytest

from gridmanager_sandbox import wait_for
from tests.harness.desk import NEVER, Desk
from tests.harness.queues import ABORT, GRID_SUBMIT, HOLD, PATIENCE, RELEASE, SUBMIT, TERMINATE, wait_ad, wait_gone
from tests.harness.services import manager

MAILER = (
    '#!/bin/sh\nfile=$(mktemp "$0.XXXXXX")\n{ echo "X-Run: $(id -un) $*"; cat; } > "$file"\nmv "$file" "$file.eml"\n'
)
# Submit commands, the exit code, and whether there is mail.
WISHES = [
    ("notification = complete", "0", True),
    ("notification = always\nnotify_user = ann@lab.example, bob@lab.example\nbatch_name = Nightly", "3", True),
    ('notification = error\nnotify_user = carol\nemail_attributes = Run, Absent, ExitCode\n+Run = "7b"', "3", True),
    ("notification = error", "0", False),
    ("notification = never", "3", False),
]


def with_mailer(box, name):
    folder = box.workdir(box.owners[0])
    folder.chmod(0o777)
    (mailer := folder / "sendmail").write_text(MAILER)
    mailer.chmod(0o755)
    extra = {"SENDMAIL": str(mailer), "MAIL_FROM": "pool@ap.example", "EMAIL_DOMAIN": "home.example"}
    pool = box.pool(name, extra=extra)
    pool.letters = lambda: [email.message_from_bytes(path.read_bytes()) for path in folder.glob("*.eml")]
    return pool


@pytest.fixture(scope="module")
def pool(module_box):
    return with_mailer(module_box, "ap")


@pytest.fixture(scope="module")
def site(module_box):
    return module_box.pool("site", slots=5, stock=False)


@pytest.fixture(scope="module")
def service(module_box, pool):
    return manager(module_box, pool).start()


def gist(letter):
    """All but the host, the folder, the times and the signature."""
    lines = letter.get_payload().splitlines()
    told = [line for line in lines if re.match(r"Condor job|exited|\tfrom batch|\w+ = ", line)]
    labels = [line.partition(":")[0] for line in lines if re.match(r"[A-Z][\w /]+:( {2}|$)", line)]
    return [letter[name].split() for name in ("Subject", "From", "To", "X-Run")], told, labels


def test_mail_is_what_the_stock_gridmanager_sends(module_box, pool, site, service):
    stock = with_mailer(module_box, "stock")
    desks = [Desk(module_box, each, gated=False) for each in (stock, pool)]
    jobs = [[desk.submit(site, lines, codes=code)[0] for lines, code, _ in WISHES] for desk in desks]
    for desk, its_jobs in zip(desks, jobs, strict=True):
        desk.wait_logged(its_jobs, TERMINATE)
        wait_gone(desk.pool, *its_jobs)
    # Letters go out in order, so once this one has, no other is still on its way.
    [held] = desks[1].submit(site, "notification = error\nerror = $$(OpSys).err")

    def letters(access_point, about):
        return [each for each in access_point.letters() if re.search(about, each["Subject"])]

    [hold] = wait_for(lambda: letters(pool, f"Job {held} put on hold"), "the letter about the hold", PATIENCE)
    assert f"\tError sending files to schedd {site.name}: " in hold.get_payload()
    count = sum(is_sent for _, _, is_sent in WISHES)
    wait_for(lambda: len(letters(stock, r"Job [\d.]+$")) >= count, "the stock gridmanager's letters", PATIENCE)
    theirs, ours = (sorted(map(gist, letters(each, r"Job [\d.]+$"))) for each in (stock, pool))
    assert ours == theirs and len(ours) == count
    assert pwd.getpwnam(hold["X-Run"].split()[0]).pw_uid != 0


def test_every_release_follows_its_hold_and_a_job_that_stays_is_removed_once(module_box, pool, site, service):
    desk = Desk(module_box, pool)
    jobs = desk.submit(site, f"{NEVER}leave_in_queue = true", 6)
    desk.wait_logged(jobs, GRID_SUBMIT)

    def hold_and_release(count):
        for job in jobs:
            desk.run("condor_hold", job)
            desk.run("condor_release", job)
        desk.wait_logged(jobs, RELEASE, count)

    hold_and_release(1)
    for job in jobs:
        wait_ad(pool, job, Managed="External")
    service.kill()
    hold_and_release(2)
    desk.run("condor_hold", jobs[0])
    desk.wait_logged(jobs[:1], HOLD, 3)
    service.start()
    wait_ad(pool, jobs[0], Managed="Schedd")
    desk.run("condor_rm", *jobs)
    for job in jobs:
        wait_ad(pool, job, Managed="ScheddDone")
    desk.run("condor_rm", "-forcex", *jobs)
    wait_gone(pool, *jobs)
    pairs = [SUBMIT, GRID_SUBMIT, HOLD, RELEASE, HOLD, RELEASE]
    assert [desk.events(job) for job in jobs] == [[*pairs, HOLD, ABORT]] + [[*pairs, ABORT]] * 5
