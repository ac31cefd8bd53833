"""The batch script of a job. All that the job gave is quoted; only the site's own configuration is shell code."""

import os
import re
from collections.abc import Iterator
from shlex import quote

from gridmanager.drivers.slurm import marks
from gridmanager.drivers.slurm.blah import Config
from gridmanager.drivers.slurm.ends import LINE
from gridmanager.drivers.slurm.job import Job
from gridmanager.drivers.slurm.shell import quoted

_OF_BASH = re.compile(r"E?UID|PPID|OPTIND|S?RANDOM|SECONDS|HISTCMD|LINENO|MAILCHECK|SHELLOPTS|BASH\w*|EPOCH\w+")
_NICE = "/usr/bin/nice -n 0 --"
# It exits as the blahp's script does, so that the stock gridmanager can take the job over: with 128 more than the
# signal that killed the job, and with 255 if it got one itself. An input's copy appears whole: jobs share folders.
_FUNCTIONS = f"""
gm_say() {{ echo "{LINE} $*" >&9; }}
gm_fail() {{ gm_say "failed $*"; gm_leave 1; }}
gm_leave() {{
    [ -z "$gm_shares" ] || gm_tidy
    [ -z "$gm_own" ] || {{ cd / && rm -rf -- "$gm_own"; }}
    LC_ALL=C times >&9; gm_say "exit $1 $(date +%s)"; exit "$1"
}}
gm_forward() {{ gm_say "got $1"; gm_got=$1; [ -z "$gm_pid" ] || kill -"$1" "$gm_pid"; }} 2>/dev/null
gm_copy() {{
    if [ "$1" -ef "./$2" ]; then :; elif [ -d "$1" ]; then cp -RL -- "$1" .
    else cp -- "$1" "./.$2.$SLURM_JOB_ID" && mv -f -- "./.$2.$SLURM_JOB_ID" "./$2"; fi
}}
gm_move() {{ [ ! -e "$1" ] || [ "$1" -ef "$2" ] || mv -f -- "$1" "$2" || {{ gm_say "unmoved $PWD"; gm_own=; }}; }}
gm_own= gm_pid= gm_got= gm_shares=
for gm_each in HUP INT QUIT TERM XCPU; do trap "gm_forward $gm_each" $gm_each; done
"""
# Jobs that run in one folder share the copies of their inputs, so the last to end removes them. `made` has a link to
# the source of each copy that replaced nothing, and only one that still equals its source goes. A lock that is a minute
# old is a dead job's, since the comparing stops sooner.
_SHARING = f"""
gm_inputs={marks.INPUTS} gm_user={marks.user_of_inputs("", "")}$SLURM_JOB_ID
gm_lock() {{ local n; for ((n = 5 * $1; n; n--)); do mkdir $gm_inputs.lock && return; sleep 0.2; done; false; }}
gm_share() {{
    [ -w . ] || return
    gm_lock 60
    mkdir -m 700 $gm_inputs
    [ -O $gm_inputs ] && [ ! -L $gm_inputs ] && mkdir -p $gm_inputs/{{jobs,made}} && : >"$gm_user" && gm_shares=yes
    rmdir $gm_inputs.lock
}} 2>/dev/null
gm_note() {{
    local each name
    [ -z "$gm_shares" ] || for each; do
        name=${{each##*/}}
        [ ! -e "$each" ] || [ -e "./$name" ] || [ -L "./$name" ] || ln -sfT -- "$each" "$gm_inputs/made/$name"
    done
}} 2>/dev/null
gm_tidy() {{
    local each until=$((SECONDS + 15))
    for each in "${{gm_kept[@]}}"; do rm -f -- "$gm_inputs/made/$each"; done
    rm -f -- "$gm_user"
    gm_lock 5 || return
    if rmdir $gm_inputs/jobs; then
        for each in $gm_inputs/made/{{*,.[!.]*,..?*}}; do
            ((SECONDS < until)) && [ -L "$each" ] && ! [ "$each" -ef "./${{each##*/}}" ] &&
                timeout 15 diff -rq "$each" "./${{each##*/}}" && rm -rf "./${{each##*/}}"
        done
        rm -rf $gm_inputs
    fi
    rmdir $gm_inputs.lock
}} >/dev/null 2>&1"""
_RUN = """
trap 'LC_ALL=C jobs >&9' CHLD
gm_job &
gm_pid=$!
[ -z "$gm_got" ] || kill -"$gm_got" $gm_pid
until wait $gm_pid; gm_status=$?; ! kill -0 $gm_pid; do :; done 2>/dev/null
trap - CHLD
[ -z "$gm_got" ] || gm_leave 255"""


def header(global_id: str, options: list[str], hook: str, extra: list[str], can_write: bool) -> str:
    """Of two directives the later wins. Slurm can't start a job whose stderr it can't open."""
    errors = marks.exit_file("", global_id, "%j") if can_write else os.devnull
    ours = [f"-J {marks.job_name(global_id)}", f"-o {os.devnull}", f"-e {errors}", "--open-mode=append", *options]
    return "\n".join(["#!/bin/bash", *(f"#SBATCH {each}" for each in ours), *filter(None, [hook]), *extra])


def body(job: Job, global_id: str, sandbox: str, config: Config) -> str:
    exit_file = f'{quote(marks.exit_file(job.folder, global_id, ""))}"$SLURM_JOB_ID"'
    lines = [
        "",
        f"{{ : >{exit_file} && exec 9>>{exit_file}; }} || exec 9>{os.devnull}",
        _FUNCTIONS,
        'gm_say "start $(date +%s) ${SLURM_CPUS_ON_NODE:-0} $SLURMD_NODENAME"',
        "gm_job() {",
        *_environment(job, config),
        "}",
        *_before(job, sandbox, config),
        _RUN,
        *(f"gm_move {quoted(pair)}" for pair in job.outputs.items() if _is_moved(job, config, *pair)),
        'gm_leave "$gm_status"\n',
    ]
    return "\n".join(lines)


def copied(job: Job, config: Config) -> list[str]:
    """The inputs that are not yet where the job runs."""
    here = os.path.normpath(job.folder)
    there = {*job.stay, *(each for each in job.inputs if os.path.dirname(os.path.normpath(each)) == here)}
    return [each for each in job.inputs if not (config.in_workdir and each in there)]


def _is_moved(job: Job, config: Config, name: str, path: str) -> bool:
    return not os.path.isabs(name) and not (config.in_workdir and path == os.path.join(job.folder, name))


def _or_fail(command: str, reason: str) -> str:
    return f"{command} || gm_fail {quote(' '.join(reason.splitlines()))}"


def _before(job: Job, sandbox: str, config: Config) -> Iterator[str]:
    yield _or_fail(f"cd {quote(job.folder)}", f"its node has no folder {job.folder}")
    yield "export SLURM_SUBMIT_DIR=$PWD"
    if not config.in_workdir:
        home = f'"{config.temporary_home or "$PWD"}"/{quote(f"home_bl_{sandbox}")}'  # It may name the node's variables.
        yield _or_fail(f"mkdir -p -- {home} && cd -- {home} && gm_own=$PWD", "its node could not make a folder for it")
    elif inputs := copied(job, config):
        yield from _sharing(job, inputs)
    for path in copied(job, config):
        source = f"{path}." if path.endswith("/") else path
        yield _or_fail(f"gm_copy {quoted([source, os.path.basename(source)])}", f"its node could not copy {path}")
    stdin, out, err = (job.streams[name] for name in ("In", "Out", "Err"))
    yield _or_fail(f"exec 3<{quote(stdin)}", f"its node could not read {stdin}")
    yield _or_fail(f"exec 4>{quote(out)}", f"its node could not write {out}")
    yield "exec 5>&4" if err == out else _or_fail(f"exec 5>{quote(err)}", f"its node could not write {err}")


def _sharing(job: Job, inputs: list[str]) -> Iterator[str]:
    """A `folder/` stands for what is in it. An input that is an output too stays."""
    tops = (
        os.path.relpath(os.path.join(job.folder, each), job.folder) for each in (*job.outputs, *job.outputs.values())
    )
    yield _SHARING
    yield f"gm_kept=({quoted(dict.fromkeys(each.partition('/')[0] for each in tops))}); gm_share"
    yield f"gm_note {' '.join(quote(each) + '{*,.[!.]*,..?*}' * each.endswith('/') for each in inputs)}"


def _can_export(name: str) -> bool:
    """bash evaluates what is given to some of its own variables, and refuses others."""
    return name.isascii() and name.isidentifier() and not _OF_BASH.fullmatch(name)


def _environment(job: Job, config: Config) -> Iterator[str]:
    """This runs in a process of its own, so that no variable of the job's can mislead the script."""
    plain = {name: to for name, to in job.environment.items() if _can_export(name)}
    yield 'exec <&3 >&4 3<&- 4>&- 9>&-; set -- "$PATH"'
    yield from (f"export {quote(f'{name}={to}')}" for name, to in plain.items())
    if config.merges_paths:
        yield '[ -z "$PATH" ] || [ "$PATH" = "$1" ] || export PATH=$PATH:$1'
    yield config.environment
    if job.proxy:
        yield f"export X509_USER_PROXY={quote(job.proxy)}"
    yield f"export NODE_COUNT={'' if job.tasks is None else job.tasks}"
    odd = quoted(f"{name}={to}" for name, to in job.environment.items() if name and name not in plain)
    # env would take a command with `=` in its path for one more variable, so nice goes between them.
    through = (
        f"/usr/bin/env -- {odd} {config.wrapper} " if config.wrapper else f"/usr/bin/env -- {odd} {_NICE} " * bool(odd)
    )
    yield f"exec -- {through}{quoted([job.command, *job.arguments])} 2>&5 5>&-"
