"""The submit commands that scenarios have, and why they never have the others in HTCondor's manual."""

import gzip
import re
from collections.abc import Iterable
from fnmatch import fnmatchcase

from gridmanager_sandbox.install import Installation

LONG = "long" * 400
LATIN_1 = "caf\udce9"
COMMON = """
universe = grid
executable = payload.sh
should_transfer_files = yes
transfer_output_files = first.dat
output = job.out
error = job.err
log = events.log
requirements = MY.Waiting =!= true
"""
CREDENTIALS = [
    "scitokens_file = $(credentials)/token",
    "use_scitokens = true\nscitokens_file = $(credentials)/token",
    "x509userproxy = $(credentials)/proxy",
    "use_x509userproxy = true\nx509userproxy = $(credentials)/proxy\ndelegate_job_GSI_credentials_lifetime = 7200",
]
RUNS_ELSEWHERE = "remote_initialdir = $(folder)"  # The site then misses the output, and holds the job.
INPUTS = ("plain.in", "contents/a.in", "contents/b.in", "whole/c.in", "deep/er/d.in", "logs/keep", "below/plain.in")

# A job has at most one entry of each group.
ANYWHERE = [
    [
        "arguments = \"one 'two words' $(DOLLAR)HOME\"",
        'arguments = old a\\"b c\\d',
        'arguments = "back\\slash \'it\'\'s\' ""q"" a;b,c #d é <x>&amp; end\\"',
        f"arguments = {LONG}",
        "# A comment, and a line that goes on.\narguments = first \\\n  second",
    ],
    ["environment = \"T_A='x; y' T_B=c:\\dir T_C=é\"", "environment = T_A=1 2;T_B=x", "getenv = T_*"],
    ["input = plain.in", "input = below/plain.in", "input = /dev/null\ntransfer_input = false"],
    ["output = logs/job.out", "output = with space.out", "output = /dev/null", "transfer_output = false"],
    ["error = logs/job.err", "error = job.out", "transfer_error = false"],
    ["transfer_input_files = plain.in", "transfer_input_files = plain.in, contents/a.in"],
    [
        'transfer_output_files = ""',
        "transfer_output_files = first.dat, second.dat",
        'transfer_output_files = first.dat, second.dat\ntransfer_output_remaps = "first.dat=logs/one;second.dat=two"',
    ],
    ["copy_to_spool = true", "executable = $(folder)/payload.sh\ntransfer_executable = false"],
    ["leave_in_queue = JobStatus == 4", "leave_in_queue = false"],
    ["log_xml = true", "dagman_log = nodes.log", "job_ad_information_attrs = Experiment, JobStatus, Absent"],
    ["submit_event_notes = a note", "submit_event_user_notes = mine", "submit_event_notes_attrs = Experiment"],
    [
        "notification = complete",
        "notification = error",
        "notification = always\nnotify_user = someone@example.org\nemail_attributes = Experiment",
        "notification = never",
    ],
    ["request_cpus = 2", "request_memory = 100", "request_disk = 2000", "image_size = 4000", "request_gpus = 0"],
    ["priority = 3", "batch_name = some pilots", "description = a \\ pilot", "nice_user = true", "rank = Memory"],
    ["accounting_group = physics\naccounting_group_user = ann", "concurrency_limits = disk:2"],
    ["allowed_job_duration = 7200", "allowed_execute_duration = 7200", "job_lease_duration = 3000"],
    ["batch_queue = long", "batch_project = p\nbatch_runtime = 600\nbatch_extra_submit_args = --no-requeue"],
    ['+Formula = Listed[0] + TARGET.Cpus\n+Listed = {1, [a = "b\\c"]}', f'+Note = "{LATIN_1} {LONG}"'],
    ["hold = true", "max_materialize = 1", "max_idle = 1", "skip_filechecks = true", "periodic_vacate = false"],
]
AT_A_SCHEDD = [
    [f'arguments = "{LATIN_1} $$(OpSys)"', 'arguments = "$$(OpSys) $$([1+2])"', '+remote_Args = "from the override"'],
    ["transfer_input_files = contents/, whole, plain.in", "transfer_input_files = deep/er/d.in"],
    [
        "transfer_output_files = results, first.dat",
        "transfer_output_files = results/third.dat",
        "transfer_output_files =",
    ],
    ["preserve_relative_paths = true", "when_to_transfer_output = on_exit", "manifest = false\nmanifest_dir ="],
    ["max_transfer_input_mb = 10\nmax_transfer_output_mb = 10", "erase_output_and_error_on_restart = false"],
    [
        "encrypt_input_files = plain.in\nencrypt_output_files = first.dat",
        "dont_encrypt_input_files = plain.in\ndont_encrypt_output_files = first.dat",
    ],
    [
        "kill_sig = SIGTERM\nkill_sig_timeout = 5\nhold_kill_sig = SIGTERM\nremove_kill_sig = SIGTERM",
        "job_max_vacate_time = 5",
    ],
    ["want_graceful_removal = true", "max_job_retirement_time = 0", "keep_claim_idle = 1", "next_job_start_delay = 0"],
    ["coresize = 0", "stack_size = 8000000", "want_job_networking = true", "concurrency_limits_expr = undefined"],
    [
        "job_machine_attrs = OpSys\njob_machine_attrs_history_length = 2",
        "ulog_execute_attrs = OpSys",
        "match_list_length = 2",
    ],
    [
        "retry_request_memory = 200",
        "retry_request_disk = 4000",
        RUNS_ELSEWHERE,
        "stream_output = false\nstream_error = false\nstream_input = false",
    ],
]
AT_ARC = [
    ["arc_rte = ENV/SANDBOX", "arc_rte = ENV/SANDBOX with options"],
    ["arc_resources = <WallTime>3600</WallTime>"],
    ["arc_application = <Environment><Name>T_RAW</Name><Value>yes</Value></Environment>"],
    ["arc_data_staging = <OutputFile><Name>second.dat</Name></OutputFile>"],
]
AT_SLURM = [
    ["+NodeNumber = 2", "+NodeNumber = 2\n+SMPGranularity = 2", "+HostNumber = 1"],
    ["batch_extra_submit_args = --nice=5", "+remote_BatchRuntime = 7290", '+remote_queue = "long"'],
    ['+CERequirements = "Experiment"', '+remote_cerequirements = Experiment == "other"'],
    ['+remote_Arguments = "from the override"', '+remote_Environment = "T_A=overridden"'],
]
# The scenario itself sets these.
OF_THE_SCENARIO = ("grid_resource", "initialdir", "queue")

NOT_GENERATED = {
    "ec2_* gce_* azure_* cloud_label_* WantNameTag": "Cloud grid types stay with condor_gridmanager.",
    "vm_* xen_* docker_* container_* transfer_container mount_under_scratch jar_files java_vm_args machine_count": (
        "They belong to other universes. condor_submit refuses them for a grid job, or leaves them out."
    ),
    "load_profile run_as_owner rendezvousdir": "They are for Windows, or for a Globus that is gone.",
    "output_destination checkpoint_destination output_directory transfer_plugins public_input_files aws_* gs_*"
    " use_oauth_services": "They need a storage service or a credd. A gridmanager only passes them on to the site.",
    "require_gpus request_ gpus_* cuda_version encrypt_execute_directory primary_unix_group starter_*"
    " retry_request_memory_* transfer_checkpoint_files checkpoint_exit_code": (
        "They need a worker node that the sandbox lacks. A gridmanager only passes them on to the site."
    ),
    "cron_* deferral_*": "condor_submit refuses them for a grid job.",
    "noop_job* skip_if_dataflow": "The schedd ends such a job itself, before any gridmanager sees it.",
    "shell": "condor_submit turns it into an executable and arguments, and the scenario needs its own executable.",
}


def names_in(lines: Iterable[str]) -> set[str]:
    return {name.lower() for text in lines for name in re.findall(r"^(\w+) *=", text, re.MULTILINE)}


def unaccounted(installation: Installation, generated: set[str]) -> list[str]:
    """The commands in this HTCondor's own manual that are neither generated nor excused."""
    manual = gzip.decompress((installation.release / "share/man/man1/htcondor-jdl.1.gz").read_bytes()).decode()
    documented = {name.lower() for name in re.findall(r"^\.TP\n\.B (\w+)\1", manual, re.MULTILINE)}
    if len(documented) < 100:
        raise ValueError("the manual of the submit commands has another form than expected")
    return not_excused(documented - generated - set(OF_THE_SCENARIO), NOT_GENERATED)


def not_excused(names: Iterable[str], reasons: dict[str, str]) -> list[str]:
    excused = " ".join(reasons).lower().split()
    return sorted(name for name in names if not any(fnmatchcase(name, glob) for glob in excused))
