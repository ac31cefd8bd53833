"""A further owner, whose jobs and files are as awkward as an owner's can be. Nobody else may notice."""

import contextlib
import itertools
import os
from collections.abc import Iterator

from benchmarks.chaos.evidence import NEIGHBOURS, REMOVED, Evidence
from benchmarks.chaos.plan import FAR, NEAR, TOKENS
from benchmarks.chaos.stage import MOST_SITES, Stage
from gridmanager_sandbox import wait_for
from gridmanager_sandbox.host import make_folder, write_secret
from gridmanager_sandbox.hung_mount import hung_mount

TOKEN_FILES = 30
BOGUS_SITES = MOST_SITES + 10
LONG_ADS, LONG_ATTRIBUTE = 200, 100_000  # Jobs, and the bytes that they share.
HUGE_LOG = 2_500_000_000  # Bytes, nearly all in a hole.
WAITS = "+remote_Requirements = false"  # So that it takes no slot from the others.
LATIN_1 = '"caf\xe9"'
RELEASES_ITSELF = "periodic_release = time() - EnteredCurrentStatus > 10"


class Neighbour:
    def __init__(self, stage: Stage, evidence: Evidence) -> None:
        self._stage, self._evidence = stage, evidence
        self._owner = stage.box.owners[-1]
        self._folder = stage.box.workdir(self._owner)
        self._mount = make_folder(self._folder / "mount", self._owner)
        self._log = write_secret(self._folder / "events", b"", self._owner)
        self._rounds = itertools.count()
        self._to_remove: list[str] = []
        self._mounted, self._hangs = contextlib.ExitStack(), False

    def send_first_job(self) -> None:
        """Its token is the site's first and longest-lived, so a shared call has every reason to use it."""
        token = self._stage.box.token(self._mount / "token", self._owner, lifetime=86400)
        self._submit("hung token", self._stage.resources[TOKENS], f"scitokens_file = {token}", WAITS)

    @contextlib.contextmanager
    def misbehaving(self) -> Iterator[None]:
        stage, resources = self._stage, self._stage.resources
        wait_for(lambda: stage.local.jobs(f'{NEIGHBOURS} && GridJobStatus == "IDLE"', ["ProcId"]), "its first job")
        with self._mounted:
            self.let_token_hang(True)
            on_arrival = "periodic_hold = GridJobStatus =!= undefined", f"periodic_hold_reason = {LATIN_1}"
            self._submit("Latin-1", resources[NEAR], *on_arrival, RELEASES_ITSELF, WAITS)
            on_exit = "on_exit_hold = true", f"on_exit_hold_reason = {LATIN_1}"
            self._submit("Latin-1", resources[FAR], *on_exit, RELEASES_ITSELF)
            alternatives = ", ".join([resources[FAR]] * (LONG_ATTRIBUTE // (len(resources[FAR]) + 2)))
            long_line = f'+GridAlternatives = "{alternatives}"'
            self._submit("long attribute", resources[NEAR], long_line, "hold = true", count=LONG_ADS)
            for number in range(TOKEN_FILES):
                stage.box.token(self._folder / f"token{number}", self._owner)
            own_token = f"scitokens_file = {self._folder}/token$(Process)"
            self._submit("many tokens", resources[TOKENS], own_token, WAITS, count=TOKEN_FILES)
            os.truncate(self._log, HUGE_LOG)
            self.do_more()
            yield

    def let_token_hang(self, hangs: bool) -> None:
        if hangs != self._hangs:
            self._mounted.close()
            if hangs:
                self._mounted.enter_context(hung_mount(self._mount))
            self._hangs = hangs
            self._evidence.note(f"The neighbour's token {'hangs' if hangs else 'can be read again'}.")

    def do_more(self) -> None:
        """Replaces its jobs for sites that don't exist with jobs for new ones, and adds a job to the huge log."""
        stage = self._stage
        with stage.local_in_use:
            self._remove(f'BadNeighbour == "bogus site" && JobStatus != {REMOVED}')
            bogus = f"condor ce{next(self._rounds)}-$(Process)@localhost {stage.sites[NEAR].address}"
            self._submit("bogus site", bogus, count=BOGUS_SITES)
            self._to_remove += self._submit("huge log", stage.resources[NEAR], f"log = {self._log}", WAITS)

    def use_outage(self) -> None:
        """A job that is removed while the service is stopped has its event log searched."""
        if self._to_remove and self._stage.local_in_use.acquire(blocking=False):
            try:
                job = self._to_remove.pop(0)
                self._remove(f"ClusterId == {job.partition('.')[0]}")
                self._evidence.note("The neighbour removes a job with a huge event log.", job)
            finally:
                self._stage.local_in_use.release()

    def _submit(self, kind: str, resource: str, *lines: str, count: int = 1) -> list[str]:
        usual = "universe = grid", "executable = /bin/true", f"grid_resource = {resource}", f'+BadNeighbour = "{kind}"'
        file = write_secret(self._folder / "submit", "\n".join((*usual, *lines, "")).encode("latin-1"), self._owner)
        jobs = self._stage.local.submit(f"include : {file}\nqueue {count}", self._owner, self._folder)
        self._evidence.neighbours_jobs.update(jobs)
        self._evidence.note(f"The neighbour submits {count}: {kind}.", jobs[0])
        return jobs

    def _remove(self, constraint: str) -> None:
        self._stage.local.run("condor_rm", "-constraint", constraint, user=self._owner, check=False)
