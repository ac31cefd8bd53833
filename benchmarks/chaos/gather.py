"""Collects the evidence from the queues, the ledger and the users' folders, once the jobs have drained."""

from pathlib import Path

from benchmarks.chaos.evidence import Evidence
from benchmarks.chaos.stage import BALLAST, Stage
from benchmarks.meters import job_events


def gather(stage: Stage, evidence: Evidence) -> None:
    evidence.events = stage.service.events()
    evidence.leftovers = leftovers(stage)
    for line in dict.fromkeys(stage.ledger.read_text().splitlines()):
        name, copy = line.split()
        evidence.jobs[name].ran.append(copy)

    wanted = ["ChaosName", "JobStatus", "ExitCode", "GridJobId", "Managed"]
    queue = stage.local.jobs(attributes=wanted)
    for ad in (*reversed(stage.local.history(attributes=wanted)), *queue):
        record = evidence.jobs[ad["ChaosName"]]
        record.queued, record.status, record.exit_code = ad in queue, ad["JobStatus"], ad.get("ExitCode")
        record.dropped_by_schedd = not ad.get("GridJobId") and ad.get("Managed") != "ScheddDone"

    by_id = {record.id: record for record in evidence.jobs.values()}
    files = {path.name: path for folder in stage.folders for path in folder.iterdir()}
    for path in files.values():
        for code, job in job_events(path.read_text()) if path.suffix == ".log" else ():
            by_id[job].log.append(code)
    for name, record in evidence.jobs.items():
        record.outputs = [_writer(files.get(f"{name}.out"), ""), _writer(files.get(f"{name}.result"), BALLAST)]


def leftovers(stage: Stage) -> list[str]:
    wanted = ["ClusterId", "ProcId", "ChaosName", "JobStatus", "HoldReason", "RemoveReason"]
    return [f"{name} has {ad}" for name, site in stage.sites.items() for ad in site.jobs(attributes=wanted)]


def _writer(path: Path | None, body: str) -> str | None:
    signature, _, rest = path.read_text(errors="replace").partition("\n") if path else ("", "", "")
    return signature.partition(" ")[2] if signature and rest == body else None
