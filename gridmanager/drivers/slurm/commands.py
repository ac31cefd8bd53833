"""Slurm's commands, each with the parser of what it prints. Nothing here runs them.

Fields are asked for by name, as their `--json` changes from release to release. Each ends with a random separator,
since a job's name and folder can hold any text.
"""

import re
from collections.abc import Collection, Iterable, Iterator
from dataclasses import dataclass
from shlex import quote

from gridmanager.core.failures import CallError, Cause, Failure, clipped
from gridmanager.drivers.slurm.shell import Ran

MOST_IDS = 5000  # On one command line.
REVOKED = "REVOKED"  # Another cluster of the federation has taken the job. It stays so after the job has ended.
_SQUEUE = [
    "JobID",
    "State",
    "exit_code",
    "NodeList",
    "StartTime",
    "EndTime",
    "NumCPUs",
    "Name",
    "Reason",
    "RestartCnt",
    "Command",
    "WorkDir",
]
_SACCT = [
    "JobIDRaw",
    "State",
    "ExitCode",
    "NodeList",
    "Start",
    "End",
    "AllocCPUS",
    "JobName",
    "UserCPU",
    "SystemCPU",
    "WorkDir",
]
_NUMBER = re.compile("[0-9]{1,10}")
_NOT_NOW = re.compile(
    r"Unable to contact slurm|Socket timed out|Zero Bytes were|Connection (refused|reset|timed out)|Transport endpoint"
    r"|Communication \w+ failure|Message (send|receive) failure|Unexpected (missing socket|message)|standby mode"
    r"|Munge (en|de)code|authentication error|rate limit|Could not establish a configuration"
    r"|[Pp]roblem talking to the database",
)
_FULL = re.compile(r"temporarily (unable|unavailable|disabled)|System submissions disabled|(Max|Grp)Submit\w*Limit")


@dataclass(slots=True)
class Row:
    """A job as the controller or accounting has it. Times are in seconds, and 0 where Slurm gives none."""

    id: str
    state: str
    code: int = 0
    signal: int = 0
    nodes: str = ""
    started: int = 0
    ended: int = 0
    cpus: int = 0
    name: str = ""
    reason: str = ""  # From accounting, this is the rest of the state, as in `CANCELLED by 0`.
    restarts: int = 0
    command: str = ""
    folder: str = ""
    cpu: tuple[float, float] | None = None  # User and system.


def split(remote_id: str) -> tuple[str, str]:
    """The number and the cluster, which is empty for the default one."""
    number, _, cluster = remote_id.partition("@")
    return number, cluster


def by_cluster(remote_ids: Iterable[str]) -> dict[str, list[str]]:
    found: dict[str, list[str]] = {}
    for number, cluster in map(split, remote_ids):
        found.setdefault(cluster, []).append(number)
    return found


def _tool(name: str, cluster: str) -> str:
    return f'"$gm_bin"{name}{f" -M {quote(cluster)}" * bool(cluster)}'


def squeue(cluster: str, separator: str, siblings: bool = False) -> str:
    """One user's jobs have a request of their own, while several ids would fetch the whole queue."""
    fields = ",".join(f"{name}:0{separator}" for name in _SQUEUE)
    more = " --sibling" * siblings
    return f'env SLURM_TIME_FORMAT=%s {_tool("squeue", cluster)} -h -a -t all -u "$EUID" -O {fields}{more}'


def sacct(cluster: str, numbers: Collection[str], separator: str, within: float) -> str:
    options = f'-n -p --delimiter={separator} -u "$EUID" -o {",".join(_SACCT)} -j {quote(",".join(numbers))}'
    return f"gm_within {within:g} env SLURM_TIME_FORMAT=%s {_tool('sacct', cluster)} {options}"


def hold(cluster: str, numbers: Collection[str]) -> str:
    return f"{_tool('scontrol', cluster)} uhold {quote(','.join(numbers))}"


def release(cluster: str, numbers: Collection[str]) -> str:
    return f"{_tool('scontrol', cluster)} release {quote(','.join(numbers))}"


def scancel(cluster: str, numbers: Collection[str], only_pending: bool) -> str:
    return f"{_tool('scancel', cluster)} {'-t PENDING ' * only_pending}{' '.join(map(quote, numbers))}"


PING = f"{_tool('scontrol', '')} ping"


def check_ping(ran: Ran) -> None:
    """Older releases exit with 0 whatever they have found."""
    if not re.search(r"^Slurmctld.*\bUP\b", ran.out, re.MULTILINE):
        down = re.search(r"^Slurmctld.*", ran.out, re.MULTILINE)
        raise CallError(Failure(Cause.REFUSED, clipped(down[0])) if down else failure_of("scontrol", ran))


def failure_of(tool: str, ran: Ran) -> Failure:
    """Why we could not ask. It is never the fault of a job."""
    if ran.status in (126, 127):
        return Failure(Cause.REFUSED, f"{tool} can't be run: put it on PATH, or set slurm_binpath in blah.config")
    if _FULL.search(ran.err):
        return Failure(Cause.FULL, ran.complaint)
    cause = Cause.TIMED_OUT if ran.status == 137 or "timed out" in ran.err else Cause.REFUSED
    return Failure(cause, ran.complaint if ran.complaint.startswith(tool) else f"{tool}: {ran.complaint}")


def is_passing(ran: Ran) -> bool:
    """Whether sbatch failed for a reason that is not the job's. Slurm may then have taken the job all the same."""
    return ran.status >= 126 or bool(_NOT_NOW.search(ran.err) or _FULL.search(ran.err))


def submitted(ran: Ran) -> str | None:
    """The remote id. A site's own sbatch may print lines around it, or leave `--parsable` out."""
    pattern = r"^(?:Submitted batch job )?([0-9]{1,10})(?:(?:;| on cluster )(\w[\w.-]{0,99}))?\s*$"
    found = re.findall(pattern, ran.out, re.MULTILINE | re.ASCII)
    return "@".join(filter(None, found[0])) if len(found) == 1 and not ran.status else None


def parse_squeue(ran: Ran, cluster: str, separator: str) -> dict[str, Row]:
    """Given a user that it doesn't know, squeue complains, lists nothing, and exits with 0."""
    if ran.status or "Invalid user" in ran.err:
        raise CallError(failure_of("squeue", ran))
    rows = {}
    for fields in _records("squeue", ran.out, separator, len(_SQUEUE)):
        row = _row(fields, cluster)
        row.reason, row.restarts, row.command, row.folder = fields[8], _number(fields[9]), fields[10], fields[11]
        if _NUMBER.fullmatch(fields[0]) and not (row.state == REVOKED and row.id in rows):
            rows[row.id] = row
    return rows


def parse_sacct(ran: Ran, cluster: str, separator: str) -> dict[str, Row] | None:
    """None if the cluster keeps no accounts. A job's own line has the CPU time of all its steps."""
    if "accounting storage is disabled" in (ran.err + ran.out[:200]).lower() or ran.status == 127:
        return None
    if ran.status or _NOT_NOW.search(ran.err):
        raise CallError(failure_of("sacct", ran))
    rows = {}
    for fields in _records("sacct", ran.out, separator, len(_SACCT)):
        if _NUMBER.fullmatch(fields[0]):
            row = _row(fields, cluster)
            row.cpu, row.folder = (seconds(fields[8]), seconds(fields[9])), fields[10]
            rows[row.id] = row
    return rows


def _records(tool: str, out: str, separator: str, width: int) -> Iterator[list[str]]:
    """Whatever comes before a record's id is a heading, or a site's message."""
    fields = out.split(separator)[:-1]
    if len(fields) % width or (not fields and re.search(r"^\s*[0-9]+\b.*\b[A-Z]", out, re.MULTILINE)):
        raise CallError(Failure(Cause.CUT_SHORT, f"{tool} did not print the fields that it was asked for"))
    for start in range(0, len(fields), width):
        yield [fields[start].rpartition("\n")[2].strip(), *fields[start + 1 : start + width]]


def _row(fields: list[str], cluster: str) -> Row:
    number, said, status, nodes, started, ended, cpus, name = fields[:8]
    state, _, rest = said.strip().partition(" ")
    if ":" in status:
        code, signal = map(_number, status.split(":")[:2])
    else:  # squeue before 23.02 prints the status as `wait` gave it.
        code, signal = _number(status) >> 8 & 0xFF, _number(status) & 0x7F
    nodes = "" if nodes.startswith(("None", "(null)", "n/a")) else nodes.strip()
    remote_id = f"{number}@{cluster}" if cluster else number
    return Row(remote_id, state, code, signal, nodes, _number(started), _number(ended), _number(cpus), name, rest)


def _number(text: str) -> int:
    return int(text) if re.fullmatch(r"\s*[0-9]{1,10}\s*", text) else 0


def seconds(text: str) -> float:
    """Of `[days-][hours:]minutes:seconds[.fraction]`."""
    found = re.fullmatch(r"(?:([0-9]{1,9})-)?(?:([0-9]{1,9}):)?([0-9]{1,9}):([0-9]{1,2}(?:\.[0-9]+)?)", text)
    return (
        sum(float(part or 0) * unit for part, unit in zip(found.groups(), (86400, 3600, 60, 1), strict=True))
        if found
        else 0.0
    )
