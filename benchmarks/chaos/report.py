"""The result of a run, as data and as text."""

from collections import Counter
from typing import Any

from benchmarks.chaos.checker import Violation, check
from benchmarks.chaos.evidence import CHILD, COMPLETED, REMOVED, Evidence, Record
from benchmarks.chaos.leaks import Trend, trends
from benchmarks.chaos.plan import ARC, SLURM, SSH

MOST_TOLD = 5  # Violations that the text tells with their job's events.


def summarize(evidence: Evidence) -> dict[str, Any]:
    records = evidence.jobs.values()
    ran_at = Counter(each.partition("@")[0] for record in records for each in record.ran)
    return {
        "faults": dict(sorted(Counter(evidence.faults).items())),
        "jobs": dict(sorted(Counter(map(_outcome, records)).items())),
        "seen": {
            "jobs completed while faults went on": evidence.completed_under_faults,
            "copies that ran": sum(len(record.ran) for record in records),
            "copies that ran at the ARC CE": ran_at[ARC],
            "copies that ran in Slurm on this host": ran_at[SLURM],
            "copies that ran in Slurm over ssh": ran_at[SSH],
            "copies destroyed by faults": sum(len(record.destroyed) for record in records),
            "copies hidden by faults": sum(len(record.hidden) for record in records),
            "hidden copies whose jobs were held": sum(bool(record.awaited_holds) for record in records),
            "fetches that outlasted their lease": evidence.slow_fetches,
            "edits of copies by their sites": evidence.forgeries,
            "refusals of output": sum(each["event"] == "output_refused" for each in evidence.events),
            "jobs flagged missing": len({each["job"] for each in evidence.events if each["event"] == "job_missing"}),
            "releases by users": sum(record.releases for record in records),
            "moves asked for by users": sum(record.moves_asked for record in records),
            "moves asked for by failover": sum(each.get("by") == "failover" for each in evidence.events),
            "moves made": sum(len(record.moves) for record in records),
            "proxies renewed at sites": sum(each["event"] == "proxy_refreshed" for each in evidence.events),
            "proxies checked at the end": evidence.proxies_checked,
            "jobs of the bad neighbour": len(evidence.neighbours_jobs),
            "jobs timed beside it": sum(record.waited is not None for record in records),
            "seconds that the slowest of them waited": round(max((each.waited or 0 for each in records), default=0)),
        },
        "service": [trend._asdict() for trend in _telling(list(trends(evidence.samples)))],
        "violations": [{**each._asdict(), "events": _story(each, evidence)} for each in check(evidence)],
    }


def _telling(found: list[Trend]) -> list[Trend]:
    """Of the children, only the one whose memory grew most."""
    children = [trend for trend in found if trend.what.startswith(f"megabytes of {CHILD}")]
    children.sort(key=lambda trend: trend.last - trend.first)
    return [trend for trend in found if CHILD not in trend.what] + children[-1:]


def _outcome(record: Record) -> str:
    if record.queued:
        return "still queued"
    if record.status == COMPLETED:
        return "failed as planned" if record.exit_code else "succeeded"
    if record.expired:
        return "removed by their policy"
    return "removed" if record.status == REMOVED else "lost"


def _story(violation: Violation, evidence: Evidence) -> list[str]:
    events = [
        each for each in (*evidence.events, *evidence.diary) if violation.job and each.get("job") == violation.job
    ]
    return [
        " ".join(str(each[key]) for key in ("time", "event", "remote_id", "message", "reason") if each.get(key))
        for each in sorted(events, key=lambda each: each["time"])
    ]


def as_text(summary: dict[str, Any]) -> str:
    planted = f", with the bug {summary['plant']} planted" if summary["plant"] else ""
    lines = [f"Seed {summary['seed']}, {summary['seconds']} s{planted}."]
    for title in ("faults", "jobs"):
        lines += [f"{sum(summary[title].values())} {title}:", *_counts(summary[title])]
    lines += ["Along the way:", *_counts(summary["seen"])]
    if summary["service"]:
        lines += ["The service, over the last third:", *(f"  {Trend(**each)}" for each in summary["service"])]
    else:
        lines.append("The run was too short to show a leak.")
    violations = summary["violations"]
    lines.append(f"Violations: {len(violations) or 'none'}.")
    for number, each in enumerate(violations):
        lines.append(f"  {each['rule']}{' (job ' + each['job'] + ')' if each['job'] else ''}: {each['detail']}")
        lines += (f"      {event}" for event in each["events"] if number < MOST_TOLD)
    return "\n".join(lines)


def _counts(counts: dict[str, int]) -> list[str]:
    return [f"{count:7}  {name}" for name, count in counts.items()]
