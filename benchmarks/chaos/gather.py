"""Collects the evidence from the queues, the ledger and the users' folders, once the jobs have drained."""

import re
from pathlib import Path

from cryptography import x509

from benchmarks.chaos.evidence import JUDGED, REMOVED, RUNNING, Copy, Evidence
from benchmarks.chaos.plan import ARC, SLURM, SSH
from benchmarks.chaos.queue_log import all_logs, events_called_for, moves_in
from benchmarks.chaos.schedd_log import cut_holds
from benchmarks.chaos.stage import BALLAST, Stage
from benchmarks.meters import job_events
from gridmanager_sandbox import ArcSite, Schedd

ALIVE = ("PENDING", "RUNNING", "COMPLETING")  # In Slurm.


def gather(stage: Stage, evidence: Evidence) -> None:
    evidence.events = [  # A wipe takes the neighbour's copies too.
        event
        for event in stage.service.events()
        if event["event"] != "job_missing" or event["job"] not in evidence.neighbours_jobs
    ]
    evidence.leftovers = leftovers(stage)
    evidence.changed_files = stage.belongings.changed(evidence)
    evidence.unasked_files = stage.belongings.unasked(evidence)
    for line in dict.fromkeys(stage.ledger.read_text().splitlines()):
        name, copy = line.split()
        evidence.jobs[name].ran.append(copy)

    for site in stage.sites.values():
        note_copies(site, evidence)

    ended = set(stage.ends.read_text().split())
    for record in evidence.jobs.values():
        for site, _, remote_id in (copy.partition("@") for copy in record.ran if copy not in ended):
            if site in (ARC, SLURM, SSH) and remote_id not in record.destroyed:  # They keep no history.
                record.copies.append(Copy(f"{site}@{remote_id}", removed_while=RUNNING))

    wanted = ["ChaosName", "JobStatus", "ExitCode", "GridJobId", "Managed", "RemoveReason"]
    queue = stage.local.jobs(JUDGED, wanted)
    for ad in (*reversed(stage.local.history(JUDGED, wanted)), *queue):
        record = evidence.jobs[ad["ChaosName"]]
        record.queued, record.status, record.exit_code = ad in queue, ad["JobStatus"], ad.get("ExitCode")
        record.expired = record.status == REMOVED and "PeriodicRemove" in ad.get("RemoveReason", "")
        record.dropped_by_schedd = not ad.get("GridJobId") and ad.get("Managed") != "ScheddDone"

    by_id = {record.id: record for record in evidence.jobs.values()}
    sites = {resource: name for name, resource in stage.resources.items()}
    for job, moves in moves_in(all_logs(stage.local.folder / "spool")).items():
        if job not in evidence.neighbours_jobs:
            by_id[job].moves = [move._replace(to=sites.get(move.to, move.to)) for move in moves]
    for job, events in events_called_for(all_logs(stage.local.folder / "spool")).items():
        if job in by_id:
            by_id[job].called_for = events

    files = {path.name: path for folder in stage.folders for path in folder.iterdir()}
    for path in files.values():
        for code, job in job_events(path.read_text()) if path.suffix == ".log" else ():
            by_id[job].log.append(code)
    for name, record in evidence.jobs.items():
        bodies = {f"{name}.out": "", f"{name}.result": BALLAST * record.job.ballasts}
        record.outputs = [_writer(files.get(file), body) for file, body in bodies.items()]


def note_copies(site: Schedd, evidence: Evidence) -> None:
    """From the site's history, which can be read while its schedd is dead."""
    wanted = ["ChaosName", "GlobalJobId", "JobStatus", "LastJobStatus", "JobLastStartDate", "QDate"]
    cut = cut_holds((site.folder / "log" / "SchedLog").read_text(errors="replace"))
    for ad in {ad["GlobalJobId"]: ad for ad in site.history(JUDGED, wanted)}.values():
        removed_while = ad.get("LastJobStatus") if ad["JobStatus"] == REMOVED else None
        remote_id = ad["GlobalJobId"].split("#")[1]
        if removed_while == RUNNING and cut.get(remote_id, 0) >= ad["QDate"]:  # After a wipe, ids are used again.
            evidence.jobs[ad["ChaosName"]].destroyed.append(remote_id)
            removed_while = None
        copy = Copy(ad["GlobalJobId"], removed_while, restarted=bool(ad.get("JobLastStartDate")))
        evidence.jobs[ad["ChaosName"]].copies.append(copy)


def arc_copies(site: ArcSite) -> dict[str, str]:
    """The names of the jobs, by the ids of their copies."""
    found = {each: re.search(r"(\w+)\.result", site.description(each)) for each in site.described()}
    return {remote_id: name[1] for remote_id, name in found.items() if name}


def proxies_at_sites(stage: Stage) -> dict[str, bool]:
    """For each running pilot that has a proxy, whether the one in its site's spool lasts as long as its user's."""
    newest = dict(zip(stage.owners, (_expiry(folder / "proxy") for folder in stage.folders), strict=True))
    running = f'JobStatus == {RUNNING} && regexp("^pilot", ChaosName) && x509userproxy =!= undefined'
    delegated = {name: _delegation(stage.arc, remote_id) for remote_id, name in arc_copies(stage.arc).items()}
    with_proxies = {ad["ChaosName"]: ad["Owner"] for ad in stage.local.jobs(running, ["ChaosName", "Owner"])}
    at_arc = {
        name: _expiry(pem) >= newest[with_proxies[name]] for name, pem in delegated.items() if name in with_proxies
    }
    over_ssh = {
        ad["ChaosName"]: _expiry(sandbox / "proxy") >= newest[ad["Owner"]]
        for ad in stage.local.jobs(f'{running} && regexp("^batch", GridJobId)', ["ChaosName", "Owner", "GridJobId"])
        for sandbox in stage.login.sandboxes()
        if sandbox.name in ad["GridJobId"].split()
    }
    return (
        at_arc
        | over_ssh
        | {
            ad["ChaosName"]: _expiry(Path(ad["Iwd"], Path(ad["x509userproxy"]).name)) >= newest[ad["Owner"]]
            for site in stage.sites.values()
            for ad in site.jobs(running, ["ChaosName", "Owner", "Iwd", "x509userproxy"])
        }
    )


def _delegation(site: ArcSite, remote_id: str) -> str:
    """A-REX stages files with this. It renews the job's own proxy file only as the job changes state."""
    named = re.search(r"^delegationid=(.*)", site.record(remote_id, "local"), re.MULTILINE)
    return site.delegations().get(named[1], "") if named else ""


def _expiry(proxy: Path | str) -> float:
    try:
        pem = proxy.read_bytes() if isinstance(proxy, Path) else proxy.encode()
        return x509.load_pem_x509_certificate(pem).not_valid_after_utc.timestamp()
    except (OSError, ValueError):  # The site is replacing it.
        return 0


def leftovers(stage: Stage) -> list[str]:
    wanted = ["ClusterId", "ProcId", "ChaosName", "JobStatus", "HoldReason", "RemoveReason"]
    left = [f"{name} has {ad}" for name, site in stage.sites.items() for ad in site.jobs(JUDGED, wanted)]
    left += [f"Slurm has {each}, which is {state}" for each, state in stage.slurm.jobs().items() if state in ALIVE]
    left += [f"{SSH} has the folder {each.name}" for each in stage.login.sandboxes()]
    return left + [f"{ARC} has {remote_id}, which is {state}" for remote_id, state in stage.arc.jobs().items()]


def _writer(path: Path | None, body: str) -> str | None:
    signature, _, rest = path.read_text(errors="replace").partition("\n") if path else ("", "", "")
    return signature.partition(" ")[2] if signature and rest == body else None
