"""Job ids, remote schedds, and the attributes that name them."""

import re
from dataclasses import dataclass, field
from functools import lru_cache

_JOB_ID = re.compile(r"([0-9]{1,10})\.([0-9]{1,10})")
_IMPLIED_PORT = re.compile(r":9618(?=$|[?,])")


class MalformedError(ValueError):
    """Text that should name a job or a site doesn't. The message says why."""


@dataclass(frozen=True, slots=True)
class Site:
    """A remote schedd. Two spellings of one schedd are equal, and share a `key`."""

    schedd: str = field(compare=False)
    pool: str = field(compare=False)
    key: str

    def __str__(self) -> str:
        return f"condor {self.schedd} {self.pool}"


def split_id(job: str) -> tuple[int, int]:
    cluster, _, proc = job.partition(".")
    return int(cluster), int(proc)


def submitter_of(global_id: str) -> str:
    return global_id.partition("#")[0]


def job_of(global_id: str) -> str | None:
    """The job id inside a `GlobalJobId`."""
    parts = global_id.split("#")
    return parts[1] if len(parts) > 1 and _JOB_ID.fullmatch(parts[1]) else None


def parse_selector(text: str) -> str:
    """A job (`12.3`) or a whole cluster (`12`), without leading zeros."""
    if not re.fullmatch(r"[0-9]{1,10}(\.[0-9]{1,10})?", text):
        raise MalformedError(f"{text!r} is not a job id: write 12.3 for one job or 12 for a cluster")
    return ".".join(str(int(part)) for part in text.split("."))


@lru_cache(maxsize=8192)
def parse_resource(text: str) -> Site:
    words = text.split()
    if len(words) != 3 or words[0].lower() != "condor" or not "".join(words).isprintable():
        raise MalformedError(f"{text!r} is not of the form 'condor <schedd> <pool>'")
    _, schedd, pool = words
    return Site(schedd, pool, f"{schedd} {_IMPLIED_PORT.sub('', pool)}".lower())


def parse_grid_job_id(text: str) -> tuple[Site, str]:
    """The site and the remote id."""
    resource, _, last = text.strip().rpartition(" ")
    found = _JOB_ID.fullmatch(last)
    if not found or len(resource.split()) != 3:
        raise MalformedError(f"{text!r} is not of the form 'condor <schedd> <pool> <cluster>.<proc>'")
    return parse_resource(resource), f"{int(found[1])}.{int(found[2])}"


@lru_cache(maxsize=1024)
def parse_alternatives(text: str) -> tuple[Site, ...]:
    return tuple(dict.fromkeys(parse_resource(entry.strip()) for entry in text.split(",") if entry.strip()))
