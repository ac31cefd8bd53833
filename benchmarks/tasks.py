"""Runs each side of each part in a process of its own, with a time limit, and passes its figures on as they come."""

import contextlib
import multiprocessing
import threading
import time
import traceback
from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import dataclass
from multiprocessing.connection import Connection, wait
from multiprocessing.synchronize import Barrier
from typing import Any

from benchmarks.client import end_with_parent
from benchmarks.meters import progress

Figures = Mapping[str, float]
Result = dict[str, Any]
"""Has `part` and `side`, and then `measure` with `figures`, or `error`."""


@dataclass(frozen=True)
class Task:
    part: str
    side: str
    run: Callable[[Any, "Bench"], None]
    size: Any
    limit: float  # Seconds.

    def result(self, **fields: object) -> Result:
        return {"part": self.part, "side": self.side, **fields}


class Bench:
    """What a task has of the run around it."""

    def __init__(self, task: Task, results: Connection, start: Barrier) -> None:
        self.side = task.side
        self._task, self._results, self._start = task, results, start

    def say(self, text: str) -> None:
        progress(f"{self._task.part}, {self.side}: {text}")

    def ready(self) -> None:
        """Waits until the tasks that run beside this one have set up too, since that takes CPU."""
        with contextlib.suppress(threading.BrokenBarrierError):
            self._start.wait()

    def report(self, measure: str, figures: Figures) -> None:
        rounded = {name: round(value, 4) for name, value in figures.items()}
        self._results.send(self._task.result(measure=measure, figures=rounded))

    @contextlib.contextmanager
    def attempt(self) -> Iterator[None]:
        """Reports an exception, and lets the task go on."""
        try:
            yield
        except Exception as error:
            traceback.print_exc()
            self._results.send(self._task.result(error=f"{type(error).__name__}: {error}"))


def run_together(tasks: Sequence[Task]) -> Iterator[Result]:
    context = multiprocessing.get_context("spawn")
    start, began = context.Barrier(len(tasks)), time.monotonic()
    running = {}
    for task in tasks:
        receiver, sender = context.Pipe(duplex=False)
        process = context.Process(target=_run, args=(task, sender, start))
        process.start()
        sender.close()
        running[receiver] = task, process
    try:
        while running:
            for receiver in wait(list(running), timeout=1):
                try:
                    yield receiver.recv()
                except EOFError:
                    task, process = running.pop(receiver)
                    process.join()
                    start.abort()
                    progress(f"{task.part}, {task.side}: took {time.monotonic() - began:.0f} s")
                    if process.exitcode:
                        late = time.monotonic() - began > task.limit
                        yield task.result(error=f"cut off after {task.limit:g} s" if late else "its process died")
            for task, process in running.values():
                if time.monotonic() - began > task.limit:
                    process.kill()  # Its sandbox goes with it.
    finally:
        for _, process in running.values():
            process.kill()


def _run(task: Task, results: Connection, start: Barrier) -> None:
    end_with_parent()
    bench = Bench(task, results, start)
    with bench.attempt():
        task.run(task.size, bench)
