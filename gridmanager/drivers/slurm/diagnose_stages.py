"""The stages of reaching a Slurm cluster, for `diagnose`."""

import statistics
import time

from gridmanager.core.diagnose_stage import Stage
from gridmanager.core.failures import clipped
from gridmanager.core.text import plural
from gridmanager.drivers.slurm import blah, commands
from gridmanager.drivers.slurm.cluster import Cluster
from gridmanager.drivers.slurm.site import SlurmSite

_TOOLS = "sbatch squeue scontrol scancel"
_TRIAL = 'gm_within 15 "$gm_bin"sbatch --test-only -D / -o /dev/null --wrap true'


def diagnose(site: SlurmSite, stage: str) -> Stage:
    """Raises CallError where that says it all."""
    with site.cluster() as cluster:
        ok, detail = _STAGES[stage](cluster)
    return Stage(stage, ok, clipped(detail))


def _shell(cluster: Cluster) -> tuple[bool | None, str]:
    who, config = cluster.shell.run('echo "$(id -un) on $HOSTNAME"').out, blah.read(cluster.shell)
    return True, f"we are {who}, with {config.file or 'no blah.config'} and {config.hook or 'no hook'}"


def _tools(cluster: Cluster) -> tuple[bool | None, str]:
    for tool in _TOOLS.split():
        if (ran := cluster.shell.run(f'"$gm_bin"{tool} --version')).status:
            return False, commands.failure_of(tool, ran).reason
    return True, f"{_TOOLS.replace(' ', ', ')} are of {ran.out}"


def _controller(cluster: Cluster) -> tuple[bool | None, str]:
    cluster.ping()
    return True, f"it has {plural(len(cluster.queue([''])), 'job')} of this account"


def _accounting(cluster: Cluster) -> tuple[bool | None, str]:
    """Jobs go on without it, so it never fails."""
    cluster.accounts(["1"])
    if failure := cluster.failures.get(""):
        return None, f"{failure.reason}. Exit files stand in for it"
    return (True, "sacct answers") if cluster.keeps_accounts else (None, "there is none. Exit files stand in for it")


def _write(cluster: Cluster) -> tuple[bool | None, str]:
    """A cluster may insist on a partition or an account, which real jobs name."""
    if (ran := cluster.shell.run(_TRIAL)).status:
        return False if commands.is_passing(ran) else None, f"a job with no options would be refused: {ran.complaint}"
    return True, "a job with no options would be taken"


def _round_trip(cluster: Cluster) -> tuple[bool | None, str]:
    times = []
    for _ in range(4):
        began = time.monotonic()
        cluster.ping()
        times.append(1000 * (time.monotonic() - began))
    return True, f"a request takes {statistics.median(times[1:]):.0f} ms, or {times[0]:.0f} with its login"


_STAGES = {
    "shell": _shell,
    "tools": _tools,
    "controller": _controller,
    "accounting": _accounting,
    "write": _write,
    "round_trip": _round_trip,
}
