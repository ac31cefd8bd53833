"""The blahp's configuration at the cluster, which is a shell script. We read it as the blahp does, and need none."""

import re
from shlex import quote
from typing import NamedTuple

from gridmanager.drivers.slurm.names import Login
from gridmanager.drivers.slurm.shell import Shell

HOOK = "slurm_local_submit_attributes.sh"

# The first argument is where the blahp is, or would be. A profile may have set filters and formats for Slurm's tools,
# with which a job could seem to be gone.
_SETUP = rf"""
gm_configure() {{
    local each; gm_blahp=$1; blah_run_in_workdir=yes
    blah_libexec_directory=/usr/libexec; [ -d "$1/libexec" ] && blah_libexec_directory=$1/libexec
    [ -d "$blah_libexec_directory/blahp" ] && blah_libexec_directory+=/blahp
    for gm_config in "$BLAHPD_CONFIG_LOCATION" "$1/etc/blah.config" /etc/blah.config ""; do
        [ -r "$gm_config" ] && blah_run_in_workdir= && break
    done
    for each in "$gm_config" ${{gm_config:+"$gm_config".d/*}} ~/.blah/user.config; do
        [ -f "$each" ] && [ -r "$each" ] && . "$each"
    done
    set +Ceuf
    gm_bin=${{slurm_binpath:+${{slurm_binpath%/}}/}}
    for gm_hook in ~/.blah/{HOOK} "$blah_libexec_directory/{HOOK}" ""; do [ -r "$gm_hook" ] && break; done
    gm_sandboxes=~/bosco/sandbox
    while IFS= read -r each; do
        [[ $each =~ ^BOSCO_SANDBOX_DIR\ *=\ *(.*[^\ ]) ]] && gm_sandboxes=${{BASH_REMATCH[1]/'$ENV(HOME)'/"$HOME"}}
    done 2>/dev/null <"$gm_blahp/etc/condor_config.ft-gahp"
    unset "${{!SQUEUE_@}}" "${{!SACCT_@}}" "${{!SCANCEL_@}}" SBATCH_WAIT SBATCH_ARRAY_INX
}}
"""
_VARIABLES = [
    "gm_config",
    "gm_hook",
    "gm_sandboxes",
    "blah_run_in_workdir",
    "blah_shared_directories",
    "blah_wn_temporary_home_dir",
    "blah_merge_paths",
    "blah_job_wrapper",
    "blah_pass_all_submit_attributes",
    "blah_pass_submit_attributes[*]",
    "blah_debug_save_submit_info",
]
_QUESTION = "".join(f'printf %s "${{{name}}}$gm_mark"\n' for name in _VARIABLES) + (
    "for each in ${blah_job_env_confs//,/ }; do grep '^[^# ]' -- \"$each\"; done 2>/dev/null </dev/null; gm_part"
)


class Config(NamedTuple):
    """`wrapper` and `environment` are the administrator's shell code."""

    file: str = ""
    hook: str = ""
    sandboxes: str = ""
    in_workdir: bool = True  # Otherwise each job runs in a folder of its own, below `temporary_home` or its workdir.
    temporary_home: str = ""
    merges_paths: bool = True
    wrapper: str = ""
    passed: tuple[str, ...] | None = ()  # The attributes that the hook gets besides CERequirements, or None for all.
    debug_folder: str = ""
    environment: str = ""


def setup(login: Login | None, location: str) -> str:
    """It sets `gm_bin`, which goes before the name of a tool. `location` is HTCondor's BLAHPD_LOCATION."""
    place = re.sub(
        r"^(~[\w.-]*/|~$|\$HOME/)?(.*)", lambda m: (m[1] or "") + quote(m[2]), login.glite if login else location
    )
    return f"{_SETUP}gm_configure {place} </dev/null >&2\n"


def read(shell: Shell) -> Config:
    shell.send(_QUESTION)
    file, hook, sandboxes, in_workdir, shared, home, merge, wrapper, all_, some, debug = (
        shell.part() for _ in _VARIABLES
    )
    return Config(
        file,
        hook,
        sandboxes,
        in_workdir == "yes" and (shared == "/" or not file),
        home,
        merge != "no",
        wrapper,
        None if all_.lower() in ("yes", "true", "1") else tuple(some.split()),
        debug,
        shell.part(),
    )
