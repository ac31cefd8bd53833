"""Reads the jobs of all owners together, so that no job's attributes can make the reply huge or slow.

A schedd adds to a reply whatever the attributes in it refer to, and the bindings hold all of a reply at once. So a
large read begins with a sample. If that shows a huge attribute, the schedd is asked which jobs have it, and leaves
them out. The rest come in pages that are sized by the sample.
"""

import re
import time
from collections import defaultdict
from collections.abc import Callable, Collection, Iterable, Iterator, Sequence
from itertools import chain
from typing import TypeVar

from gridmanager.access_point.job_ads import local_job
from gridmanager.access_point.requests import Page
from gridmanager.bindings import attributes
from gridmanager.bindings.ads import EXPRESSION_MARK, Ad, has, job_id, number, print_json, source, text
from gridmanager.bindings.expressions import among, literal
from gridmanager.bindings.queue import IDS_PER_QUERY, PAGE, Queue
from gridmanager.core.failures import clipped
from gridmanager.core.ids import split_id
from gridmanager.core.jobs import CLAIM, LocalJob

T = TypeVar("T")

LARGEST_JOB = 32_000  # Characters in the attributes that one read takes of a job, with those that they refer to.
LARGEST_SET_ASIDE = 6000  # The same for a job that is set aside, of which there may be very many.
PAGE_BYTES = 2**25
MOST_PAGES = 16  # Each is a walk of the whole queue. So past this they grow instead, up to...
LARGEST_PAGE = 2  # ...this many times PAGE_BYTES.
FEW = 500  # Jobs that are read without a sample.
SAMPLE = 50
SPARSE = 53  # One job in so many is the sample, if their number is not known.
SLOW = 0.005  # Seconds of CPU for one job's expressions. They usually take a hundredth of that.
SLOW_IN_ALL = 0.5  # Seconds that one owner's slow jobs may take in one read.

_IDS = ("ClusterId", "ProcId")
_CHECKED_BY_THE_SCHEDD = (*_IDS, "Owner", "JobStatus")
_FOR_ITS_LOG = ("UserLog", "UserLogUseXML", "DAGManNodesLog", "DAGManNodesMask")
_FOR_ITS_REMOVAL = (*_FOR_ITS_LOG, "RemoveReason", "LeaveJobInQueue")
# A job that is set aside is read with the first of these in which it has only short, plain values.
_PROJECTIONS = (
    (*attributes.LOCAL, *_FOR_ITS_REMOVAL),
    (*attributes.ESSENTIAL, *_FOR_ITS_REMOVAL, "ExitCode", "ExitSignal", "ExitBySignal"),
    (*attributes.ESSENTIAL, *_FOR_ITS_LOG),
    attributes.ESSENTIAL,
)
# Strings, keywords and sums of numbers. `[^]-~ -[]` is a backslash, spelled alike in the old and the new syntax.
_PLAIN = r"(\"([^]-~ -[].|[^\"])*+\"|(true|false|undefined) |[0-9]E[-+]|[-+*/ ().0-9])*+"
_KEYWORDS = frozenset({"true", "false", "undefined", "error", "is", "isnt"})


def _as_written(names: Iterable[str]) -> str:
    """An expression for the text of these attributes, which evaluates none of them."""
    ours = f'unparse(Managed) =?= {literal(CLAIM)} ? "0" : unparse(Managed)'  # It refers only to what is essential.
    return "strcat({})".format(
        ", ".join((ours if name == "Managed" else f"unparse({name})") + ', " "' for name in names)
    )


def are_short(names: Iterable[str]) -> str:
    return f"size({_as_written(names)}) <= {LARGEST_JOB}"


def are_plain(names: Iterable[str]) -> str:
    """A constraint that they are very short, refer to nothing, and take no time to evaluate."""
    return f'(regexp("^(?!.{{{LARGEST_SET_ASIDE}}}){_PLAIN}$", {_as_written(names)}) =?= true)'


def read_carefully(queue: Queue, jobs: Collection[str], where: str = "true") -> Iterator[Ad]:
    """What can safely be read of jobs that are set aside, whatever they hold."""
    asked_for = {word for word in re.findall(r"\b[A-Za-z_]\w*", where, re.ASCII) if word.lower() not in _KEYWORDS}
    ordered, size = sorted(jobs, key=split_id), IDS_PER_QUERY
    for start in range(0, len(ordered), size):
        left = set(ordered[start : start + size])
        for names in _PROJECTIONS[len(ordered) > FEW :]:  # The first makes the schedd print what may be huge.
            plain = are_plain(sorted({*names, *asked_for}))
            ads = queue.fetch(left, names, f"{plain} && {where}")
            left -= ads.keys()
            yield from ads.values()
        yield from queue.fetch(left, _CHECKED_BY_THE_SCHEDD, f"JobUniverse =?= 9 && (!{plain} || {where})").values()


def careful_job(ad: Ad) -> LocalJob:
    """From an ad that `read_carefully` gave."""
    job = local_job(ad)
    job.unread = not (has(ad, "GlobalJobId") or has(ad, "GridResource"))
    return job


def pages_for(jobs: int, fitting: int) -> int:
    """`fitting` is how many of the jobs take PAGE_BYTES."""
    small, large = (max(jobs, 0) // size + 1 for size in (min(fitting, PAGE), LARGEST_PAGE * fitting))
    return max(min(small, MOST_PAGES), large)


class Screen:
    """The reads of one call. It leaves out the jobs in `set_aside`, and those that it adds to `refused`."""

    def __init__(self, queue: Queue, set_aside: Iterable[str] = ()) -> None:
        self._queue, self.set_aside = queue, set(set_aside)
        self.refused: dict[str, str] = {}  # The reason for each.
        self._wasted: dict[str | None, float] = defaultdict(float)  # Seconds, by owner.

    def select(self, jobs: Iterable[str], names: Sequence[str], where: str = "true", cap: bool = True) -> Iterator[Ad]:
        """Without `cap`, large ads only make the pages smaller."""
        ordered, size = sorted(set(jobs) - self.set_aside, key=split_id), IDS_PER_QUERY
        if len(ordered) > FEW:
            sample = self._queue.fetch(ordered[:: len(ordered) // SAMPLE | 1], names, where).values()
            size = min(size, self._page_size(sample, names, f"{among(ordered)} && {where}" if cap else None))
            ordered = [job for job in ordered if job not in self.set_aside]
        for start in range(0, len(ordered), size):
            yield from self._queue.fetch(ordered[start : start + size], names, where).values()

    def measure(self, where: str, names: Sequence[str]) -> tuple[int, int]:
        """How many jobs meet the constraint, and in how many pages they are to be read."""
        total = self._count(where)
        size = self._sample(where, names, total // SAMPLE | 1) if total > FEW else PAGE
        return total, pages_for(total - len(self.refused), size)

    def page(self, page: Page, where: str, names: Sequence[str]) -> list[Ad]:
        return self._queue.query(f"{page.constraint} && {self._the_rest(where)}", names)

    def query(self, where: str, names: Sequence[str]) -> Iterator[Ad]:
        """All that meet a constraint that is costly to count, and that few jobs may meet."""
        size = fitting = FEW
        if len(ads := self._queue.query(self._the_rest(where), names, size + 1)) > size:
            del ads
            size = min(fitting := self._sample(where, names, SPARSE), PAGE)
            ads = self._queue.query(self._the_rest(where), names, size + 1)
        if len(ads) <= size:
            return iter(ads)
        pages = pages_for(self._count(where), fitting)
        return chain.from_iterable(self.page(Page(number, pages), where, names) for number in range(pages))

    def _count(self, where: str) -> int:
        return number(self._queue.summary(self._the_rest(where)), "Jobs") or 0

    def _sample(self, where: str, names: Sequence[str], one_in: int) -> int:
        rest = self._the_rest(where)
        some = self._queue.query(f"{Page(0, one_in).constraint} && {rest}", names, FEW)
        return self._page_size(some or self._queue.query(rest, names, SAMPLE), names, where)

    def _the_rest(self, where: str) -> str:
        return f"!{among(self.set_aside)} && {where}" if self.set_aside else where

    def _page_size(self, sample: Iterable[Ad], names: Sequence[str], where: str | None) -> int:
        """Also refuses all jobs, of those `where` it says, that have a huge attribute as one in the sample has."""
        sizes, huge = [], {}
        for ad in sample:
            size = len(print_json(ad))
            name, length = _largest(ad) if where and size > LARGEST_JOB else ("", 0)
            if length > LARGEST_JOB and name.isascii() and name.isidentifier():
                # Another cluster may have such an attribute with nothing that we read referring to it.
                is_read = name.lower() in map(str.lower, names)
                scope = "true" if is_read else f"ClusterId == {number(ad, 'ClusterId')}"
                huge[f"{scope} && size(unparse({name})) > {LARGEST_JOB}"] = name
            else:
                sizes.append(size)
        for test, name in huge.items():
            for ad in self._queue.query(self._the_rest(f"{where} && {test}"), _IDS):
                self._refuse(ad, _too_large(name))
        return max(PAGE_BYTES * len(sizes) // sum(sizes), 1) if sizes else PAGE_BYTES // LARGEST_JOB

    def _refuse(self, ad: Ad, reason: str) -> None:
        self.refused[job := job_id(ad)] = reason
        self.set_aside.add(job)

    def evaluate(self, ad: Ad, work: Callable[[str], T]) -> T | None:
        """Has `work` done with the ad's JSON, unless the job is refused."""
        printed = print_json(ad)
        if len(printed) > LARGEST_JOB:
            self._refuse(ad, _too_large(_largest(ad)[0]))
            return None
        if EXPRESSION_MARK not in printed:
            return work(printed)
        if self._wasted[owner := text(ad, "Owner")] <= SLOW_IN_ALL:
            began = time.thread_time()
            result = work(printed)
            if (took := time.thread_time() - began) > SLOW:
                self._wasted[owner] += took
            if self._wasted[owner] <= SLOW_IN_ALL:
                return result
        self._refuse(ad, "its owner's expressions take too long to evaluate")
        return None

    def job(self, ad: Ad, make: Callable[[Ad, str], LocalJob] = local_job) -> LocalJob | None:
        """None if it is refused."""
        job = self.evaluate(ad, lambda printed: make(ad, printed))
        if job and job.length > LARGEST_JOB:
            self._refuse(ad, f"its attributes evaluate to more than {LARGEST_JOB:,} characters")
            return None
        return job


def _largest(ad: Ad) -> tuple[str, int]:
    return max(((name, len(each)) for name, each in source(ad).items()), key=lambda pair: pair[1])


def _too_large(name: str) -> str:
    return clipped(f"{name} is too long: what is read of a job may have {LARGEST_JOB:,} characters in all")
