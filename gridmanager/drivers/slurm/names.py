"""How Slurm jobs spell their clusters and ids. A remote id is Slurm's number, with `@cluster` if it needs one."""

import re
from functools import lru_cache
from typing import NamedTuple

from gridmanager.core.ids import MalformedError, Site
from gridmanager.core.jobs import Status
from gridmanager.drivers.interface import GridType

NAME, PREFIX = "slurm", "batch slurm"
FAILED_AT_SITE = "Slurm job failed"
REMOTE_ID = re.compile(r"([0-9]{1,10})(?:@(\w[\w.-]{0,99}))?", re.ASCII)
_FORM = f"{PREFIX} [[<user>@]<host>[:<port>] [--rgahp-<option> ...]]"
_JOB_ID_FORM = f"{PREFIX} <sandbox> slurm/<date>/<id>"
_USER = r"[A-Za-z_][\w.-]{0,99}"
_HOST = re.compile(rf"(?:({_USER})@)?([A-Za-z0-9][\w.-]{{0,252}})(?::([0-9]{{1,5}}))?", re.ASCII)
_WITH_VALUE = {"user": "user", "key": "key", "pass": "passphrase", "glite": "glite", "script": "script"}
_SWITCHES: dict[str, dict[str, str | bool]] = {
    "nokey": {"key": ""},
    "nopass": {"passphrase": ""},
    "nobatchmode": {"batch_mode": False},
    "nologin": {"login_shell": False},
}


class Login(NamedTuple):
    """How to reach a cluster over ssh. The defaults are those of HTCondor's remote_gahp."""

    host: str = ""
    user: str = ""
    port: int = 0
    key: str = "~/.ssh/bosco_key.rsa"
    passphrase: str = "~/.bosco/.pass"  # The file that holds it.
    glite: str = "~/bosco/glite"
    script: str = ""  # It would start the blahp, so it is never run.
    batch_mode: bool = True
    login_shell: bool = True

    def __str__(self) -> str:
        return f"{self.user}{'@' * bool(self.user)}{self.host}{f':{self.port}' * bool(self.port)}"


@lru_cache(maxsize=1024)
def login_of(resource: str) -> Login | None:
    """None for the cluster of this host."""
    words, given = iter(resource.split()[2:]), dict[str, object]()
    for word in words:
        option = word.removeprefix("--rgahp-") if word.startswith("--rgahp-") else ""
        if option in _SWITCHES:
            given |= _SWITCHES[option]
        elif option in _WITH_VALUE and (value := next(words, "")):
            given[_WITH_VALUE[option]] = value
        elif "host" not in given and (found := _HOST.fullmatch(word)) and int(found[3] or 0) < 2**16:
            given |= {"host": found[2], "port": int(found[3] or 0)} | ({"user": found[1]} if found[1] else {})
        else:
            raise MalformedError(f"{resource!r} is not of the form '{_FORM}': {word!r} is out of place")
    login = Login(**given)  # type: ignore[arg-type]
    is_sound = (
        login.host and re.fullmatch(f"({_USER})?", login.user, re.ASCII) and "".join(resource.split()).isprintable()
    )
    if given and not is_sound:
        raise MalformedError(f"{resource!r} is not of the form '{_FORM}'")
    return login if given else None


def parse_resource(text: str) -> Site:
    if (login := login_of(text)) is None:
        return Site(PREFIX, NAME, PREFIX, NAME, "", (NAME,))
    spelled, name = " ".join([PREFIX, *text.split()[2:]]), str(login)
    key = " ".join([PREFIX, name, *(f"{each}" for each in login[3:] if login[3:] != Login()[3:])])
    return Site(key, NAME, spelled, name, "", (name.lower(), login.host.lower()))


def parse_job_id(text: str) -> tuple[None, str | None]:
    """It doesn't name the cluster. The stock gridmanager stores it without an id before it calls sbatch."""
    words = text.split()
    found = re.fullmatch(rf"slurm/[0-9]{{8}}/({REMOTE_ID.pattern})", words[3], re.ASCII) if len(words) == 4 else None
    if not (found or len(words) == 3) or "/" in words[2] or not words[2].strip("."):
        raise MalformedError(f"{text!r} is not of the form '{_JOB_ID_FORM}'")
    return None, found[1] if found else None


def sandbox_in(grid_job_id: str | None) -> str | None:
    """Of one that `parse_job_id` has taken."""
    return grid_job_id.split()[2] if grid_job_id else None


GRID_TYPE = GridType(
    name=NAME,
    prefix=PREFIX,
    driver="gridmanager.drivers.slurm.driver:SlurmDriver",
    parse_resource=parse_resource,
    parse_job_id=parse_job_id,
    title="Slurm",
    noun="Slurm cluster",
    resource_form=_FORM,
    job_id_form=_JOB_ID_FORM,
    stages=("shell", "tools", "controller", "accounting", "write", "round_trip"),
    failure_prefix=FAILED_AT_SITE,
    refusals=(
        r"Slurm refused the job: (.+?)(?:\. Correct it, then release it\.)?",
        r"submission command failed .*?\(stderr:(.+?)-?\)?",
    ),
    if_untrusted="Check the cluster's host key, and add it to the known_hosts of the job's owner. The job waits.",
    if_denied="Mend the ssh configuration or the key of the job's owner, or ask the site to authorize that key.",
    takes_credentials=False,
    view_of=lambda identity, inspection: identity.owner,
    statuses={each.name: each for each in Status},
    runs_owners_programs=True,
    stock_misreports=True,
)
