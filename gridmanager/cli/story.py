"""What the demo does and says."""

import contextlib
import os
import shlex
import signal
import sys
import time
from collections.abc import Callable

import click
import psutil

from gridmanager.sandbox import Pool, Sandbox, SandboxError, wait_for

SETTINGS = {
    "local": {"interval": "500ms"},
    "poll": {"interval": "4s", "probe_interval": "1s", "timeout": "10s"},
    "ping": {"interval": "1s", "max_interval": "2s"},
    "log": {"level": "info", "format": "text"},
}
PILOT = '#!/bin/sh\nwhile [ ! -e "$1" ]; do sleep 0.5; done\necho "Hello from the pilot."\n'


class Story:
    def __init__(self, box: Sandbox) -> None:
        self._shown = 0
        self._owner = box.owners[0]
        self._folder = box.workdir(self._owner)
        (self._folder / "pilot.sh").write_text(PILOT)
        (self._folder / "pilot.sh").chmod(0o755)
        self._tell("Starting an access point and two sites, all real HTCondor daemons on loopback.")
        self._access = box.pool("access")
        self._east, self._west = box.pool("east", slots=2), box.pool("west", slots=3)
        self._service = box.service(self._access, SETTINGS)

    def observe(self) -> None:
        self._tell("Observe mode: condor_gridmanager submits four jobs, and gridmanager only watches. This is its log.")
        self._service.start()
        self._submit(self._east, "first", 2)
        self._submit(self._west, "first", 2)
        self._follow("the jobs to run", lambda: self._count("JobStatus == 2") == 4)
        self._run("poll", show=False)
        self._run("status")

        self._tell("The site west dies. Its jobs are not flagged: unreachable is not absent.")
        self._west.kill()
        self._follow("the outage", lambda: self._service.events("resource_down"))
        self._run("status")
        self._tell("It comes back, at a new address.")
        self._west.revive()
        self._follow("the recovery", lambda: self._service.events("resource_up"))

    def manage(self) -> None:
        self._tell("Manage mode: gridmanager takes the running jobs over from condor_gridmanager.")
        self._service.stop()
        self._service.configure({"mode": "manage"})
        self._run("condor-config")
        self._service.take_over()
        for process in psutil.Process(self._access.pid()).children():
            with contextlib.suppress(psutil.NoSuchProcess):
                if process.name().startswith("condor_gridmana"):
                    process.terminate()
        self._follow("condor_gridmanager to stop", lambda: self._service.cli("check").returncode == 0)
        self._service.start()
        self._follow("the adoption", lambda: not self._count('Managed == "External"'))

        self._tell("An administrator at east removes one of our jobs.")
        self._east.run("condor_rm", "-reason", "node retired", "-constraint", 'regexp("#1[.]1#", SubmitterGlobalJobId)')
        self._follow("the job to be held", lambda: self._service.events("job_held"))

        self._tell("With east drained, a job that lists an alternative goes to west. Then the jobs finish.")
        self._run("drain", self._east.name, "--reason", "maintenance")
        self._submit(self._east, "first", 1, f'+GridAlternatives = "{self._west.resource}"')
        self._follow("the job to run", lambda: self._count("ClusterId == 3 && JobStatus == 2"))
        (self._folder / "first").touch()
        self._follow("the jobs to finish", lambda: len(self._service.events("job_completed")) == 4)
        self._run("wait", "1.0", "2", "3")
        self._tell(f"The output of job 3.0: {(self._folder / '3.0.out').read_text().strip()}")
        self._run("status")
        self._tell("And the job that east lost?")
        self._run("why", "1.1")

    def stay(self) -> None:
        self._submit(self._west, "second", 2)
        self._tell("The pools stay up until Ctrl-C. In another terminal:")
        tools = self._access.installation.program("condor_q").parent
        print(f"  export CONDOR_CONFIG={self._access.config} GRIDMANAGER_CONFIG={self._service.config}")
        print(f"  export PATH={shlex.quote(sys.prefix)}/bin:{tools}:$PATH")
        print("  gridmanager status --watch; condor_q -allusers")
        print(f"  touch {self._folder / 'second'}    # lets the two new jobs finish")
        signal.signal(signal.SIGTERM, signal.default_int_handler)
        with contextlib.suppress(KeyboardInterrupt):
            while True:
                self._show_log()
                time.sleep(0.5)

    def _submit(self, site: Pool, gate: str, count: int, extra: str = "") -> None:
        description = (
            f"universe = grid\ngrid_resource = {site.resource}\nexecutable = pilot.sh\nlog = pilots.log\n"
            f"arguments = {self._folder / gate}\noutput = $(Cluster).$(Process).out\n{extra}\nqueue {count}"
        )
        self._access.submit(description, self._owner, self._folder)

    def _count(self, constraint: str) -> int:
        return len(self._access.jobs(constraint, ["ClusterId"]))

    def _tell(self, text: str) -> None:
        click.secho(f"\n== {text}", bold=True, color=False if "NO_COLOR" in os.environ else None)

    def _show_log(self) -> None:
        if self._service.log.exists():
            lines = self._service.log.read_text().split("\n")[:-1]
            for line in lines[self._shown :]:
                print(line, flush=True)
            self._shown = len(lines)

    def _follow(self, what: str, condition: Callable[[], object]) -> None:
        def look() -> object:
            reached = condition()
            self._show_log()
            return reached

        wait_for(look, what, timeout=120)

    def _run(self, *command: str, show: bool = True) -> None:
        self._show_log()
        done = self._service.cli(*command)
        if done.returncode:
            raise SandboxError(f"`gridmanager {command[0]}` failed: {done.stdout}{done.stderr}")
        if show:
            print(f"\n$ gridmanager {shlex.join(command)}\n{done.stdout}", end="", flush=True)
        self._show_log()
