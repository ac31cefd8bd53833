"""The ids of local jobs, and the names of sites. A job's id at its site is opaque text."""

import re
from collections.abc import Collection
from dataclasses import dataclass, field
from fnmatch import fnmatchcase
from typing import NamedTuple

_JOB_ID = re.compile(r"[0-9]{1,10}\.[0-9]{1,10}")


class MalformedError(ValueError):
    """Text that should name a job or a site doesn't. The message says why."""


@dataclass(frozen=True, slots=True)
class Site:
    """A site as its driver parsed it. Two spellings of one site are equal, and share a `key`.

    `schedd` and `pool` are the two labels under which events, JSON and metrics show a site of any type. A type
    that has no pools leaves that one empty. `names` are what a person may call it, in lower case.
    """

    key: str
    grid_type: str = field(compare=False)
    grid_resource: str = field(compare=False)
    schedd: str = field(compare=False)
    pool: str = field(compare=False)
    names: tuple[str, ...] = field(compare=False, default=())

    def __str__(self) -> str:
        return self.grid_resource

    def is_called(self, text: str) -> bool:
        """By its name alone, in any letter case."""
        return text.strip().lower() in self.names


class JobLocation(NamedTuple):
    """Where a job's attributes say that it is or should go, or else why they can't be understood."""

    site: Site | None = None
    remote_id: str | None = None
    problem: str | None = None


def glob_matches(glob: str, names: Collection[str]) -> bool:
    # The plain comparison is for IPv6 addresses, whose brackets mean something else in a glob.
    return glob in names or any(fnmatchcase(name, glob) for name in names)


def split_id(job: str) -> tuple[int, int]:
    cluster, _, proc = job.partition(".")
    return int(cluster), int(proc)


def natural_order(text: str) -> list[str | int]:
    """A key that sorts ids of any form as a person would: 9.0 before 10.0."""
    return [int(part) if index % 2 else part for index, part in enumerate(re.split(r"([0-9]+)", text))]


def submitter_of(global_id: str) -> str:
    return global_id.partition("#")[0]


def submit_time_of(global_id: str) -> int:
    """When the schedd made the job, or 0 if it is set to leave that out of a `GlobalJobId`."""
    found = re.search(r"\.[0-9]+#([0-9]{1,10})$", global_id)
    return int(found[1]) if found else 0


def job_of(global_id: str) -> str | None:
    """The job id inside a `GlobalJobId`."""
    parts = global_id.split("#")
    return parts[1] if len(parts) > 1 and _JOB_ID.fullmatch(parts[1]) else None


def parse_selector(text: str) -> str:
    """A job (`12.3`) or a whole cluster (`12`), without leading zeros."""
    if not re.fullmatch(r"[0-9]{1,10}(\.[0-9]{1,10})?", text):
        raise MalformedError(f"{text!r} is not a job id: write 12.3 for one job or 12 for a cluster")
    return ".".join(str(int(part)) for part in text.split("."))
