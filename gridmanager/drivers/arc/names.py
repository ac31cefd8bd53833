"""How ARC jobs spell their sites and ids."""

import re
from functools import lru_cache

from gridmanager.core.ids import MalformedError, Site
from gridmanager.drivers.arc.states import STATUSES
from gridmanager.drivers.interface import GridType

NAME = "arc"
REMOTE_ID = re.compile(r"[\w-]{1,200}", re.ASCII)
_FORM = "arc [https://]<host>[:<port>][/<path>]"
_JOB_ID_FORM = "arc <host> <id>"
_SERVER = re.compile(
    r"(?:https://)?(\[[\da-f:.]+\]|[\w-]+(?:\.[\w-]+)*\.?)(?::(\d{1,5}))?((?:/+\w[\w.~-]*)*)/*", re.ASCII | re.I
)


@lru_cache(maxsize=8192)
def parse_resource(text: str) -> Site:
    """The site's key is the URL of its REST interface."""
    server = "".join(text.split()[1:2])  # The stock gridmanager reads no further, so a remark may follow.
    if server.lower().startswith("http://"):
        raise MalformedError(f"{text!r} would send the credential in the clear: use https")
    found = _SERVER.fullmatch(server)
    if not found or not 0 < (port := int(found[2] or 443)) < 2**16:
        raise MalformedError(f"{text!r} is not of the form '{_FORM}'")
    name, path = f"{found[1].lower()}:{port}", found[3] or "/arex"
    return Site(f"https://{name}{path if '/rest/' in path else f'{path}/rest/1.0'}", NAME, f"{NAME} {server}", name, "")


def parse_job_id(text: str) -> tuple[Site, str]:
    words = text.split()
    if len(words) != 3 or not REMOTE_ID.fullmatch(words[2]):
        raise MalformedError(f"{text!r} is not of the form '{_JOB_ID_FORM}'")
    return parse_resource(f"{NAME} {words[1]}"), words[2]


GRID_TYPE = GridType(
    noun="ARC CE",
    resource_form=_FORM,
    job_id_form=_JOB_ID_FORM,
    directory=None,
    authorities="X509_CERT_DIR",
    parse_resource=parse_resource,
    parse_job_id=parse_job_id,
    knock="gridmanager.drivers.arc.knock:knock",
    driver="gridmanager.drivers.arc.driver:ArcDriver",
    stages=("name", "connection", "certificate", "credential", "read", "write", "round_trip"),
    statuses=STATUSES,
    by_user=True,
    reconnects=True,
    lingers=600,
    lapses=10,  # While its session folder is not mounted, a site denies having any job.
)
