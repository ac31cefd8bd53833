"""The policy pass rests in proportion to its work, and waiting for a schedd that hangs is no work."""

from benchmarks.simulation.plan import ACCESS_POINT, Fault, make_plan
from benchmarks.simulation.run import run


def test_periodic_policy_is_on_time_after_the_local_schedd_has_hung():
    plan = make_plan(1, 1)._replace(faults=[Fault(25, "freeze local schedd", ACCESS_POINT, 60)], mischief=[])
    world = run(1, plan)
    assert world.evidence.jobs["timed-policy"].expired
    assert not world.violations
