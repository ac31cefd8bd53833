"""The rounds that go to Slurm: their scenarios, and their cluster."""

import random
from dataclasses import replace

from benchmarks.differential import commands, scenarios
from benchmarks.differential.scenarios import Scenario
from gridmanager_sandbox import Sandbox

CLUSTERS = ("slurm", "ssh")  # One cluster, as this host's own and through a login node.
SLURM_FROM = 1000  # The rounds with this seed and later ones go there.
CPUS = 400
HOOK = 'echo "#SBATCH -J ${Experiment:-none}"\n'


def of_seed(seed: int, number: int) -> Scenario:
    """It is drawn as for an ARC CE, which can't hold a copy either.

    Stock takes a job that Slurm has cancelled for a success, and is then no oracle for the rest of its life.
    """
    name = f"{seed}.{number}"
    chance, drawn = random.Random(f"Slurm {name}"), scenarios.of_seed(seed * scenarios.ARC_EVERY, number)
    own = [chance.choice(group) for group in commands.AT_SLURM if chance.random() < 0.2]
    lines = (*(line for line in drawn.lines if not line.startswith("arc_")), *own)
    runs = [run._replace(during=tuple(each for each in run.during if each != "site_remove")) for run in drawn.runs]
    return replace(drawn, name=name, site=chance.choice(CLUSTERS), lines=lines, runs=tuple(runs))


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
