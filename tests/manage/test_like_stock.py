"""The same submit files go through condor_gridmanager at one access point, and through us at another."""

from typing import NamedTuple

import pytest

from gridmanager_sandbox import wait_for
from tests.harness.desk import Desk
from tests.harness.queues import COMPLETED, EXECUTE, GRID_SUBMIT, HELD, PATIENCE, SUBMIT, TERMINATE, events_in, id_of
from tests.harness.services import manager

PAYLOAD = """#!/bin/sh
printf '<%s>' "$@"
echo
env | LC_ALL=C grep -a '^T_' | LC_ALL=C sort
for file in $(find . -name '*.in' | sort); do echo "$file: $(cat "$file")"; done
cat
echo complaint >&2
echo one > first.dat
echo two > second.dat
mkdir results && echo three > results/third.dat
[ "$1" = signal ] && kill -9 $$
exit "$1"
"""
COMMON = """
universe = grid
executable = payload.sh
arguments = 0
should_transfer_files = yes
transfer_output_files = ""
output = $(Cluster).$(Process).out
error = $(Cluster).$(Process).err
log = events.log
"""
CASES = {
    "factory": """
        copy_to_spool = true
        arguments = "0 -entry 'first entry' -site=$(DOLLAR)(name)"
        environment = "T_PILOT=$(Process) T_NOTE='a b'"
        +SciTokensFile = ""
        +Owner = undefined
        +xcount = 4
        +EntryName = "First"
        job_ad_information_attrs = EntryName
        periodic_remove = JobStatus == 1 && time() - EnteredCurrentStatus > 7200
        queue 2""",
    "worker": """
        transfer_input_files = plain.in
        transfer_output_files = first.dat
        +remote_JobUniverse = 5
        +remote_TransferOutput = ""
        +remote_WhenToTransferOutput = "ON_EXIT_OR_EVICT"
        +remote_queue = "long"
        +remote_PeriodicRemove = JobStatus == 5 && time() - EnteredCurrentStatus > 7200
        leave_in_queue = JobStatus == 4
        output = logs/worker.out
        error = logs/worker.err
        queue""",
    "pilot": """
        arguments = $(code)
        when_to_transfer_output = on_exit_or_evict
        kill_sig = SIGTERM
        on_exit_hold = ExitCode =!= 0
        on_exit_hold_subcode = 55
        queue code in (0, 9)""",
    "failure": "arguments = 3\nqueue",
    "signal": "arguments = signal\nqueue",
    "characters": r"""
        arguments = "0 $(DOLLAR) $(DOLLAR)HOME $(DOLLAR)(x) 'it''s' ""q"" a;b,c #d é \n '' $(Process)\"
        environment = "T_A='x; y' T_B=$(DOLLAR)(y) T_C=""q"" T_D='it''s' T_E=$(Process) T_F=\"
        queue 2""",
    "old_syntax": 'arguments = 0 a\\"b c\\d\nenvironment = T_A=1 2;T_B=x\nqueue',
    "not_utf8": 'arguments = "0 caf\udce9 $(Process)"\nenvironment = "T_A=\udcff\udcfe"\nqueue 2',
    "match_time": 'arguments = "0 $$(OpSys) $$([1+2]) $$(Absent:fallback) $(Process)"\nqueue 2',
    "folders": """
        transfer_input_files = contents/, whole, plain.in
        input = plain.in
        transfer_output_files = results, first.dat
        queue""",
    "remaps": """
        transfer_output_files = first.dat, second.dat
        transfer_output_remaps = "first.dat=logs/one.dat;second.dat=two$(DOLLAR).dat"
        output = logs/$(DOLLAR)x'y'.out
        queue""",
    "awkward_remaps": r"""
        transfer_output_files = first.dat, second.dat
        transfer_output_remaps = "first.dat = logs/two words.dat; second.dat = logs/semi\;colon.dat"
        output = logs/a b.out
        queue""",
    "one_stream": "output = both.txt\nerror = both.txt\nqueue",
    "one_stream_in_folder": "output = logs/both.txt\nerror = logs/both.txt\nqueue",
    "new_files": "transfer_output_files =\ninitialdir = odd; $(DOLLAR)place\nlog = ../events.log\nqueue",
    "remote_arguments": '+remote_Args = "0 from the override"\nqueue',
    "remote_universe": "remote_universe = local\ninitialdir = local\nlog = ../events.log\nqueue",
    "odd_names": "initialdir = d\udce9j\udce0\nlog = ../events.log\noutput = ./\udcff.out\nqueue",
    "spooled": "transfer_input_files = plain.in\noutput = logs/spooled.out\nlog = spooled.log\nqueue",
}
# The stock gridmanager 23.9.6 loses or misplaces these files.
BEYOND_STOCK = {
    "awkward_remaps": {"logs/two words.dat": b"one\n", "logs/semi;colon.dat": b"two\n", "logs/a b.out": b"<0>\n"},
    "one_stream_in_folder": {"logs/both.txt": b"<0>\ncomplaint\n"},
}
SPOOLING = 16
FOLDERS = ("logs", "local", "odd; $place", "d\udce9j\udce0")
FINAL = (
    *("JobStatus", "GridJobStatus", "Managed", "ExitCode", "ExitSignal", "ExitBySignal", "NumJobStarts"),
    *("HoldReason", "HoldReasonCode", "HoldReasonSubCode", "NumSystemHolds", "SpooledOutputFiles"),
)
UNSET = {"Managed": "Schedd"}  # What HTCondor takes the absence to mean.
TWO_JOBS = {"factory", "pilot", "characters", "not_utf8", "match_time"}


class Run(NamedTuple):
    desks: dict[str, Desk]
    ads: dict[str, list[dict]]


def submit_all(box, pool, site):
    desks = {}
    for case, lines in CASES.items():
        desk = desks[case] = Desk(box, pool)
        desk.write("payload.sh", PAYLOAD, 0o755)
        for name in ("plain.in", "contents/a.in", "contents/b.in", "whole/c.in", *(f"{each}/x" for each in FOLDERS)):
            desk.write(name, f"text of {name}")
        lines = "\n".join(line.strip() for line in lines.splitlines())
        desk.write("job.sub", f'{COMMON}grid_resource = {site.resource}\n+Case = "{case}"\n{lines}\n')
        desk.run("condor_submit", *["-spool"] * (case == "spooled"), "job.sub")
    return desks


def is_over(ad):
    if ad["JobStatus"] == HELD:
        return ad.get("HoldReasonCode") != SPOOLING and ad.get("Managed") != "External"
    return (ad["JobStatus"], ad.get("Managed")) == (COMPLETED, "ScheddDone")


def final_ads(pool):
    names = ["ClusterId", "ProcId", "Case", *FINAL]
    wait_for(lambda: all(map(is_over, pool.jobs(attributes=names))), f"the jobs of {pool.name} to end", 2 * PATIENCE)
    ads = sorted({id_of(ad): ad for ad in pool.jobs(attributes=names) + pool.history(attributes=names)}.items())
    return {case: [ad for _, ad in ads if ad["Case"] == case] for case in CASES}


@pytest.fixture(scope="module")
def site(module_box):
    return module_box.pool("site", slots=6)


@pytest.fixture(scope="module")
def runs(module_box, site):
    pools = [module_box.pool("stock"), module_box.pool("ours")]
    manager(module_box, pools[1]).start()
    desks = [submit_all(module_box, pool, site) for pool in pools]
    found = [Run(each, final_ads(pool)) for each, pool in zip(desks, pools, strict=True)]
    for run in found:
        run.desks["spooled"].run("condor_transfer_data", id_of(run.ads["spooled"][0]))
    return found


def files_of(desk):
    paths = [path for path in desk.folder.rglob("*") if path.is_file() and path.suffix not in (".log", ".sub")]
    return {str(path.relative_to(desk.folder)): path.read_bytes() for path in paths}


def logged(run, case):
    log = run.desks[case].folder / ("spooled.log" if case == "spooled" else "events.log")
    return [events_in(log, id_of(ad)) for ad in run.ads[case]]


@pytest.mark.parametrize("case", BEYOND_STOCK)
def test_files_land_where_the_job_says(runs, case):
    assert files_of(runs[1].desks[case]).items() >= BEYOND_STOCK[case].items()


@pytest.mark.parametrize("case", [case for case in CASES if case not in BEYOND_STOCK])
def test_the_same_files_come_back(runs, case):
    stock, ours = (files_of(run.desks[case]) for run in runs)
    assert ours == stock
    assert any(content.startswith(b"<") for content in ours.values())


@pytest.mark.parametrize("case", CASES)
def test_the_final_attributes_are_the_same(runs, case):
    stock, ours = ([{name: ad.get(name, UNSET.get(name)) for name in FINAL} for ad in run.ads[case]] for run in runs)
    assert len(ours) == 1 + (case in TWO_JOBS)
    assert ours == stock


@pytest.mark.parametrize("case", CASES)
def test_the_same_events_are_logged(runs, case):
    stock, ours = (logged(run, case) for run in runs)
    for events in stock:
        if EXECUTE not in events:  # It logs no start for a job that began and ended between two of its polls.
            companions = events[1 : events.index(GRID_SUBMIT)]  # The job's information may follow each event.
            start = events.index(GRID_SUBMIT) + 1 + len(companions)
            events[start:start] = [EXECUTE, *companions]
    assert ours == stock


def test_a_plain_job_logs_four_events(runs):
    assert logged(runs[1], "failure") == [[SUBMIT, GRID_SUBMIT, EXECUTE, TERMINATE]]


def test_awkward_text_reaches_the_payload_exactly(runs):
    def output(case):
        return files_of(runs[1].desks[case])[f"{id_of(runs[1].ads[case][1])}.out"]

    assert output("characters").decode().splitlines() == [
        r"""<0><$><$HOME><$(x)><it's><"q"><a;b,c><#d><é><\n><><1\>""",
        *("T_A=x; y", "T_B=$(y)", 'T_C="q"', "T_D=it's", "T_E=1", "T_F=\\"),
    ]
    assert output("not_utf8") == b"<0><caf\xe9><1>\nT_A=\xff\xfe\n"
    assert output("match_time") == b"<0><LINUX><3><fallback><1>\n"


def test_nothing_of_ours_is_left_at_the_site(runs, site):
    ours = f'SubmitterId == "{runs[1].desks["pilot"].pool.name}"'
    wait_for(lambda: not site.jobs(ours, ["ClusterId"]), "the copies to go", PATIENCE)
    assert len(site.history(ours, ["ClusterId"])) == len(CASES) + len(TWO_JOBS)
