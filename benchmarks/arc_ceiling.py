"""How fast an ARC CE takes jobs from a client that does nothing else: it has no schedd, and keeps no record."""

import multiprocessing
import os
import time
from concurrent.futures import ProcessPoolExecutor, ThreadPoolExecutor

from benchmarks import meters
from benchmarks.client import end_with_parent
from benchmarks.tasks import Bench
from gridmanager.bindings.credentials import Credential
from gridmanager.drivers.arc.adl import ADL
from gridmanager.drivers.arc.connection import CONNECTIONS, Connection
from gridmanager.drivers.arc.rest import Rest, session_path
from gridmanager_sandbox import Sandbox

READY = "PENDING:PREPARING"  # A-REX has all the job's inputs, and lacks only a slot.
BATCH = 32
DESCRIPTION = f"""<ActivityDescription xmlns="{ADL}">
<Application><Executable><Path>pilot.sh</Path></Executable><Output>out</Output></Application>
<DataStaging><InputFile><Name>pilot.sh</Name><IsExecutable>true</IsExecutable></InputFile></DataStaging>
</ActivityDescription>""".encode()


def run(jobs: int, bench: Bench) -> None:
    with Sandbox() as box, ProcessPoolExecutor(1, multiprocessing.get_context("spawn"), end_with_parent) as client:
        site = box.arc("site", quick=False)
        token = box.security.issuer.token(box.owners[0], 3600).decode().strip()
        client.submit(_send, "", "", "", 0).result()  # Its start is not timed.
        os.sync()
        before, began = meters.cpu(site.processes), time.monotonic()
        sending = client.submit(_send, f"{box.arc_link(site).url}/rest/1.0", str(site.ca_dir), token, jobs)

        def arrived() -> bool:
            if sending.done():
                sending.result()
            return list(site.jobs().values()).count(READY) >= jobs

        seconds = meters.seconds_until(arrived, began, "the jobs to be ready at the site", limit=240, pause=0.25)
        figures = {"submitted_per_s": jobs / seconds, "server_cpu_s": meters.cpu(site.processes) - before}
        bench.report("bare client at 0 ms", figures)


def _send(url: str, authorities: str, token: str, jobs: int) -> None:
    if not jobs:
        return
    os.environ["X509_CERT_DIR"] = authorities
    rest = Rest(Connection(url, Credential("", token)))

    def send_batch(first: int) -> None:
        for row in rest.submit([DESCRIPTION] * min(BATCH, jobs - first)):
            rest.connection.ask("PUT", session_path(row.id, "pilot.sh"), content=b"#!/bin/sh\necho hello\n")

    with ThreadPoolExecutor(CONNECTIONS) as threads:
        list(threads.map(send_batch, range(0, jobs, BATCH)))
