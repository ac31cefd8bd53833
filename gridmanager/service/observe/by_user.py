"""Asks a site that shows each job only to the user who submitted it. To anyone else it says that there is none."""

import asyncio
import time
from collections import defaultdict
from collections.abc import Awaitable, Callable, Iterable
from dataclasses import dataclass, field
from typing import TypeAlias

from gridmanager.core.failures import Failure
from gridmanager.drivers.interface import Answer, Known
from gridmanager.service.state.fleet import Resource, SiteState, TrackedJob

AT_ONCE = 4  # Users for whom one site is asked at the same time.

Ask: TypeAlias = Callable[[Resource, Known], Awaitable[Answer | Failure]]


@dataclass
class Replies:
    """All the users' answers as one. It says nothing of any job but those in `covered`."""

    answer: Answer
    covered: list[TrackedJob] = field(default_factory=list)
    answered: list[str] = field(default_factory=list)
    failures: dict[Resource, Failure] = field(default_factory=dict)  # By the resource whose credential was used.


async def ask_each(site: SiteState, jobs: Iterable[TrackedJob], ask: Ask, memos: dict[str, bytes] | None) -> Replies:
    """With `memos` it is a poll, in which users with no job are asked too."""
    theirs: dict[str | None, dict[TrackedJob, str]] = defaultdict(dict)
    # An owner can edit whom a job was submitted as, and so must hold a credential of that user to be asked for as one.
    held = {
        (each.identity.owner, each.user)
        for each in site.resources.values()
        if not each.verification.refusal or each is site.polling_resource(each.user)
    }
    for job in jobs:
        user = job.site_user or job.resource.user
        if job.remote_id and (job.resource.identity.owner, user) in held:
            theirs[user][job] = job.remote_id
    users = {each.user for each in site.resources.values() if each.user and (memos is not None or each.user in theirs)}
    replies, turns = Replies(Answer(time.monotonic(), [])), asyncio.Semaphore(AT_ONCE)

    async def ask_for(user: str) -> None:
        async with turns:
            if (resource := site.polling_resource(user)) is None:
                return
            copies = theirs[user]
            ads = [ad for job, copy in copies.items() if (ad := job.ad) and ad.id == copy and not ad.never_started]
            if len(ads) == len(copies):
                words = {ad.id: ad.word for ad in ads}
            else:
                words = {copy: _last_word(job) for job, copy in copies.items()}
            if memos is not None:  # Copies that are to be removed, and that the site may have been denying.
                left = (copy for each in site.resources.values() if each.user == user for copy in each.stale_copies)
                words = dict.fromkeys(left) | words
            submitting = (job for each in site.resources.values() for job in each.work.submitting)
            arriving = {copies[job] for job in submitting if job in copies}
            words = {copy: word for copy, word in words.items() if copy not in arriving}
            answer = await ask(resource, Known(words, arriving, (memos or {}).get(user, b"")))
        if isinstance(answer, Failure):
            replies.failures[resource] = answer
            return
        replies.answered.append(user)
        if answer.view == user:  # Otherwise the file has been replaced since it was inspected.
            replies.answer.ads += [ad for ad in answer.ads if ad.id not in arriving]
            replies.covered += [job for job, copy in copies.items() if copy == job.remote_id not in arriving]
            if memos is not None and answer.memo is not None:
                memos[user] = answer.memo

    await asyncio.gather(*map(ask_for, users))
    for gone in (memos or {}).keys() - users:
        del (memos or {})[gone]
    return replies


def _last_word(job: TrackedJob) -> str | None:
    if job.ad:
        return None if job.ad.never_started else job.ad.word
    return job.local.grid_word
