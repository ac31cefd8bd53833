"""One round: many scenarios at once, on pools of its own with one configuration."""

import shutil
import threading
from collections.abc import Callable, Sequence
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass, field
from pathlib import Path

from benchmarks.differential.differences import compare
from benchmarks.differential.lives import Life
from benchmarks.differential.results import Result
from benchmarks.differential.scenarios import Scenario
from benchmarks.differential.settings import Configuration
from benchmarks.differential.stage import Side, Stage
from gridmanager_sandbox import Sandbox

AT_ONCE, AT_ONCE_AT_ARC = 60, 24  # Jobs. With more on two cores, the sites' own time-outs decide the results.
STOCK_TRIES = 3


@dataclass
class Comparison:
    """Stock's result can depend on which of its timers fires first, so it gets several tries. The service gets one."""

    scenario: Scenario
    ours: Result
    stock: list[Result] = field(default_factory=list)
    listed: list[str] = field(default_factory=list)
    unlisted: list[str] = field(default_factory=list)


def describe(comparison: Comparison) -> str:
    return "\n".join([f"\nScenario {comparison.scenario}", *(f"  {line[:600]}" for line in comparison.unlisted)])


@dataclass
class Outcome:
    """`troubles` are the round's own: a bug that the service logged, or a copy that it left at a site."""

    comparisons: list[Comparison]
    troubles: list[str]


class _Turns:
    """Lets a limited number of jobs live at once. A restart hits all jobs, so it waits until the others are over."""

    def __init__(self, restart: Callable[[], None], places: int) -> None:
        self._restart, self._changed = restart, threading.Condition()
        self._places = threading.Semaphore(places)
        self._unfinished = self._waiting = self._restarts = 0

    def expect(self, lives: int) -> None:
        with self._changed:
            self._unfinished += lives
            self._restart_if_all_wait()

    def take(self, life: Life) -> Result:
        with self._places:
            return life.live()

    def await_restart(self) -> None:
        self._places.release()
        with self._changed:
            self._waiting, number = self._waiting + 1, self._restarts
            self._restart_if_all_wait()
            self._changed.wait_for(lambda: self._restarts > number)
        self._places.acquire()

    def _restart_if_all_wait(self) -> None:
        if self._waiting and self._waiting == self._unfinished:
            try:
                self._restart()
            finally:
                self._waiting, self._restarts = 0, self._restarts + 1
                self._changed.notify_all()


def play(
    box: Sandbox,
    configuration: Configuration,
    scenarios: Sequence[Scenario],
    restart: str = "manager",
    stock_tries: int = STOCK_TRIES,
    keep: Path | None = None,
    on_result: Callable[[Comparison], None] = lambda _: None,
) -> Outcome:
    stage = Stage(box, configuration, {each.site for each in scenarios})
    turns = _Turns(lambda: stage.restart(restart), AT_ONCE if stage.schedds else AT_ONCE_AT_ARC)
    over, arc_copies = threading.Event(), set[str]()
    stock, ours = stage.sides

    def live(side: Side, scenario: Scenario, attempt: int = 1) -> Result:
        life = Life(stage, side, scenario, f"{scenario.name}-{attempt}", turns.await_restart)
        try:
            return turns.take(life)
        finally:
            arc_copies.update(() if side.is_stock else life.arc_copies)
            turns.expect(-1)

    def both(scenario: Scenario) -> Comparison:
        theirs = threads.submit(live, stock, scenario)
        found = Comparison(scenario, live(ours, scenario), [theirs.result()])
        found.listed, found.unlisted = compare(scenario, found.stock[-1], found.ours)
        while found.unlisted and not found.ours.notes and len(found.stock) < stock_tries:
            turns.expect(1)
            found.stock.append(live(stock, scenario, len(found.stock) + 1))
            found.listed, found.unlisted = compare(scenario, found.stock[-1], found.ours)
        on_result(found)
        return found

    turns.expect(2 * len(scenarios))
    with ThreadPoolExecutor(2 * len(scenarios) + 2) as threads:
        watchers = [threads.submit(side.watch, over) for side in stage.sides]
        try:
            comparisons = [each.result() for each in [threads.submit(both, scenario) for scenario in scenarios]]
        finally:
            over.set()
        for watcher in watchers:
            watcher.result()
    assert ours.service
    troubles = [f"the service logged {each}" for each in ours.service.events("internal_error")]
    troubles += [f"a copy is left at its site: {each}" for each in stage.leftovers(arc_copies)]
    if keep and (troubles or any(each.unlisted for each in comparisons)):
        for side in stage.sides:
            shutil.copytree(side.pool.folder / "log", keep / side.name, dirs_exist_ok=True)
            shutil.copy(side.pool.folder / "spool" / "job_queue.log", keep / side.name)
        shutil.copy(ours.service.log, keep / "service.log")
    return Outcome(comparisons, troubles)
