"""What became of a job, with the names, ids and times that differ from one run to the next taken out."""

import os
import re
from dataclasses import dataclass
from pathlib import Path

from benchmarks.differential.cluster import ONE_ATTEMPT_ONLY
from benchmarks.differential.stage import Side, Stage
from gridmanager_sandbox import wait_for

AFTER_ONE_ATTEMPT = "Unspecified gridmanager error"  # How stock holds a job that is to run again.
# Measurements. Only whether the job has one is compared.
MEASURED = re.compile(
    r".*(Date|Time|Cpu|Usage|Size|SizeKb|SetSize|_RAW|Provisioned|Expiration|FileCount)|Bytes(Sent|Recvd)|ShadowBday"
    r"|EnteredCurrentStatus|LastRemoteStatusUpdate|JobFinishedHookDone|Stage(In|Out)(Start|Finish)",
    re.IGNORECASE,
)
# These differ from one job to the next. A site has a CpusUsage only for a run that was long enough.
OWN = re.compile(
    r"CpusUsage|StageOutFinish|ClusterId|GlobalJobId|ServerTime|AutoCluster.*|JobMaterialize.*", re.IGNORECASE
)
TIME = re.compile(r"(\d{4}-\d\d-\d\d|\d\d/\d\d)[ T]\d\d:\d\d:\d\d[.\d]*Z?")
USAGE = re.compile(r"(Usr|Sys) \d+ [\d:]+|^\t\d+(?=  -  )|(?<=Bytes\"><r>)[^<]*", re.MULTILINE)
RESOURCE_ROW = re.compile(r"^(\t   [\w ()]+? +:) +(?:[\d.]+ +)?(\d+) +\d+ *$", re.MULTILINE)  # Usage, request, grant.
USAGE_LINE = re.compile(r'^ *(<a n=")?(Cpus|Disk|Memory)(Usage|Provisioned)?\b.*\n', re.MULTILINE)


@dataclass
class Result:
    """`runs` say where each run was, and what it was given. `logs` has the events of each of the job's event logs."""

    runs: list[str]
    attributes: dict[str, str]
    files: dict[str, str]
    logs: dict[str, list[str]]
    mail: list[str]
    notes: list[str]


def read_result(stage: Stage, side: Side, job: str, folder: Path, runs: list[str], notes: list[str]) -> Result:
    cluster = job.partition(".")[0]

    def plain(text: str) -> str:
        text = (
            text.replace(str(folder), "FOLDER").replace(str(side.pool.folder), "POOL").replace(side.pool.name, "SCHEDD")
        )
        text = re.sub(rf"/spool/{cluster}/(0/)?cluster{cluster}\.", "/spool/", text)
        text = re.sub(r"(condor \S+ \S+) \d+\.\d+|(arc \S+) \w{12,}", r"\1\2 COPY", text)
        text = re.sub(rf"\b0*{cluster}\.(0+|-01)(\.000)?\b", "JOB", text)
        text = re.sub(r"slot\d+_\d+@|/execute/dir_\d+", "NODE", text)
        text = USAGE_LINE.sub("", RESOURCE_ROW.sub(r"\1 \2", text))
        text = re.sub(r"/spool/\d+/\d+/cluster\d+\.proc\d+", "/spool/COPY", text)
        text = ONE_ATTEMPT_ONLY.sub(AFTER_ONE_ATTEMPT, text)
        text = re.sub(r"(batch slurm) \S+_\d{10}\b", r"\1 SANDBOX", re.sub(r"slurm/\d{8}/\d+", "COPY", text))
        text = re.sub(r"/session/\w+", "/session/COPY", text)
        return USAGE.sub("USED", TIME.sub("TIME", re.sub(r"(<|&lt;)127\.0\.0\.1:\d+\?\S*?(>|&gt;)", "ADDRESS", text)))

    attributes = {name.lower(): plain(each) for name, each in _attributes(side, job).items()}
    paths = [path for path in folder.rglob("*") if path.is_file() and path.name not in ("job.sub", "payload.sh")]
    texts = {str(path.relative_to(folder)): plain(os.fsdecode(path.read_bytes())) for path in paths}
    logs = {name: _with_information(_events(texts.pop(name), cluster)) for name in list(texts) if name.endswith(".log")}
    letters = (path.read_text() for path in side.mail.glob("[0-9]*"))
    mail = [plain(letter) for letter in letters if re.search(rf"\b{cluster}\.0\b", letter)]
    return Result([plain(run) for run in runs], attributes, texts, logs, mail, notes)


def _attributes(side: Side, job: str) -> dict[str, str]:
    record = side.history / f"history.{job}"
    printed = wait_for(
        lambda: (
            os.fsdecode(record.read_bytes())
            if record.exists()
            else side.pool.run("condor_q", "-long", job, check=False).strip()
        ),
        f"the ad of {job}",
    )
    printed = re.sub(r"\\x([89a-f][0-9a-f])", lambda found: chr(0xDC00 + int(found[1], 16)), printed)
    found = dict(line.split(" = ", 1) for line in printed.splitlines() if " = " in line)
    found["Managed"] = re.findall(r'"\w+"', found.get("Managed", '"Schedd"'))[
        -1
    ]  # An expression ends with its usual value.
    return {
        name: "MEASURED" if MEASURED.fullmatch(name) else each
        for name, each in found.items()
        if each.lower() != "undefined" and not OWN.fullmatch(name)
    }


def _events(text: str, cluster: str) -> list[str]:
    """Each begins with its number, in three digits."""
    if "<c>" not in text:
        events = [each.strip() for each in text.split("...\n") if each.strip()]
        return [
            re.sub(rf"Cluster = {cluster}\b", "Cluster", _sorted(each) if each[:3] == "028" else each)
            for each in events
        ]
    found = []
    for each in re.findall(r"<c>\n(.*?)</c>", text, re.DOTALL):
        number = int(re.findall(r'"EventTypeNumber"><i>(\d+)', each)[0])
        found.append(_sorted(f"{number:03}\n{each}".replace(f'"Cluster"><i>{cluster}<', '"Cluster"><i><')))
    return found


def _with_information(events: list[str]) -> list[str]:
    """Joins each event of `job_ad_information_attrs` to the one that it follows."""
    joined: list[str] = []
    for event in events:
        joined.append(f"{joined.pop()}\n{event}" if event.startswith("028") and joined else event)
    return joined


def _sorted(event: str) -> str:
    """An ad's attributes come in no order."""
    first, *rest = event.splitlines()
    return "\n".join([first, *sorted(rest)])
