"""HTCondor's bindings in a process of their own. A call costs a fraction of a tool's start, and holds nobody's GIL."""

import multiprocessing
import os
import threading
import time
from collections.abc import Callable, Mapping, Sequence
from concurrent.futures import ProcessPoolExecutor
from pathlib import Path
from typing import Any, Self, TypeVar

from gridmanager_sandbox import Schedd
from gridmanager_sandbox.as_user import become

T = TypeVar("T")
LONGEST_CALL = 300  # Seconds.


def end_with_parent() -> None:
    def watch() -> None:
        parent = multiprocessing.parent_process()
        assert parent
        parent.join()
        os._exit(1)

    threading.Thread(target=watch, daemon=True).start()


class Client:
    """A context manager. It acts as `owner`, in `folder`, at any schedd of the sandbox, one call at a time."""

    def __init__(self, pool: Schedd, owner: str, folder: Path, token: Path | None = None) -> None:
        self.owner, self.folder = owner, folder
        env = {**pool.env, **({"_CONDOR_SCITOKENS_FILE": str(token)} if token else {})}
        self._process = ProcessPoolExecutor(1, multiprocessing.get_context("spawn"), _begin, (env, owner, folder))
        self._pid = self._process.submit(os.getpid).result(LONGEST_CALL)

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *exception: object) -> None:
        os.kill(self._pid, 9)  # It may be waiting for a frozen schedd.
        self._process.shutdown()

    def submit(self, schedd: Schedd, description: Mapping[str, str], rows: Sequence[Mapping[str, str]] | int) -> int:
        """Submits a job for each row, or that many, and returns their cluster."""
        return self._call(_submit, schedd, description, rows)

    def query(self, schedd: Schedd, constraint: str, names: Sequence[str], limit: int = -1) -> list[tuple[Any, ...]]:
        return self._call(_query, schedd, constraint, names, limit)

    def has(self, schedd: Schedd, constraint: str) -> bool:
        return bool(self.query(schedd, constraint, ["ProcId"], limit=1))

    def edit(self, schedd: Schedd, jobs: list[str] | str, expressions: Mapping[str, str]) -> None:
        """Sets the attributes, one after the other, on a list of ids or by a constraint."""
        self._call(_edit, schedd, jobs, expressions)

    def enter(self, schedd: Schedd, jobs: list[str] | str, status: int) -> None:
        """Changes the status, as a shadow does."""
        self.edit(schedd, jobs, {"JobStatus": str(status), "EnteredCurrentStatus": str(int(time.time()))})

    def start(self, schedd: Schedd, jobs: list[str], ago: int = 0) -> None:
        """A running job that lacks these dates counts as still starting, and is asked about again and again."""
        self.edit(
            schedd, jobs, dict.fromkeys(("ShadowBday", "JobCurrentStartExecutingDate"), str(int(time.time()) - ago))
        )
        self.enter(schedd, jobs, 2)

    def hold(self, schedd: Schedd, jobs: list[str] | str) -> None:
        self._call(_hold, schedd, jobs)

    def _call(self, function: Callable[..., T], schedd: Schedd, *arguments: object) -> T:
        return self._process.submit(_at, schedd.sinful(), function, *arguments).result(LONGEST_CALL)


class CallError(Exception):
    """What the bindings raised."""


def _begin(env: Mapping[str, str], owner: str, folder: Path) -> None:
    end_with_parent()
    os.environ.clear()
    os.environ.update(env)
    import htcondor2  # The owner may be unable to read this Python.

    htcondor2.reload_config()  # The main module may have imported it before this environment was set.
    # Or the load's own handshakes would keep the sites busy.
    htcondor2.param["SEC_TOOL_CLIENT_SESSION_DURATION"] = "3600"
    become(owner)
    os.chdir(folder)


def _at(address: str, function: Callable[..., T], *arguments: object) -> T:
    import classad2
    import htcondor2

    try:
        location = classad2.ClassAd({"MyAddress": address, "CondorVersion": htcondor2.version()})
        return function(htcondor2.Schedd(location), *arguments)
    except htcondor2.HTCondorException as error:
        raise CallError(str(error)) from None


def _submit(schedd: Any, description: Mapping[str, str], rows: Sequence[Mapping[str, str]] | int) -> int:
    import htcondor2

    jobs = {"count": rows} if isinstance(rows, int) else {"itemdata": iter(rows)}
    return int(schedd.submit(htcondor2.Submit(dict(description)), **jobs).cluster())


def _query(schedd: Any, constraint: str, names: Sequence[str], limit: int) -> list[tuple[Any, ...]]:
    return [tuple(map(ad.get, names)) for ad in schedd.query(constraint, list(names), limit=limit)]


def _edit(schedd: Any, jobs: list[str] | str, expressions: Mapping[str, str]) -> None:
    for name, expression in expressions.items():
        schedd.edit(jobs, name, expression)


def _hold(schedd: Any, jobs: list[str] | str) -> None:
    import htcondor2

    if not schedd.act(htcondor2.JobAction.Hold, jobs)["TotalSuccess"]:
        raise CallError(f"none of {jobs} was held")
