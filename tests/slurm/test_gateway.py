"""A pilot goes from a factory through an HTCondor-CE into Slurm, and we manage both hops."""

from tests.harness.desk import AccessPoint
from tests.harness.queues import RUNNING, WHOLE_LIFE, id_of, wait_ad, wait_empty, wait_gone
from tests.harness.services import alarms, answer, manager, refused
from tests.harness.slurm import RUN_IN_PLACE

HOOK = 'echo "#SBATCH --comment=through-CE-$CondorCE"\n'
PILOT = """#!/bin/sh
while [ -e "$1/gate" ]; do sleep 0.2; done
echo "$SLURM_JOB_PARTITION $SLURM_NTASKS $SLURM_MEM_PER_NODE" "$(id -un) $(ulimit -d) $(cat input)" \\
    "$(env | grep -c GRIDMAN)"
grep -c 'BEGIN CERT' "$X509_USER_PROXY" > result
exit 6
"""


def test_a_pilot_runs_in_slurm_behind_a_ce(box):
    slurm = box.slurm("cluster")
    blahp = box.blahp(slurm)
    blahp.configure(RUN_IN_PLACE)
    blahp.hook.write_text(HOOK)
    ce = box.ce("ce", blahp=blahp)
    gateway = manager(box, ce, grid_types=["slurm"]).start()
    factory = AccessPoint(box, box.factory("factory").schedds[1])
    factory.write("pilot", PILOT, 0o755)
    box.token(factory.folder / "token", factory.owner, box.owners[1])
    box.proxy(factory.folder / "proxy", factory.owner)
    factory.close_gate()
    factory.start()
    lines = "executable = pilot\nscitokens_file = token\nx509userproxy = proxy\ntransfer_output_files = result\n"
    pilots = factory.submit(ce, f'{lines}+xcount = 4\n+maxMemory = 1500\n+maxWallTime = 90\n+remote_queue = "long"', 2)

    for pilot in pilots:
        wait_ad(factory.pool, pilot, JobStatus=RUNNING)
    assert slurm.run("squeue", "-h", "-o", "%k %l").splitlines() == ["through-CE-1 1:30:00"] * 2
    assert len(answer(gateway, "status")["resources"]) == 1  # Although each pilot has its own proxy in the spool.
    routed = ce.jobs("RoutedFromJobId =!= undefined")[0]
    assert f"made job {id_of(routed)} of it" in refused(gateway, "why", routed["RoutedFromJobId"], status=2)
    factory.open_gate()
    wait_gone(factory.pool, *pilots)

    for pilot in pilots:
        assert factory.output(pilot) == f"long 4 1500 {box.owners[1]} unlimited the input 0\n"
        assert factory.events(pilot) == WHOLE_LIFE
    assert int((factory.folder / "result").read_text()) > 1
    assert [ad["ExitCode"] for ad in factory.pool.history()] == [6, 6]
    wait_empty(ce)
    assert len(gateway.events("job_completed")) == 2
    assert alarms(gateway) == alarms(factory.service) == []
    assert not factory.service.events("output_refused")
