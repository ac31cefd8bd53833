"""What the demo does and says."""

import contextlib
import os
import shlex
import signal
import sys
import textwrap
import time
from collections import Counter
from collections.abc import Callable

import click
import psutil

from gridmanager.core.text import plural
from gridmanager_sandbox import Pool, Sandbox, SandboxError, wait_for
from gridmanager_sandbox.service import Event

SETTINGS = {
    "local": {"interval": "500ms"},
    "poll": {"interval": "4s", "probe_interval": "1s", "timeout": "10s"},
    "ping": {"interval": "1s", "max_interval": "2s"},
    "log": {"level": "info", "format": "json"},
    "quality": {"min_jobs": 5, "throttle": True},
    "submit": {"retry_delay": "2s"},
}
# What east runs every job through. While the file is there, every job fails.
WRAPPER = """#!/bin/sh
[ -e {broken} ] || exec "$@"
echo "pilot $$: /cvmfs/pilots.example.org is not mounted" >&2
exit 1
"""
WIDTH = 80
GATHER_FOR = 3.0  # Seconds for which like events of the log gather into one line.
PILOT = '#!/bin/sh\nwhile [ ! -e "$1" ]; do sleep 0.5; done\necho "Hello from the pilot."\n'


class Demo:
    def __init__(self, box: Sandbox) -> None:
        self._shown, self._shown_at = 0, 0.0
        self._owner = box.owners[0]
        self._folder = box.workdir(self._owner)
        (self._folder / "pilot.sh").write_text(PILOT)
        (self._folder / "pilot.sh").chmod(0o755)
        self._tell("Starting an access point and two sites, all real HTCondor daemons on loopback.")
        self._access = box.pool("access")
        self._broken, wrapper = box.folder / "broken", box.folder / "wrapper"
        wrapper.write_text(WRAPPER.format(broken=self._broken))
        wrapper.chmod(0o755)
        self._east = box.pool("east", slots=5, extra={"USER_JOB_WRAPPER": wrapper})
        self._west = box.pool("west", slots=3)
        self._service = box.service(self._access, SETTINGS)

    def show_observe_mode(self) -> None:
        self._tell("Observe mode: condor_gridmanager submits four jobs, and gridmanager only watches. From its log:")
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

    def show_manage_mode(self) -> None:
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
        self._follow("the first poll", lambda: self._service.cli("poll").returncode == 0)
        self._follow("the adoption", lambda: [job["state"] for job in self._service.jobs()] == ["found"] * 4)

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
        self._run("resume", self._east.name)
        self._tell("And the job that east lost?")
        self._run("why", "1.1")

    def show_bad_site(self) -> None:
        self._tell("East breaks: it still answers, and every job there fails at once.")
        self._broken.touch()
        self._submit(self._east, "first", 8)
        self._follow("the verdict", lambda: self._service.events("resource_degraded"))
        self._follow("the last failure", lambda: not self._count("ClusterId == 4"))
        self._tell("Twenty more jobs come for it. It is throttled, so it gets only a few as a trial.")
        self._submit(self._east, "first", 20)
        self._follow("the trial", lambda: self._service.events("job_submitted", job="5.0"))
        self._run("status")
        self._tell("Why do they fail? Their stderr says, and this is the ticket to send to the site.")
        self._run("diagnose", self._east.name, status=1)

    def keep_running(self) -> None:
        self._submit(self._west, "second", 2)
        self._tell("The pools stay up until Ctrl-C. In another terminal:")
        tools = self._access.installation.program("condor_q").parent
        print(f"  export CONDOR_CONFIG={self._access.config} GRIDMANAGER_CONFIG={self._service.config}")
        print(f"  export PATH={shlex.quote(sys.prefix)}/bin:{tools}:$PATH")
        print("  gridmanager status --watch; condor_q -allusers")
        print(f"  touch {self._folder / 'second'}    # lets the two new jobs finish")
        print(f"  rm {self._broken}    # mends east: trial jobs succeed, and the rest follow")
        signal.signal(signal.SIGTERM, signal.default_int_handler)
        with contextlib.suppress(KeyboardInterrupt):
            while True:
                self._show_log()
                time.sleep(0.5)

    def _submit(self, site: Pool, gate: str, count: int, extra: str = "") -> None:
        description = (
            f"universe = grid\ngrid_resource = {site.resource}\nexecutable = pilot.sh\nlog = pilots.log\n"
            f"arguments = {self._folder / gate}\noutput = $(Cluster).$(Process).out\n"
            f"error = $(Cluster).$(Process).err\n{extra}\nqueue {count}"
        )
        self._access.submit(description, self._owner, self._folder)

    def _count(self, constraint: str) -> int:
        return len(self._access.jobs(constraint, ["ClusterId"]))

    def _tell(self, text: str) -> None:
        heading = textwrap.fill(text, WIDTH, initial_indent="== ", subsequent_indent="   ")
        click.secho(f"\n{heading}", bold=True, color=False if "NO_COLOR" in os.environ else None)

    def _show_log(self) -> None:
        events = self._service.events(after=self._shown)
        self._shown, self._shown_at = self._shown + len(events), time.monotonic()
        for (name, site, text), count in Counter(map(_summary, events)).items():
            if name != "job_status" or text == "RUNNING":
                jobs = f"{plural(count, 'job')}: " if name.startswith(("job_", "move_")) else ""
                lead = f"{name:<19}{site:<6}"
                print(textwrap.fill(jobs + text, WIDTH, initial_indent=lead, subsequent_indent=" " * 25), flush=True)

    def _follow(self, what: str, condition: Callable[[], object]) -> None:
        def look() -> object:
            reached = condition()
            if reached or time.monotonic() - self._shown_at > GATHER_FOR:
                self._show_log()
            return reached

        wait_for(look, what, timeout=120)

    def _run(self, *command: str, show: bool = True, status: int = 0) -> None:
        done = self._service.cli(*command)
        if done.returncode != status:
            raise SandboxError(f"`gridmanager {command[0]}` failed: {done.stdout}{done.stderr}")
        self._show_log()
        if show:
            print(f"\n$ gridmanager {shlex.join(command)}")
            for line in done.stdout.splitlines():
                # Lines of HTCondor's configuration would be wrong if they were broken.
                wrapped = textwrap.fill(line, WIDTH, subsequent_indent="    ")
                print(line if command[0] == "condor-config" else wrapped, flush=True)


def _summary(event: Event) -> tuple[str, str, str]:
    """Its name, its site and a few words, which like events share."""
    site = str(event.get("resource") or "").removeprefix("condor ").partition("@")[0]
    text = event["message"]
    if event["event"] == "job_status":
        text = event["remote_status"]
    elif event["event"] == "job_completed":
        text = f"exit code {event['exit_code']}"
    elif event["event"] in ("resource_degraded", "job_fate"):
        text = f"{text.rstrip('.')}: {event['reason']}"
    return event["event"], site, text
