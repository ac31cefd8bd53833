"""What `why` says of a job's site: its verdict and its drain."""

import shlex

from gridmanager.core import downtimes, verdicts
from gridmanager.core.times import local_time
from gridmanager.core.verdicts import TROUBLED, Verdict
from gridmanager.service.state.drains import site_named
from gridmanager.service.state.fleet import TrackedJob


def about_site(job: TrackedJob, now: float) -> list[str]:
    resource, sentences = job.resource, []
    standing = resource.standing_for(job.group)
    if standing and standing.verdict in TROUBLED:
        whose = (
            f"Its group there, {job.group},"
            if job.group and standing is resource.standings.get(job.group)
            else "The site"
        )
        evidence = verdicts.explain(standing, now, resource.site.settings.quality)
        subject = (
            "The site is not to blame"
            if standing.verdict is Verdict.BAD_JOBS
            else f"{whose} is {verdicts.in_words(standing.verdict)}"
        )
        sentences.append(f"{subject}: {evidence}")
    if drain := resource.drain(job.group):
        sentences.append(f"The site is drained {downtimes.describe(drain, now)}")
    return sentences


def advice_while_drained(job: TrackedJob) -> str | None:
    drain = job.resource.drain(job.group)
    if drain is None:
        return None
    elsewhere = "or send the job elsewhere with `gridmanager move`."
    if drain.until:
        return f"Wait until {local_time(drain.until)}, {elsewhere}"
    site = site_named(drain.match)
    scope = [f"--{kind}={name}" for kind, name in (("owner", drain.owner), ("group", drain.group)) if name]
    return f"`gridmanager resume {shlex.join([site.schedd if site else drain.match, *scope])}`, {elsewhere}"
