"""The same jobs through stock and through us, to one cluster with accounting, and from one manager to the other."""

import re

import pytest

from gridmanager_sandbox import wait_for
from tests.harness.queues import GRID_SUBMIT, PATIENCE, WHOLE_LIFE, wait_gone
from tests.harness.services import answer, prose, wait_refusal, watch
from tests.harness.slurm import ALL_TYPES, QUICK, SlurmPoint, wait_state

STOCK = "+Stock = true\n"
OURS = "Stock =!= true"
HOOK = """
echo "#SBATCH --comment=hook"
for name in Text Number Walltime Cores_Min Cores_Max blah_opt_mpinodes; do echo "#SBATCH --x-$name=${!name}"; done |
    sed 's/^#SBATCH/##/'
"""
# It says what it was given, and what it finds where it runs.
REPORT = """#!/bin/sh
printf '[%s]' "$@"; echo " $NOTE|$OTHER|$SITE|$NODE_COUNT|$(cat)|$(cat elsewhere)|${X509_USER_PROXY##*/}"
echo complaint >&2; echo made > made; echo kept > "kept-$1"
exit 3
"""
SHAPES = [
    "batch_queue = long\nbatch_project = physics\nbatch_runtime = 7290\nrequest_memory = 2000\n+NodeNumber = 2\n"
    '+SMPGranularity = 2\n+Text = "it\'s text"\n+Number = 5\n+CERequirements = "Text,Number"',
    "+WholeNodes = true\n+HostNumber = 1\n+NodeNumber = 3\nbatch_extra_submit_args = --nice=5\n"
    '+remote_queue = "main"\n+CERequirements = [ Text = "nested"; Number = 1 + 1 ]',
    "+HostNumber = 1\nrequest_cpus = 4\n+remote_RequestMemory = 30\n"
    '+remote_cerequirements = Walltime == 600 && Cores >= 2 && 8 > Cores && Text == "an expression"',
]
ENFORCES_MEMORY = {
    "SelectTypeParameters": "CR_CPU_Memory",
    "DefMemPerCPU": 500,
    "JobAcctGatherParams": "OverMemoryKill",
    "JobAcctGatherFrequency": "task=1",
}
ATTRIBUTES = ["ExitCode", "ExitBySignal", "GridJobStatus", "NumJobStarts", "CpusProvisioned", "JobStatus"]


@pytest.fixture(scope="module")
def slurm(module_box):
    return module_box.slurm("cluster", accounting=True, settings=QUICK | ENFORCES_MEMORY)


@pytest.fixture(scope="module")
def point(module_box, slurm):
    blahp, login = module_box.blahp(slurm), module_box.login_node(slurm)
    blahp.hook.write_text(HOOK)
    (environment := blahp.folder / "environment").write_text("# The site's.\nexport SITE=ours\n")
    blahp.configure(f"blah_job_env_confs={environment}")
    pool = module_box.pool("ap", extra=blahp.settings | login.settings)
    point = SlurmPoint(module_box, pool, login, local={"constraint": OURS})
    login.resource = login.with_blahp(blahp)
    point.login = login
    point.start()
    yield point
    assert not point.service.events("internal_error")


@pytest.fixture(scope="module")
def overdue(point, slurm):
    """The controller looks at time limits every 30 s, so other tests run meanwhile."""
    point.gate("overdue")
    (job,) = point.submit(slurm, "batch_runtime = 600", name="overdue")
    point.wait_started("overdue")
    slurm.run("scontrol", "update", f"JobId={point.copy(job)}", "EndTime=now+1")
    return job


def test_slurm_is_asked_for_the_same(point, slurm, overdue):
    slurm.run("scontrol", "update", "partition=main", "state=down")
    slurm.run("scontrol", "update", "partition=long", "state=down")
    pairs = [[point.submit(slurm, f"{side}{lines}")[0] for side in (STOCK, "")] for lines in SHAPES]

    def asked(job):
        script = slurm.run("scontrol", "write", "batch_script", point.copy(job), "-")
        return re.findall(r"^(?:#SBATCH (?!-[Joe] |--open-mode)|## ).*", script, re.MULTILINE)

    try:
        for theirs, ours in pairs:
            assert asked(ours) == asked(theirs)
            ids = [point.pool.job(job)["GridJobId"].replace(f"_{job}_", "_JOB_") for job in (theirs, ours)]
            assert len({re.sub(r"_\d+ slurm/(\d{8})/\d+$", r" \1", each) for each in ids}) == 1
        assert '## --x-Text="its text"' in asked(pairs[0][1])
    finally:
        point.run("condor_rm", *(job for pair in pairs for job in pair))
        slurm.run("scontrol", "update", "partition=main", "state=up")


def test_jobs_get_and_leave_the_same_here_and_over_ssh(point, slurm):
    point.write("report", REPORT, 0o755)
    point.write("stdin", "from stdin")
    point.write("far/elsewhere", "from afar")
    jobs = {}
    for place, site in (("here", slurm), ("ssh", point.login)):
        for side in ("stock", "ours"):
            name = f"{place}-{side}"
            proxy = point.box.proxy(point.box.workdir(point.owner) / "proxy", point.owner)  # Stock deletes it.
            lines = (
                f"executable = report\narguments = \"{name} 'two words' it''s\"\ninput = stdin\nerror = {name}.err\n"
                "environment = \"NOTE='a note' OTHER=2\"\ntransfer_input_files = far/elsewhere\n+NodeNumber = 2\n"
                f'transfer_output_files = made, kept-{name}\ntransfer_output_remaps = "made=far/{name}"\n'
                f"x509userproxy = {proxy}\n{STOCK * (side == 'stock')}"
            )
            jobs[name] = point.submit(site, lines, name=name)[0]

    def outcome(name):
        ad, files = point.ended(jobs[name]), (f"{name}.out", f"{name}.err", f"far/{name}", f"kept-{name}")
        texts = [(point.folder / each).read_text().replace(name, "NAME") for each in files]
        return texts, {each: ad.get(each) for each in ATTRIBUTES}, point.events(jobs[name])

    for place in ("here", "ssh"):
        ours = outcome(f"{place}-ours")
        assert ours[0][0] == "[NAME][two words][its] a note|2|ours|2|from stdin|from afar|proxy\n"
        assert (ours[1]["ExitCode"], ours[2]) == (3, WHOLE_LIFE)
        theirs = outcome(f"{place}-stock")
        assert ours[0] == theirs[0]
        assert ours[1] == theirs[1] | {"NumJobStarts": 1}  # Stock counts no start that falls between two of its looks.


def test_a_time_limit_and_a_lack_of_memory_are_named_and_a_job_may_name_its_cluster(point, slurm, overdue):
    point.write("greedy", "#!/bin/sh\nall=$(yes | head -c 40000000)\nsleep 600\n", 0o755)
    (greedy,) = point.submit(slurm, "executable = greedy\nrequest_memory = 20")
    (named,) = point.submit(slurm, "batch_queue = main@sandbox", codes="2")
    assert point.wait_held(greedy) == "Slurm job failed: it ran out of memory"
    assert point.wait_held(overdue) == "Slurm job failed: it reached its time limit"
    point.assert_done([named])
    assert (point.ended(named)["ExitCode"], point.ended(named)["GridJobId"][-8:]) == (2, "@sandbox")
    assert not point.service.events("orphan")
    point.run("condor_rm", greedy, overdue)
    wait_gone(point.pool, greedy, overdue)


def test_jobs_in_flight_pass_from_stock_to_us_and_back(point, slurm):
    point.close_gate()
    sites = (slurm, point.login)
    theirs = [point.submit(site, STOCK, codes="4")[0] for site in sites]
    ours = [point.submit(site, codes="5")[0] for site in sites]
    point.wait_started(*theirs, *ours)
    point.wait_logged(theirs + ours, GRID_SUBMIT)
    for job in theirs:
        point.copy(job)
    point.service.stop()
    point.pool.kill()
    point.service.configure({"local": {"constraint": "Stock =?= true"}})
    point.pool.revive()
    point.service.hand_back()
    point.service.take_over()
    point.pool.kill()
    point.pool.revive()
    point.start()
    point.open_gate()
    try:
        point.assert_done(theirs + ours)
        assert [point.ended(job)["ExitCode"] for job in theirs + ours] == [4, 4, 5, 5]
        assert {each["job"] for each in point.service.events("job_completed")} & {*theirs, *ours} == {*theirs}
        assert not point.login.sandboxes()
    finally:
        point.service.stop()
        point.service.hand_back()
        point.pool.kill()
        point.pool.revive()


def test_observe_mode_reports_what_stock_has_wrong(point, slurm):
    """It logs a cancelled job as completed, and while the controller is down one that runs."""
    observer = watch(point.box, point.pool, grid_types=ALL_TYPES).start()
    point.close_gate()
    cancelled, live = point.submit(slurm, STOCK, count=2)
    (refused,) = point.submit(slurm, f"{STOCK}batch_queue = absent")
    copies = {job: point.copy(job) for job in (cancelled, live)}
    for job in copies:
        observer.wait_event("job_status", job=job, remote_status="RUNNING")
    slurm.run("scancel", copies[cancelled])
    wait_state(slurm, copies[cancelled], "CANCELLED")
    assert observer.wait_event("job_misreported", job=cancelled)["reason"] == "it was cancelled"
    wait_for(lambda: "it was cancelled" in prose(observer, "why", cancelled), "the history to have that", PATIENCE)
    assert observer.events("job_status", job=cancelled)[-1]["message"].endswith("ended at its site: it was cancelled.")
    causes = {each["job"]: row["cause"] for row in answer(observer, "failures") for each in row["jobs"]}
    assert causes[cancelled] == "Slurm job failed: it was cancelled"
    wait_refusal(observer, refused, "invalid partition")

    slurm.stop()
    assert point.ended(live)["JobStatus"] == 4
    slurm.revive()
    assert observer.wait_event("job_misreported", job=live)["reason"] == "it is still RUNNING"
    observer.wait_event("orphan", remote_id=copies[live])

    def counts():
        (row,) = answer(observer, "report", "--by", "owner")
        return row["succeeded"], row["failed"]

    observer.stop()
    observer.start()
    before = counts()
    slurm.run("scancel", copies[live])
    wait_for(lambda: counts() == (before[0], before[1] + 1), "its real end to be counted", PATIENCE)
