"""What `why` says of a job's site: its verdict and its drain."""

from gridmanager.core import downtimes, verdicts
from gridmanager.core.times import local_time
from gridmanager.core.verdicts import TROUBLED, Verdict
from gridmanager.service.state.drains import id_of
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
    for each in resource.site.notices:
        unheeded = f"is overridden {each.overridden}" if each.overridden else "stops no jobs"
        sentences.append(f"A downtime ({each.severity}) is announced {downtimes.describe(each, now)}. It {unheeded}")
    return sentences


def advice_while_drained(job: TrackedJob) -> str | None:
    drain = job.resource.drain(job.group)
    if drain is None:
        return None
    elsewhere = "or send the job elsewhere with `gridmanager move`."
    if drain.until:
        override = f" If the site works, `gridmanager resume --id {id_of(drain)}` overrides this." if drain.feed else ""
        return f"Wait until {local_time(drain.until)}, {elsewhere}{override}"
    return f"`gridmanager resume --id {id_of(drain)}`, {elsewhere}"
