"""The gridmanager daemon, run beside a sandbox pool as an operator would run it."""

import itertools
import json
import os
import re
import signal
import subprocess
import sys
import threading
from collections.abc import Mapping
from pathlib import Path
from typing import Any

import yaml

import gridmanager
from gridmanager_sandbox.host import LogReader, make_folder, tail, wait_for, write_public
from gridmanager_sandbox.install import SandboxError
from gridmanager_sandbox.keeper import Keeper, Process
from gridmanager_sandbox.schedd import Schedd

Event = dict[str, Any]
QUICK = {
    "local": {"interval": "500ms"},
    "poll": {"interval": "1s", "probe_interval": None, "timeout": "3s"},
    "ping": {"interval": "300ms", "max_interval": "1s"},
}
_printed: dict[str, str] = {}  # By `condor-config`, for the settings that it goes by.
TEXT_EVENT = re.compile(r"\b(debug|info|warning|error)\s+(\w+):?\s*(.*)", re.IGNORECASE)
QUIET_POLL = '"changed": 0, "missing": 0'


def merged(base: Mapping[str, Any], changes: Mapping[str, Any]) -> dict[str, Any]:
    result = dict(base)
    for key, value in changes.items():
        nested = isinstance(value, Mapping) and isinstance(base.get(key), Mapping)
        result[key] = merged(base[key], value) if nested else value
    return result


class Service:
    """`config`, `log` and `state_dir` are paths. `output` is the file that takes the daemon's stdout and stderr."""

    def __init__(self, pool: Schedd, folder: Path, settings: Mapping[str, Any], keeper: Keeper, quick: bool) -> None:
        self.pool = pool
        self.folder = make_folder(folder)
        self.config = folder / "gridmanager.yaml"
        self.output = folder / "output"
        search_path = [str(Path(gridmanager.__file__).parent.parent), os.environ.get("PYTHONPATH")]
        self.env = {**pool.env, "PYTHONPATH": os.pathsep.join(filter(None, search_path))}
        self.env["GRIDMANAGER_CONFIG"] = str(self.config)
        self.env.pop("PYTHONDONTWRITEBYTECODE", None)  # Compiling afresh would add half to the cost of each start.
        self.settings: dict[str, Any] = {
            "state_dir": str(folder / "state"),
            "log": {"level": "debug" if quick else "info", "format": "json", "file": str(folder / "log")},
            **(QUICK if quick else {}),
        }
        self.configure(merged(pool.settings, settings))
        self._keeper = keeper
        self._process: Process | None = None
        self._reader = LogReader(self.log)
        self._reading = threading.Lock()
        self._events: list[Event] = []
        self._calls = itertools.count(1)
        self._condor_lines: list[str] = []

    @property
    def log(self) -> Path:
        return Path(self.settings["log"]["file"] or self.output)

    @property
    def state_dir(self) -> Path:
        return Path(self.settings["state_dir"])

    @property
    def process(self) -> Process:
        if not self._process:
            raise SandboxError("the service has not been started")
        return self._process

    @property
    def pid(self) -> int:
        return self.process.pid

    def alive(self) -> bool:
        return self._process is not None and self._process.poll() is None

    def configure(self, settings: Mapping[str, Any]) -> None:
        """Merges `settings` into the file, without telling the daemon."""
        self.settings = json.loads(json.dumps(merged(self.settings, settings), default=str))
        write_public(self.config, yaml.safe_dump(self.settings))

    def start(self) -> "Service":
        """Returns once the daemon has logged `started`."""
        if self.alive():
            raise SandboxError("the service is running already")
        seen = len(self.events())
        command = [sys.executable, "-m", "gridmanager", "run", "--config", str(self.config)]
        self._process = self._keeper.spawn(command, self.env, self.folder, self.output, self.output)
        self.wait_event("started", after=seen)
        return self

    def stop(self) -> int:
        """SIGTERM. Returns the exit status."""
        self.process.send_signal(signal.SIGTERM)
        self.thaw()
        return self.process.wait()

    def kill(self) -> None:
        """kill -9 of the main process alone."""
        self.process.kill()

    def freeze(self) -> None:
        self.process.send_signal(signal.SIGSTOP)

    def thaw(self) -> None:
        self.process.send_signal(signal.SIGCONT)

    def reload(self, settings: Mapping[str, Any] | None = None) -> Event:
        """Merges in any `settings`, sends SIGHUP, and returns the `reloaded` or `reload_failed` event."""
        seen = len(self.events())
        if settings is not None:
            self.configure(settings)
        self.process.send_signal(signal.SIGHUP)
        return self.wait_event(("reloaded", "reload_failed"), after=seen)

    def events(self, name: str | tuple[str, ...] | None = None, *, after: int = 0, **fields: object) -> list[Event]:
        """The logged events with that name and those fields, over all restarts. `after` is an earlier `len(events())`.

        A log in text format gives only `level`, `event` and `message`.
        """
        with self._reading:
            lines = self._reader.new_lines()
            if self._reader.path != self.log:
                self._reader = LogReader(self.log)
                lines += self._reader.new_lines()
            self._events.extend(filter(None, map(_parse, lines)))
        names = (name,) if isinstance(name, str) else name
        return [
            event
            for event in self._events[after:]
            if (names is None or event["event"] in names) and fields.items() <= event.items()
        ]

    def wait_event(
        self, name: str | tuple[str, ...], *, after: int = 0, count: int = 1, timeout: float = 60, **fields: object
    ) -> Event:
        """Returns the `count`th such event, past or future. Fails at once if the daemon is dead."""

        def look() -> Event | None:
            alive = self.alive()
            if len(found := self.events(name, after=after, **fields)) >= count:
                return found[count - 1]
            if not alive:
                raise SandboxError(f"the service ended ({self.process.poll()}) with no {name} event:\n{self.tail()}")
            return None

        return wait_for(look, f"the event {name} {fields or ''}", timeout)

    def tail(self, lines: int = 40) -> str:
        """Polls that found nothing are left out, since a long wait would show nothing else."""
        ends = (tail(path, 50 * lines).splitlines() for path in dict.fromkeys((self.log, self.output)))
        return "\n".join(line for end in ends for line in [each for each in end if QUIET_POLL not in each][-lines:])

    def spawn(self, *arguments: str, user: str | None = None) -> Process:
        """Starts a command in the background, with this service's settings."""
        program = ["gridmanager_sandbox.as_user", user] if user else ["gridmanager"]
        stem = make_folder(self.folder / "commands") / str(next(self._calls))
        command = [sys.executable, "-m", *program, *arguments]
        return self._keeper.spawn(command, self.env, self.folder, stem.with_suffix(".out"), stem.with_suffix(".err"))

    def cli(self, *arguments: str, user: str | None = None, timeout: float = 60) -> subprocess.CompletedProcess[str]:
        process = self.spawn(*arguments, user=user)
        try:
            status = process.wait(timeout)
        finally:
            process.kill()
        stdout, stderr = (path.read_text(errors="backslashreplace") for path in (process.stdout, process.stderr))
        return subprocess.CompletedProcess(arguments, status, stdout, stderr)

    def status(self) -> dict[str, Any]:
        return dict(self._json("status"))

    def jobs(self, *filters: str) -> list[dict[str, Any]]:
        return list(self._json("jobs", *filters))

    def job(self, job_id: str) -> dict[str, Any] | None:
        return next((job for job in self.jobs() if job["id"] == job_id), None)

    def take_over(self) -> None:
        """Puts the lines that `condor-config` prints into force at the pool."""
        local = self.settings.get("local", {})
        key = repr(
            [local.get("schedd"), local.get("constraint"), self.settings.get("grid_types"), self.env["PYTHONPATH"]]
        )
        if key not in _printed or local.get("schedd"):  # With a name, they depend on how that schedd was started.
            done = self.cli("condor-config")
            if done.returncode:
                raise SandboxError(f"condor-config failed: {done.stderr}")
            _printed[key] = done.stdout
        self.pool.configure(_printed[key])
        self._condor_lines.append(_printed[key])

    def hand_back(self) -> None:
        """Takes those lines out again."""
        while self._condor_lines:
            self.pool.unconfigure(self._condor_lines.pop())

    def _json(self, *arguments: str) -> Any:
        def ask() -> subprocess.CompletedProcess[str] | None:
            done = self.cli(*arguments, "--json")
            return None if "the service is still reading it" in done.stderr else done

        done = wait_for(ask, "the service's first read of the queue")
        if done.returncode not in (0, 1) or not done.stdout:
            raise SandboxError(f"{arguments[0]} failed ({done.returncode}): {done.stderr}")
        return json.loads(done.stdout)


def _parse(line: str) -> Event | None:
    if line.startswith("{"):
        return dict(json.loads(line))
    match = TEXT_EVENT.search(line)
    return {"level": match[1].lower(), "event": match[2], "message": match[3]} if match else None
