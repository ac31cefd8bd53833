"""Takes one scenario through one access point. It acts as the user and the site, each time that the job has settled."""

import os
import pwd
import re
import time
from collections.abc import Callable
from pathlib import Path

from benchmarks.differential import commands
from benchmarks.differential.cluster import ONE_ATTEMPT_ONLY
from benchmarks.differential.results import AFTER_ONE_ATTEMPT, Result, read_result
from benchmarks.differential.scenarios import Run, Scenario
from benchmarks.differential.stage import Side, Stage, View, is_alive
from gridmanager_sandbox import SandboxError
from gridmanager_sandbox.host import make_folder

PAYLOAD = (Path(__file__).parent / "payload.sh").read_text()
PATIENCE = 150  # Seconds for each thing that a job waits for.
MOST_RUNS = 6
IDLE, RUNNING, REMOVED, COMPLETED, HELD = 1, 2, 3, 4, 5
STOPPING = ("hold", "remove", "force_remove", "site_hold", "site_remove", "site_vacate")
ACTIONS = (*STOPPING, "vacate", "restart", "release", "move_near", "move_far")


class StuckError(Exception):
    pass


class Life:
    """`await_restart` returns once the round's restart has happened.

    Stock gets three kinds of help, without which it is no oracle. It sees every run, also one that is to be quick.
    Where it holds a job because it submits each only once, the attempt is counted and the job released. And after a
    restart it gets a look at the copy before the site can hold that, since it undoes a hold that it finds.
    """

    def __init__(
        self, stage: Stage, side: Side, scenario: Scenario, name: str, await_restart: Callable[[], None]
    ) -> None:
        self._stage, self._side, self._scenario, self._await_restart = stage, side, scenario, await_restart
        self._owner = stage.owners[scenario.owner]
        self._folder = make_folder(side.folder / name, self._owner)
        self._control = make_folder(side.folder / f"{name}.control", mode=0o777)
        self._holds, self._waiting = list(scenario.holds), list(scenario.waiting)
        self._resource, self._runs_seen = stage.resources[scenario.site], 0
        self._counts_attempts = side.is_stock and "max_retries" in "".join(scenario.lines)
        self._unblocked: set[str] = set()  # The copies that may start.
        self._notes: list[str] = []
        self._view: View | None = None
        self.job = ""
        self.arc_copies: set[str] = set()

    def live(self) -> Result:
        try:
            self._submit()
        except SandboxError as error:
            return Result([], {"jobstatus": "0"}, {}, {}, [], [str(error)])
        try:
            while self._take_next_turn():
                pass
            for number, run in enumerate(self._scenario.runs[: len(self._runs())], 1):
                if run.fires:
                    self._await_stop(number, 120)
            if self._view and self._scenario.spooled:
                self._as_user("condor_transfer_data", self.job)
        except StuckError as error:
            self._notes.append(f"stuck {error}: {self._view}")
            self._as_user("condor_rm", self.job)
        runs = [line.partition(" ")[2] for line in self._runs()]
        result = read_result(self._stage, self._side, self.job, self._folder, runs, self._notes)
        for number in filter(self._is_running, range(1, len(runs) + 1)):  # Only now, or it would add to the result.
            self._end(number, Run())
        return result

    def _write(self, name: str, text: str, mode: int = 0o644) -> None:
        path = self._folder / name
        for folder in reversed(path.relative_to(self._folder).parents):
            make_folder(self._folder / folder, self._owner)
        path.write_bytes(os.fsencode(text))
        path.chmod(mode)
        os.chown(path, pwd.getpwnam(self._owner).pw_uid, -1)

    def _submit(self) -> None:
        scenario, control = self._scenario, self._control
        os.mkfifo(control / "pause")
        (control / "runs").touch()
        for name in ("pause", "runs"):
            (control / name).chmod(0o666)
        for number, run in enumerate(scenario.runs, 1):
            if run.quick and not self._side.is_stock:
                self._end(number, run)
        self._write("payload.sh", PAYLOAD.replace("control=CONTROL", f"control={control}"), 0o755)
        for name in commands.INPUTS:
            self._write(name, f"text of {name}")
        lines = [
            f"folder = {self._folder}\ninitialdir = $(folder)\ncredentials = {self._stage.credentials[self._owner]}",
            f'grid_resource = {self._stage.resources[scenario.site]}\n+Experiment = "cms.prod"',
            f"+Waiting = {bool(scenario.waiting)}{commands.COMMON}",
            *scenario.lines,
            *(_firing(run.fires, number) for number, run in enumerate(scenario.runs, 1) if run.fires),
            "+NumJobCompletions = 1" * self._counts_attempts,
            "queue\n",
        ]
        self._write("job.sub", "\n".join(lines))
        said = self._as_user("condor_submit", *["-spool"] * scenario.spooled, "job.sub", check=True)
        self.job = re.findall(r"cluster (\d+)", said)[0] + ".0"
        self._until("to be queued", lambda view: view is not None or self._has_left())

    def _as_user(self, tool: str, *arguments: str, check: bool = False) -> str:
        return self._side.pool.run(tool, *arguments, user=self._owner, cwd=self._folder, check=check)

    def _at_site(self, tool: str, *arguments: str) -> None:
        if not self._view or not self._view.grid_job_id.startswith("condor "):
            raise StuckError(f"with no copy for {tool}")
        _, name, _, copy = self._view.grid_job_id.split()
        self._stage.schedds[name.partition("@")[0]].run(tool, copy, *arguments, check=False)

    def _runs(self) -> list[str]:
        return os.fsdecode((self._control / "runs").read_bytes()).splitlines()

    def _is_running(self, number: int) -> bool:
        return is_alive(int(self._runs()[number - 1].partition(" ")[0]))

    def _has_left(self) -> bool:
        return (self._side.history / f"history.{self.job}").exists()

    def _until(self, what: str, condition: Callable[[View | None], object], patience: float = PATIENCE) -> View | None:
        deadline = time.monotonic() + patience
        while True:
            self._view = view = self._side.next_view(self.job)
            if view and view.grid_job_id.startswith("arc "):
                self.arc_copies.add(view.grid_job_id.split()[-1])
            if condition(view):
                return view
            if time.monotonic() > deadline:
                raise StuckError(f"waiting {what}")

    def _turn(self, view: View | None) -> Callable[[], None] | bool:
        """What to do now. True if the job is over, and False if it has yet to settle."""
        if view is None or (view.status == COMPLETED and view.managed == "ScheddDone"):
            stays = "leave_in_queue = JobStatus == 4" in self._scenario.lines or self._scenario.spooled
            return view is None or (stays and view.finished and not view.due)
        if view.due or (view.status, view.hold_code) == (HELD, "16"):
            return False
        if view.status == HELD and view.managed != "External":
            is_being_stopped = view.hold_code != "0" and " slurm/" in view.grid_job_id
            return not is_being_stopped and self._while_held
        if len(self._runs()) > self._runs_seen:
            is_over = (self._control / f"end.{self._runs_seen + 1}").exists() or not self._is_running(
                self._runs_seen + 1
            )
            return (is_over or (view.status == RUNNING and view.starts > self._runs_seen)) and self._while_running
        is_there = view.grid_job_id.startswith(self._resource)
        is_blocked = self._scenario.waiting and is_there and view.grid_job_id not in self._unblocked
        return bool(is_blocked and (view.status, view.grid_status) == (IDLE, "IDLE")) and self._while_waiting

    def _take_next_turn(self) -> bool:
        turns: list[Callable[[], None] | bool] = []
        self._until("for its next turn", lambda view: turns.append(self._turn(view)) or turns[-1])
        if callable(turn := turns[-1]):
            turn()
        return callable(turn)

    def _while_waiting(self) -> None:
        assert self._view
        if self._waiting:
            self._act(self._waiting.pop(0))
        else:
            self._unblocked.add(self._view.grid_job_id)
            self._at_site("condor_qedit", "Waiting", "false")

    def _while_running(self) -> None:
        self._runs_seen = number = self._runs_seen + 1
        runs = self._scenario.runs
        run = runs[number - 1] if number <= len(runs) else Run()
        if number >= MOST_RUNS:
            raise StuckError("as it runs again and again")
        if (self._control / f"end.{number}").exists() or (run.fires and not self._is_running(number)):
            return
        for action in run.during:
            if self._act(action):
                self._await_stop(number, patience=0 if self._side.is_stock and action == "force_remove" else 120)
                return
        self._end(number, run)

    def _await_stop(self, number: int, patience: float) -> None:
        try:
            self._until("for the run to stop", lambda _: not self._is_running(number), patience)
        except StuckError:
            self._notes.append(f"run {number} went on")

    def _end(self, number: int, run: Run) -> None:
        (draft := self._control / "draft").write_text(run.ending)
        draft.chmod(0o644)
        draft.rename(self._control / f"end.{number}")

    def _while_held(self) -> None:
        assert self._view
        if self._runs() and self._view.grid_job_id.startswith("condor "):
            _, name, _, copy = self._view.grid_job_id.split()
            site = self._stage.schedds[name.partition("@")[0]]
            self._until("for the site to note the end of its run", lambda _: "RemoteHost" not in (site.job(copy) or ()))
        reason = self._view.hold_reason
        if self._side.is_stock and (reason == AFTER_ONE_ATTEMPT or ONE_ATTEMPT_ONLY.match(reason)):
            counted = f"NumJobCompletions = {len(list(self._control.glob('end.*'))) + 1}"
            actions = (counted, "release") if self._counts_attempts else ("release",)
        else:
            actions = self._holds.pop(0) if self._holds else ("remove",)
        for action in actions:
            self._act(action)

    def _await_a_poll(self) -> None:
        """Changes a time on the copy by a second, which the manager then copies."""
        name, local = "JobCurrentStartDate", self._side.pool.job
        if started := (local(self.job) or {}).get(name):
            self._at_site("condor_qedit", name, str(started - 1))
            self._until("for a poll", lambda _: (local(self.job) or {}).get(name) != started)

    def _act(self, action: str) -> bool:
        """Returns once the action has shown its effect, and says whether that is to stop the run."""
        if not (before := self._view):
            raise StuckError(f"as it has gone before {action}")
        match action:
            case "hold" | "remove" | "vacate":
                self._as_user(
                    {"hold": "condor_hold", "remove": "condor_rm", "vacate": "condor_vacate_job"}[action], self.job
                )
            case "force_remove":
                self._as_user("condor_rm", self.job)
                self._as_user("condor_rm", "-forcex", self.job)
            case "release":
                self._as_user("condor_release", self.job)
            case "move_near" | "move_far":
                self._resource = self._stage.resources[action[5:]]
                self._as_user("condor_qedit", self.job, "GridResource", f'"{self._resource}"')
            case "site_hold":
                self._at_site("condor_hold", "-reason", "Over its quota in c:\\tmp, and <more>", "-subcode", "7")
            case "site_remove" if self._stage.arc and before.grid_job_id.startswith("arc "):
                self._stage.arc.cancel(before.grid_job_id.split()[-1])
            case "site_remove":
                self._at_site("condor_rm")
            case "site_vacate":
                self._at_site("condor_qedit", "Waiting", "true")
                self._at_site("condor_vacate_job", "-fast")
            case "restart":
                self._await_restart()
                if self._side.is_stock and before.grid_job_id.startswith("condor "):
                    self._await_a_poll()
            case assignment:
                self._as_user("condor_qedit", self.job, *assignment.split(" = ", 1))
        if action in STOPPING:
            self._until(f"for the effect of {action}", lambda view: view is None or view.status != before.status)
        if (
            action == "site_vacate"
            and (view := self._until("to settle", lambda view: not (view and view.due)))
            and view.status == IDLE
        ):
            self._at_site("condor_qedit", "Waiting", "false")
        return action in STOPPING


def _firing(assignment: str, run: int) -> str:
    """The site gets no value, or its own policy would race with the manager's."""
    name, value = assignment.split(" = ")
    lasts = f"JobStatus == 2 && NumJobStarts =?= {run} && (NumSystemHolds ?: 0) == 0"
    return f"+{name} = ifThenElse({lasts}, {value}, undefined)\n+remote_{name} = undefined"
