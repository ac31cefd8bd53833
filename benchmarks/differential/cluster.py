"""The rounds that go to Slurm: their scenarios, and their cluster."""

import random
import re
from dataclasses import replace

from benchmarks.differential import commands, scenarios
from benchmarks.differential.scenarios import Run, Scenario
from gridmanager_sandbox import Sandbox

CLUSTERS = ("slurm", "ssh")  # One cluster, as this host's own and through a login node.
SLURM_FROM = 1000  # The rounds with this seed and later ones go there.
# How stock holds a job that is to run again. The last thing that ssh said follows.
ONE_ATTEMPT_ONLY = re.compile(r"Attempts to submit failed: (Authorized use only\.\\+n)*")
CPUS = 400
HOOK = 'echo "#SBATCH -J ${Experiment:-none}"\n'


def of_seed(seed: int, number: int) -> Scenario:
    """It is drawn as for an ARC CE, which can't hold a copy either.

    What stock gets wrong has tests of its own, since it would be no oracle for the rest of such a life. It takes a
    cancelled job for a success and a signal for an exit code, can take 128 from an exit code, gives the shell a job's
    arguments, and on this host deletes a proxy that a job has read, and splits the name of its stdout at a space.
    """
    name = f"{seed}.{number}"
    chance, drawn = random.Random(f"Slurm {name}"), scenarios.of_seed(seed * scenarios.ARC_EVERY, number)
    own = [chance.choice(group) for group in commands.AT_SLURM if chance.random() < 0.2]
    site = chance.choice(CLUSTERS)
    left_out = r'arc_|arguments = .*(DOLLAR|\\")|arguments = .*""' + "|(use_)?x509" * (site == "slurm")
    left_out += "|output = with space" * (site == "slurm" and not drawn.spooled)
    lines = (*(line for line in drawn.lines if not re.match(left_out, line)), *own)
    return replace(drawn, name=name, site=site, lines=lines, runs=tuple(map(_with_an_oracle, drawn.runs)))


def _with_an_oracle(run: Run) -> Run:
    during = tuple(each for each in run.during if each != "site_remove")
    return run._replace(ending=run.ending.replace("signal", "77"), during=during)


class Cluster:
    """It has accounting, without which stock knows no exit code. `settings` are for an access point."""

    def __init__(self, box: Sandbox) -> None:
        self._slurm = box.slurm("cluster", CPUS, accounting=True, settings={"MessageTimeout": 30})
        blahp, self.login = box.blahp(self._slurm), box.login_node(self._slurm)
        blahp.hook.write_text(HOOK)
        self.settings = blahp.settings | self.login.settings
        self.resources = {"slurm": self._slurm.resource, "ssh": self.login.with_blahp(blahp)}

    def leftovers(self, access_point: str) -> list[str]:
        """The service's copies that are not over, and its folders at the login node."""
        scripts = [each for each in self._slurm.run("squeue", "-ho", "%o").split() if "/gridmanager=" in each]
        return scripts + [each.name for each in self.login.sandboxes() if f"_{access_point}_" in each.name]
