"""The names by which a copy's job is known at the cluster.

Hooks and users set a job's name and comment. So the mark is the file name of its script, which squeue shows as its
command, and which nothing can change.
"""

import hashlib
import os
import re
from urllib.parse import quote, unquote

from gridmanager.core.ids import job_of
from gridmanager.drivers.output.staging import PREFIX

LONGEST_NAME = 240  # Bytes, of a file.
INPUTS = f"{PREFIX}inputs"  # In a folder into which jobs copy their inputs, while any of them runs.
_SCRIPT = re.compile(r"/gridmanager=([^/=]{1,800})=([\w%.~/-]{1,4000})=\.sh\b", re.ASCII)
_STOCKS = re.compile(r"bl_\w{6}", re.ASCII)  # The blahp's name for its script, and so for the job.
_JOB_NAME = re.compile(r"bl_[0-9a-f]{12}")


def _digest(text: str) -> str:
    return hashlib.sha256(os.fsencode(text)).hexdigest()


def script_name(owner: str, global_id: str) -> str:
    """A relative path, with folders in it if one name would be too long."""
    mark = quote(os.fsencode(global_id), safe="").replace("~", "%7E")
    parts = [mark[start : start + LONGEST_NAME // 2] for start in range(0, len(mark), LONGEST_NAME // 2)]
    return f"gridmanager={quote(owner, safe='')}={'~/'.join(parts)}=.sh"


def job_behind(command: str) -> tuple[str, str] | None:
    """The owner and the global id, if the script is one of ours."""
    found = _SCRIPT.search(command)
    global_id = unquote(found[2].replace("~/", ""), errors="surrogateescape") if found else ""
    return (unquote(found[1]), global_id) if found and job_of(global_id) else None


def job_name(global_id: str) -> str:
    """Of the blahp's form. It is what accounting knows the job by, unless a hook gives another."""
    return f"bl_{_digest(global_id)[:12]}"


def exit_file(folder: str, global_id: str, number: str) -> str:
    return os.path.join(folder, f"{PREFIX}{job_name(global_id)}.{number}")


def user_of_inputs(folder: str, number: str) -> str:
    """The file that says that this copy may need the inputs which jobs have copied into that folder."""
    return os.path.join(folder, INPUTS, "jobs", f"{PREFIX}{number}")


def name_in(exit_file: str, number: str) -> str | None:
    """The job name, if that is the exit file of the copy with this number. An earlier copy's may be left on a job."""
    found = re.fullmatch(rf"/.*/{re.escape(PREFIX)}({_JOB_NAME.pattern})\.{number}", f"/{exit_file}", re.DOTALL)
    return found[1] if found and exit_file.startswith("/") else None


def is_our_name(name: str) -> bool:
    return bool(_JOB_NAME.fullmatch(name))


def is_stocks(command: str, name: str) -> bool:
    """A hook may have replaced the name, and a site's own sbatch the script."""
    return any(map(_STOCKS.fullmatch, (os.path.basename(command.partition(" ")[0]), name)))


def sandbox_of(collectors: str, global_id: str) -> str:
    """As the stock gridmanager names it. It is a word in the GridJobId, and over ssh the name of a folder."""
    name = re.sub(r"[^\w.+=\[\]-]", "_", f"{re.split(r'[?, ]', collectors)[0] or 'NoPool'}_{global_id}", flags=re.ASCII)
    return name if len(name) <= LONGEST_NAME else f"{name[: LONGEST_NAME - 16]}{_digest(name)[:16]}"


def sandbox_path(sandbox: str) -> str:
    """Below the folder for sandboxes, where condor_ft-gahp looks for it."""
    digest = _digest(sandbox)
    return f"{digest[:4]}/{digest[:8]}/{sandbox}"
