"""Varied jobs go through stock and through us, under varied settings of the access point. The remote ads must agree."""

import os
import random

import pytest

from gridmanager_sandbox import wait_for
from tests.harness.desk import Desk
from tests.harness.queues import PATIENCE
from tests.harness.services import manager

SEEDS = [int(seed) for seed in os.environ.get("COPY_SEEDS", "1 2").split()]
CLUSTERS = 10

SETTINGS = [
    "DEFAULT_UNIVERSE = grid",
    "SUBMIT_ATTRS = $(SUBMIT_ATTRS) PeriodicHold\nPeriodicHold = JobStatus == 2",
    'SUBMIT_ATTRS = $(SUBMIT_ATTRS) +NotifyUser Campus\nNotifyUser = "desk@localhost"\nCampus = "north"',
    "TOOL.SUBMIT_EXPRS = AllowedJobDuration\nAllowedJobDuration = 5000",
    "SUBMIT_INSERT_DEFAULT_POLICY_EXPRS = true",
    "TOOL.SUBMIT_FACTORY_JOBS_BY_DEFAULT = true",
    "JOB_DEFAULT_REQUESTMEMORY = 77\nJOB_DEFAULT_REQUESTGPUS = 0",
    "JOB_DEFAULT_LEASE_DURATION = 999\nJOB_DEFAULT_NOTIFICATION = always",
    "APPEND_RANK_VANILLA = Memory\nAPPEND_REQ_VANILLA = Memory > 3",
    "SUBMIT_DEFAULT_SHOULD_TRANSFER_FILES = NO",
]
PASSED_ON = "remote_universe = grid\nremote_grid_resource = condor last localhost"
# A job has at most one line of each group.
OPTIONS = [
    ["arguments = \"a 'b c' $(Process)\"", "arguments = old style", '+remote_Args = "over ridden"'],
    ["environment = \"A=$(Process) B='x y'\"", "environment = A=1;B=2", '+remote_Environment = "C=3"'],
    ["output = logs/$(Process).out", "output = plain.out", '+remote_Out = "logs/far.out"'],
    ["error = logs/$(Process).err", "error = plain.err"],
    ["input = plain.in"],
    ["transfer_input_files = plain.in", "transfer_input_files = plain.in, logs"],
    ["transfer_output_files = a, b/c", '+TransferOutput = ""', '+remote_TransferOutput = "x"'],
    ['transfer_output_remaps = "a=logs/a"'],
    ["when_to_transfer_output = on_exit_or_evict", '+remote_ShouldTransferFiles = "IF_NEEDED"'],
    ["copy_to_spool = true", "transfer_executable = false\nexecutable = /bin/true"],
    ["request_memory = 10 + $(Process)", "request_memory = undefined", "+remote_RequestMemory = 300"],
    ["request_cpus = 2", "request_disk = undefined", "request_gpus = 1", "image_size = 4000"],
    ["max_retries = 2", "on_exit_hold = ExitCode == 1", "periodic_release = NumHolds < 2"],
    ["+remote_PeriodicRemove = NumJobStarts > 9", "leave_in_queue = JobStatus == 4"],
    ["job_lease_duration = 3000", "+remote_JobLeaseDuration = 700"],
    [
        "+remote_JobUniverse = 11",
        "+remote_JobUniverse = 5",
        "remote_universe = grid\nremote_grid_resource = condor a b",
    ],
    ['+ProjectName = "p$(Process)"', "accounting_group = physics", "batch_name = pilots", "nice_user = true"],
    ["priority = $(Process)", "rank = Memory", "concurrency_limits = disk:2"],
    ["+remote_SuccessCheckpointExitCode = 85", "+remote_WantParallelScheduling = true", '+remote_CronMinute = "5"'],
    ['+ChirpMine = "set by the user"', "+Listed = {1, [a = $(Process)]}", "+Formula = Listed[0] + TARGET.Cpus"],
    ["notification = complete", "kill_sig = SIGINT", "job_max_vacate_time = 30"],
]

OWN_TO_EACH_COPY = {
    *("ClusterId", "ProcId", "GlobalJobId", "TotalSubmitProcs", "SubmitterId", "SubmitterGlobalJobId", "Iwd"),
    *("QDate", "EnteredCurrentStatus", "StageInStart", "StageInFinish", "ServerTime", "AutoClusterId"),
    *("AutoClusterAttrs", "Scheduler"),
}
DIFFERENCES = {
    **dict.fromkeys(("GridManagerOutputFolder", "GridManagerOutputRemaps"), "for stock, should it fetch the output"),
    "LeaveJobInQueue": "ours also keeps a copy that never got its input, as proof that it didn't run",
    "CondorPlatform": "the submit engine signs its work",
    "SubmitVersion": "the same",
    "ManagedManager": "the local job's bookkeeping, which stock lets through",
    "LastJobStatus": "the same",
}


def description(chance, number):
    lines = [chance.choice(group) for group in OPTIONS if chance.random() < 0.3]
    return "\n".join([*lines, f'+Case = "{number}.$(Process)"', f"queue {chance.choice([1, 2, 3])}"])


def comparable(ad):
    found = {name.lower(): value for name, value in ad.items() if value is not None and not name.endswith("_RAW")}
    for name in (*OWN_TO_EACH_COPY, *DIFFERENCES):
        found.pop(name.lower(), None)
    if "timerremove" in found:
        found["timerremove"] = round((found["timerremove"] - ad["QDate"]) / 1000)
    for name in ("cmd", "submit_cmd"):  # Each access point has its own spool.
        found[name] = str(found.get(name)).replace("/stock/", "/ours/")
    remaps = found.get("submit_transferoutputremaps", "")
    return {**found, "submit_transferoutputremaps": remaps.replace(" ;", ";")}


@pytest.fixture(scope="module")
def pools(module_box):
    site = module_box.pool("site", stock=False)
    stock, ours = module_box.pool("stock"), module_box.pool("ours")
    return site, stock, ours, manager(module_box, ours).start()


@pytest.mark.parametrize("seed", SEEDS)
def test_the_remote_ads_agree(module_box, pools, seed):
    site, stock, ours, service = pools
    # Two seeds in a row use every setting between them.
    half = set(random.Random((seed + 1) // 2).sample(SETTINGS, len(SETTINGS) // 2))
    settings = "\n".join(each for each in SETTINGS if (each in half) == seed % 2)
    for pool in (stock, ours):
        pool.configure(settings)
    service.reload()

    chance, desk = random.Random(seed), Desk(module_box, stock)
    for name in ("plain.in", "logs/x"):
        desk.write(name, "text")
    common = f"universe = grid\ngrid_resource = {site.resource}\nexecutable = payload\n+Seed = {seed}\n"
    common += "should_transfer_files = yes\nlog = events.log\n"
    written = [description(chance, number) for number in range(CLUSTERS)]
    count = sum(len(pool.submit(common + each, desk.owner, desk.folder)) for each in written for pool in (stock, ours))

    arrived = f"Seed == {seed} && StageInFinish > 0 && JobStatus != 5"
    wait_for(lambda: len(site.jobs(arrived, ["ClusterId"])) == count, f"{count} copies", PATIENCE)
    copies = site.jobs(arrived)
    for pool in (stock, ours):
        pool.unconfigure(settings)
    theirs, mine = (
        {ad["Case"]: comparable(ad) for ad in copies if ad["SubmitterId"] == pool.name} for pool in (stock, ours)
    )
    assert len(mine) >= CLUSTERS
    differing = {
        (case, name): (theirs[case].get(name), ad.get(name))
        for case, ad in mine.items()
        for name in ad.keys() | theirs[case].keys()
        if ad.get(name) != theirs[case].get(name)
    }
    assert not differing, "\n".join([settings, *written])
