"""How ARC jobs spell their sites and ids."""

import re
from functools import lru_cache

from gridmanager.core.ids import MalformedError, Site, glob_matches
from gridmanager.drivers.arc.states import STATUSES
from gridmanager.drivers.interface import GridType

NAME = "arc"
FAILED_AT_SITE = "ARC job failed"  # The stock gridmanager's words too, for an end with no exit code.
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
    url = f"https://{name}{path if '/rest/' in path else f'{path}/rest/1.0'}"
    return Site(url, NAME, f"{NAME} {server}", name, "", (name, name.removesuffix(":443")))


def matches(glob: str, site: Site) -> bool:
    """On the server, whatever scheme and path the glob has."""
    names = [*site.names, *(f"{NAME} {name}" for name in site.names)]
    return glob_matches(glob.replace("https://", "").partition("/")[0], names)


def parse_job_id(text: str) -> tuple[Site, str]:
    words = text.split()
    if len(words) != 3 or not REMOTE_ID.fullmatch(words[2]):
        raise MalformedError(f"{text!r} is not of the form '{_JOB_ID_FORM}'")
    return parse_resource(f"{NAME} {words[1]}"), words[2]


GRID_TYPE = GridType(
    name=NAME,
    prefix=NAME,
    driver="gridmanager.drivers.arc.driver:ArcDriver",
    parse_resource=parse_resource,
    parse_job_id=parse_job_id,
    title="ARC",
    noun="ARC CE",
    resource_form=_FORM,
    job_id_form=_JOB_ID_FORM,
    stages=("name", "connection", "certificate", "credential", "read", "write", "round_trip"),
    authorities="X509_CERT_DIR",
    failure_prefix=FAILED_AT_SITE,
    proxy_failure="ARC job has no credentials",
    # The stock gridmanager gives only the site's words, so just those that are known can be told.
    refusals=(r"(.+)\. The site refused the job: .*", r"(Requested queue .+)"),
    matches=matches,
    heartbeat="gridmanager.drivers.arc.heartbeat:heartbeat",
    needs_credential=True,
    view_of=lambda identity, inspection: inspection.user,  # To anyone else, it says that there is no such job.
    statuses=STATUSES,
    wall_has_cores=True,
    removal_takes=600,
    denial_polls=10,  # While its session folder is not mounted, a site denies having any job.
)
