"""What a job's state means, and how the job ended, from Slurm's word and from the exit file that its script leaves.

Only the script knows a signal from an exit code. Only Slurm knows for sure why it ended a job, but it also writes that
to the exit file, which is the script's stderr. So the end is known when the controller has forgotten the job.
"""

import re

import msgspec

from gridmanager.core.failures import clipped
from gridmanager.core.jobs import Status
from gridmanager.drivers.slurm.commands import Row

LINE = "gridmanager:"  # Begins the script's own lines in the exit file.
TIME_LIMIT, NODE_FAILED = "it reached its time limit", "its node failed"
NO_MEMORY, PREEMPTED, CANCELLED = "it ran out of memory", "it was pre-empted", "it was cancelled"
_CUT_SHORT = {
    "TIMEOUT": TIME_LIMIT,
    "DEADLINE": "it could not end by its deadline",
    "NODE_FAIL": NODE_FAILED,
    "BOOT_FAIL": "its node failed to boot",
    "OUT_OF_MEMORY": NO_MEMORY,
    "PREEMPTED": PREEMPTED,
    "CANCELLED": CANCELLED,
}
_WAITING = "PENDING CONFIGURING REQUEUED REQUEUE_FED REQUEUE_HOLD RESV_DEL_HOLD SPECIAL_EXIT EXPEDITING"
_STARTED = "RUNNING COMPLETING SUSPENDED STOPPED RESIZING SIGNALING STAGE_OUT"
STATUSES = {
    **dict.fromkeys(_WAITING.split(), Status.IDLE),
    **dict.fromkeys(_STARTED.split(), Status.RUNNING),
    **dict.fromkeys(("COMPLETED", "FAILED", *_CUT_SHORT), Status.COMPLETED),
}
# What slurmstepd writes, the most telling first.
_MESSAGES = {
    r"oom[-_]kill|[Ee]xceeded (job )?memory limit": NO_MEMORY,
    r"CANCELLED AT .* DUE TO TIME LIMIT": TIME_LIMIT,
    r"CANCELLED AT .* DUE TO NODE FAILURE": NODE_FAILED,
    r"CANCELLED AT .* DUE TO PREEMPTION": PREEMPTED,
    r"CANCELLED AT ": CANCELLED,
}
_LAUNCH_FAILED = 53  # In the place of a signal.


class End(msgspec.Struct, omit_defaults=True):
    """It has one of `code`, `signal` and `failure`. `unmoved` is the folder of outputs that are not in place."""

    code: int | None = None
    signal: int | None = None
    failure: str | None = None
    node: str = ""
    started: int = 0
    ended: int = 0
    cpus: int = 0
    cpu: tuple[float, float] | None = None
    unmoved: str | None = None


def has_ended(row: Row | None) -> bool:
    return row is not None and STATUSES.get(row.state) is Status.COMPLETED


def end_of(row: Row | None, exit_file: str = "") -> End | None:
    """None if neither tells of an end. A `row` that has not ended is accounting's, and out of date."""
    end = _in_file(exit_file)
    said = next((reason for pattern, reason in _MESSAGES.items() if re.search(pattern, exit_file)), None)
    if row is None or not has_ended(row):
        end.failure = said or end.failure
    else:
        end.node, end.cpus, end.cpu = row.nodes, row.cpus or end.cpus, row.cpu if row.cpu and any(row.cpu) else end.cpu
        end.started, end.ended = (row.started, row.ended) if row.nodes else (0, 0)
        _judge(end, row, said, _line(exit_file, "(?:failed|got) (.+)"))
    if end.failure:
        end.code = end.signal = None
    return None if (end.code, end.signal, end.failure) == (None, None, None) else end


def _judge(end: End, row: Row, said: str | None, by_script: str | None) -> None:
    noted = 128 + end.signal if end.signal else end.code
    code = row.code + 128 if row.state == "FAILED" and noted == row.code + 128 else row.code  # sacct 24.11 drops 128.
    if row.state in _CUT_SHORT:
        by = f" by uid {row.reason[3:]}" if re.fullmatch("by [0-9]+", row.reason) else ""
        end.failure = said if said == NO_MEMORY else _CUT_SHORT[row.state] + by
    elif row.state == "FAILED" and (said or by_script):
        end.failure = said or end.failure
    elif row.state == "FAILED" and (row.signal == _LAUNCH_FAILED or "Launch" in row.reason or not code + row.signal):
        end.failure = "its node could not start it, as when the job's folder is missing or read-only there"
    elif row.signal or (end.signal and code == noted):
        end.code, end.signal, end.failure = None, row.signal or end.signal, None
    else:
        end.code, end.signal, end.failure = code, None, None


def _line(exit_file: str, pattern: str) -> str | None:
    found = re.findall(rf"^{LINE} {pattern}$", exit_file, re.MULTILINE)
    return found[-1] if found else None


def _in_file(text: str) -> End:
    """bash tells a signal from an exit code above 128 only in its list of jobs."""
    end = End(unmoved=_line(text, "unmoved (/.*)"))
    if start := _line(text, r"start ([0-9]{1,10} [0-9]{1,6} \S*)"):
        started, cpus, end.node = start.split(" ")
        end.started, end.cpus = int(started), int(cpus)
    if times := re.findall(r"^([0-9]{1,9})m([0-9]+\.[0-9]+)s ([0-9]{1,9})m([0-9]+\.[0-9]+)s$", text, re.MULTILINE):
        user_minutes, user, system_minutes, system = map(float, times[-1])
        end.cpu = 60 * user_minutes + user, 60 * system_minutes + system
    if last := _line(text, "exit ([0-9]{1,3} [0-9]{1,10})"):
        status, end.ended = map(int, last.split())
        listed = re.search(r"^\[[0-9]+\][+-]? +(?!Running|Stopped|Exit|Done)\S.* gm_job", text, re.MULTILINE)
        end.code, end.signal = (None, status - 128) if listed and status > 128 else (status, None)
    if reason := _line(text, "failed (.+)"):
        end.failure = clipped(reason)
    elif signal := _line(text, "got ([A-Z]+)"):
        end.failure = f"Slurm stopped it with SIG{signal}"
    return end
