"""What a job asks of Slurm, read from its ad as the stock gridmanager and the blahp read it between them."""

import os
import re
from dataclasses import dataclass

from gridmanager.bindings.ads import Ad, has, number, text, value
from gridmanager.drivers import command_line, files, transfers
from gridmanager.drivers.files import sent_as
from gridmanager.drivers.slurm import requirements
from gridmanager.drivers.transfers import UnfitError

STREAMS = {"Out": "_condor_stdout", "Err": "_condor_stderr"}  # Their names over ssh, as under the stock gridmanager.
_WORD = re.compile(r"[\w.,:+@/=-]+", re.ASCII)
_ESCAPES = {"n": "\n", "t": "\t", "\\": "\\"}
# With these, sbatch makes no job, or many, or doesn't return.
# It takes any start of a long option, and several short ones in a word.
_UNWORKABLE = re.compile(r"--(ar[a-z]*|wai?t?|tes[a-z-]*|wr[a-z]*)(=.*)?|-[HIkOQsv]*[aW].*|hetjob|packjob", re.DOTALL)
_OPTION = re.compile(r"""(?:"[^"]*"|'[^']*'|\S)+""")
_PASSED = "Args Arguments Env Environment GridResource BatchProject BatchExtraSubmitArgs GPUMode GPUModel TransferInput"


@dataclass
class Job:
    """All paths are absolute, and the cluster's. `inputs` and `outputs` are for a job that shares our files."""

    folder: str
    command: str
    arguments: list[str]
    environment: dict[str, str]
    streams: dict[str, str]  # By `In`, `Out` and `Err`.
    proxy: str | None
    inputs: list[str]
    outputs: dict[str, str]  # Paths, by the names that the job gives them.
    tasks: int | None
    stay: tuple[str, ...] = ()  # Inputs that it gives by their whole path in its folder. The blahp leaves them there.


def _text(ad: Ad, name: str) -> str | None:
    return text(ad, sent_as(ad, name))


def _count(ad: Ad, name: str) -> int | None:
    return number(ad, sent_as(ad, name))


def own_folder(ad: Ad) -> str | None:
    """The one that the job names for its work at the cluster."""
    return text(ad, "remote_Iwd") or text(ad, "RemoteIwd")


def local_folder(ad: Ad) -> str:
    return os.path.join("/", own_folder(ad) or text(ad, "Iwd") or "")


def stream_at(ad: Ad, name: str, folder: str, over_ssh: bool) -> str:
    path = _text(ad, name) or os.devnull
    if over_ssh and path != os.devnull and value(ad, f"Transfer{name}") is not False:
        shared = name == "Err" and stream_at(ad, "Out", "", True) == STREAMS["Out"] and path == _text(ad, "Out")
        path = STREAMS.get("Out" if shared else name) or os.path.basename(path)
    return os.path.join(folder, path)


def outputs(ad: Ad, folder: str, over_ssh: bool) -> dict[str, str]:
    remaps = {} if over_ssh else files.remaps(_text(ad, "TransferOutputRemaps"))
    names = files.listed(ad, sent_as(ad, "TransferOutput"))
    return {name: os.path.join(folder, remaps.get(name) or name) for name in names}


def read(ad: Ad, folder: str, spool: str | None, over_ssh: bool) -> Job:
    """Over ssh, what the job sends lies in its `folder`."""
    if not folder.startswith("/") or re.search(r"[\0-\x1f]", folder):
        raise UnfitError(f"its folder {folder!r} must be an absolute path with no control character")
    command, proxy = text(ad, "remote_Cmd") or files.executable(ad, spool), _text(ad, "x509userproxy")
    if not command:
        raise UnfitError("it names no executable")
    inputs = files.listed(ad, sent_as(ad, "TransferInput"))
    if url := next((each for each in inputs if not files.is_file(each) and each != os.devnull), None):
        raise UnfitError(f"{url.partition(':')[0]}: is a URL, and only files can be inputs", transfers.STAGE_IN_FAILED)
    if over_ssh:
        inputs, proxy = [os.path.basename(each.rstrip("/")) for each in inputs], proxy and os.path.basename(proxy)
        if value(ad, "TransferExecutable") is not False:
            command = os.path.join(folder, os.path.basename(command))
    remote = "remote_" * (has(ad, "remote_Args") or has(ad, "remote_Arguments"))
    remote_environment = "remote_" * (has(ad, "remote_Env") or has(ad, "remote_Environment"))
    return Job(
        folder,
        command,
        command_line.arguments(ad, remote),
        command_line.environment(ad, remote_environment),
        {name: stream_at(ad, name, folder, over_ssh) for name in ("In", "Out", "Err")},
        proxy and os.path.join(folder, proxy),
        [os.path.join(folder, each) for each in inputs],
        outputs(ad, folder, over_ssh),
        _count(ad, "NodeNumber"),
        tuple(each for each in inputs if each.startswith(os.path.join(folder, ""))),
    )


def _queue(ad: Ad) -> str:
    return (text(ad, "remote_Queue") if has(ad, "remote_Queue") else text(ad, "BatchQueue")) or ""


def options(ad: Ad) -> list[str]:
    """For `#SBATCH` lines, in the blahp's order and spelling."""
    partition, _, cluster = _word(_queue(ad), "batch_queue").partition("@")
    seconds, model = _count(ad, "BatchRuntime"), _word(_text(ad, "GPUModel") or "", "GPUModel")
    gpus = number(ad, "RequestGpus") or 0
    gpus_wanted = gpus if gpus > 0 and not has(ad, "remote_GPUNumber") else _count(ad, "GPUNumber")
    found: list[tuple[str, object]] = [
        ("-A ", _word(_text(ad, "BatchProject") or "", "batch_project") or None),
        ("-t ", seconds and max(seconds // 60, 1)),  # `-t 0` would ask for no limit.
        ("--mem=", _count(ad, "RequestMemory")),
        ("-p ", partition or None),
        ("-M ", cluster or None),
        *_shape(ad),
        (f"--gres=gpu:{model}{':' * bool(model)}", 1 if model and gpus_wanted is None else gpus_wanted),
        ("--gres=mic:", _count(ad, "MICNumber")),
    ]
    return [f"{option}{given}" for option, given in found if given is not None]


def _shape(ad: Ad) -> list[tuple[str, object]]:
    tasks, per_node, nodes = (_count(ad, name) for name in ("NodeNumber", "SMPGranularity", "HostNumber"))
    if value(ad, sent_as(ad, "WholeNodes")) is not True:
        return [("-n ", tasks), ("-N ", nodes) if per_node is None else ("--ntasks-per-node ", per_node)]
    if per_node is not None:
        return [("-N ", 1 if nodes is None else nodes), ("--ntasks-per-node ", per_node), ("--exclusive", "")]
    return [] if nodes is None else [("-N ", nodes), ("-n ", tasks or None), ("--exclusive", "")]


def _word(given: str, what: str) -> str:
    if given.strip() and not _WORD.fullmatch(given.strip()):
        raise UnfitError(f"{what} is {given[:100]!r}, which is not one name")
    return given.strip()


def extra_lines(ad: Ad) -> list[str]:
    """From `batch_extra_submit_args`. Each is a directive, and never a command of the script."""
    given = " ".join((_text(ad, "BatchExtraSubmitArgs") or "").split())
    lines = re.sub(r"\\([nt\\])", lambda found: _ESCAPES[found[1]], given).split("\n")
    return [f"#SBATCH {each.strip().removeprefix('#SBATCH').strip()}" for each in lines if each.strip()]


def check_header(header: str) -> None:
    words = (word for line in header.split("\n") if line.startswith("#SBATCH") for word in _OPTION.findall(line))
    if found := next(filter(_UNWORKABLE.fullmatch, words), None):
        raise UnfitError(f"sbatch's option {found[:100]} can't be used, as a grid job is one Slurm job")


def hook_variables(ad: Ad, job: Job, sandbox: str, passed: tuple[str, ...] | None) -> dict[str, str]:
    """`passed` is as in `blah.Config`. The blahp passes only strings that way, and with no quotes."""
    known = {name: _text(ad, name) for name in (*_PASSED.split(), "TransferOutput", "TransferOutputRemaps")}
    known |= {name: _text(ad, name) for name in job.streams}
    known |= {"Cmd": job.command, "Iwd": job.folder, "x509userproxy": job.proxy, "Queue": _queue(ad) or None}
    known |= {"gridtype": "slurm", "JobDirectory": f"home_bl_{sandbox}"}
    if passed != ():
        known |= {name[7:]: text(ad, name) for name in ad if name.lower().startswith("remote_")}
    by_lower = {name.lower(): found for name, found in known.items()}
    strings = {name: by_lower.get(name.lower()) for name in (known if passed is None else passed)}
    found = {name: string for name, string in strings.items() if string is not None and requirements.is_variable(name)}
    return found | requirements.variables(ad) | ({} if job.tasks is None else {"blah_opt_mpinodes": str(job.tasks)})
