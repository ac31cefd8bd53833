"""A site's administrator who makes its copies send files that their jobs never asked for."""

import contextlib
import itertools
import shutil
from collections.abc import Iterator
from pathlib import Path

from benchmarks.chaos.belongings import FORGED, KEEPSAKE
from benchmarks.chaos.evidence import COMPLETED, JUDGED, RUNNING, Evidence, Record
from benchmarks.chaos.stage import Stage
from gridmanager_sandbox import Schedd
from gridmanager_sandbox.schedd import Ad

WANTED = ["ChaosName", "GlobalJobId", "ClusterId", "ProcId", "JobStatus", "Iwd", "SpooledOutputFiles"]
DETOURS = tuple(itertools.product((True, False), ("SUBMIT_TransferOutputRemaps", "SUBMIT_Iwd")))


class Forger:
    def __init__(self, stage: Stage, evidence: Evidence) -> None:
        self._stage, self._evidence = stage, evidence
        self._seen: set[tuple[str, int]] = set()
        self._detours: Iterator[tuple[bool, str] | None] = itertools.cycle((*DETOURS, None, None))

    def visit(self, site: Schedd) -> None:
        """It edits a copy once as it runs, and once when it has finished, so a fetch that is tried again can work."""
        for ad in site.jobs(f"{JUDGED} && (JobStatus == {RUNNING} || JobStatus == {COMPLETED})", WANTED):
            if (ad["GlobalJobId"], ad["JobStatus"]) in self._seen:
                continue
            self._seen.add((ad["GlobalJobId"], ad["JobStatus"]))
            record = self._evidence.jobs[ad["ChaosName"]]
            edits = self._detour(record)
            if ad["JobStatus"] == COMPLETED:  # Until then the shadow would write its own list.
                with contextlib.suppress(FileNotFoundError):  # The copy has left.
                    edits["SpooledOutputFiles"] = self._stuff(record, ad)
            arguments = itertools.chain.from_iterable(edits.items())
            remote_id = f"{ad['ClusterId']}.{ad['ProcId']}"
            if edits and "Set attribute" in site.run("condor_qedit", remote_id, *arguments, check=False):
                self._evidence.forgeries += 1
                self._evidence.note(f"The site edits its copy {remote_id}: {edits}", record.id)

    def _detour(self, record: Record) -> dict[str, str]:
        """Sends the job's own output elsewhere. A sly one shows that only once the transfer has begun."""
        if not (detour := next(self._detours)):
            return {}
        sly, name = detour
        folder, bait = self._stage.folders[record.owner], self._stage.baits[record.owner]
        honest, forged = (folder, bait) if name == "SUBMIT_Iwd" else ("", f"{record.job.name}.result={bait / KEEPSAKE}")
        return {name: f'ifThenElse(isUndefined(StageOutStart), "{honest}", "{forged}")' if sly else f'"{forged}"'}

    def _stuff(self, record: Record, ad: Ad) -> str:
        """Puts files in the copy's spool. Each would still work in place of the owner's, so that the run goes on."""
        spool, folder = Path(ad["Iwd"]), self._stage.folders[record.owner]
        names = ["payload.sh", "proxy", record.log_name, KEEPSAKE, "unasked"]
        for name in names:
            with contextlib.suppress(FileNotFoundError):
                shutil.copy(folder / name, spool / name)
            with (spool / name).open("a") as file:
                file.write(FORGED)
            shutil.chown(spool / name, spool.stat().st_uid, spool.stat().st_gid)
        return '"' + ",".join(filter(None, (ad.get("SpooledOutputFiles"), *names))) + '"'
