"""How HTCondor-C spells sites and jobs."""

import re
from functools import lru_cache

from gridmanager.core.ids import MalformedError, Site, glob_matches
from gridmanager.drivers.interface import GridType

NAME = "condor"
REMOTE_ID = re.compile(r"([0-9]{1,10})\.([0-9]{1,10})")
_FORM = "condor <schedd> <pool>"
_JOB_ID_FORM = f"{_FORM} <cluster>.<proc>"
_IMPLIED_PORT = re.compile(r":9618(?=$|[?,])")


@lru_cache(maxsize=8192)
def parse_resource(text: str) -> Site:
    words = text.split()[:3]  # The stock gridmanager reads no further, so a remark may follow.
    if len(words) != 3 or not "".join(words).isprintable():
        raise MalformedError(f"{text!r} is not of the form '{_FORM}'")
    _, schedd, pool = words
    key = f"{schedd} {_IMPLIED_PORT.sub('', pool)}".lower()
    return Site(key, NAME, f"{NAME} {schedd} {pool}", schedd, pool, (schedd.lower(),))


def matches(glob: str, site: Site) -> bool:
    """On the schedd's name, or on the whole GridResource with or without the implied port."""
    pool = site.pool.lower().removesuffix(":9618")
    whole, has_port = f"{NAME} {site.schedd.lower()} {pool}", ":" in pool.rpartition("]")[2]
    return glob_matches(glob, [*site.names, whole, whole if has_port else f"{whole}:9618"])


def parse_job_id(text: str) -> tuple[Site, str]:
    resource, _, last = text.strip().rpartition(" ")
    found = REMOTE_ID.fullmatch(last)
    if not found or len(resource.split()) != 3:
        raise MalformedError(f"{text!r} is not of the form '{_JOB_ID_FORM}'")
    return parse_resource(resource), f"{int(found[1])}.{int(found[2])}"


GRID_TYPE = GridType(
    name=NAME,
    prefix=NAME,
    driver="gridmanager.drivers.condor.driver:CondorDriver",
    parse_resource=parse_resource,
    parse_job_id=parse_job_id,
    title="HTCondor-C",
    noun="schedd",
    resource_form=_FORM,
    job_id_form=_JOB_ID_FORM,
    stages=("name", "connection", "collector", "schedd", "certificate", "credential", "read", "write", "round_trip"),
    authorities="AUTH_SSL_CLIENT_CADIR",
    without_credential=", so HTCondor's configured methods are used",
    input_failure="Error sending files to schedd {site}",
    output_failure="Error receiving files from schedd {site}",
    refusals=(r"ERROR: Failed to submit job\. +(.+?)(?:\. The site refused the job: .*)?",),
    matches=matches,
    directory="collector",
    heartbeat="gridmanager.drivers.condor.heartbeat:heartbeat",
    holds=True,
    leases=True,
    probes=True,
    busy_while_creating=True,
    needs_confinement=True,
)


def cannot_send(grid_resource: str, problem: str) -> str:
    return f"{GRID_TYPE.input_failure.format(site=parse_resource(grid_resource).schedd)}: {problem}"


def cannot_receive(grid_job_id: str, problem: str) -> str:
    return f"{GRID_TYPE.output_failure.format(site=parse_job_id(grid_job_id)[0].schedd)}: {problem}"
