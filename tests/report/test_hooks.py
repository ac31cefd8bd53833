import asyncio
import json
from contextlib import suppress
from typing import NamedTuple

import psutil
import pytest

from gridmanager.core.events import Event
from gridmanager.report import hooks as hooks_module
from gridmanager.report.hooks import Hooks


class Spec(NamedTuple):
    command: list[str]
    events: tuple[str, ...] = ("job_missing",)
    timeout: float = 30


@pytest.fixture(autouse=True)
def quick(monkeypatch):
    monkeypatch.setattr(hooks_module, "BATCH_DELAY", 0.01)
    monkeypatch.setattr(hooks_module, "GRACE", 30)


def script(text, *arguments, **settings):
    return Spec(["sh", "-c", text, *map(str, arguments)], **settings)


def missing(count):
    return [Event("job_missing", "Lost; $(exit 1)\n", {"job": f"1.{number}"}, 1.0) for number in range(count)]


def jobs(path):
    return [json.loads(line)["job"] for line in path.read_text().splitlines()]


async def until(condition):
    async with asyncio.timeout(30):
        while not condition():
            await asyncio.sleep(0.01)


def deliver(specs, events, then=None):
    """Offers the events, awaits `then`, closes, and returns what was emitted."""
    emitted = []

    async def main():
        hooks = Hooks(lambda event: (emitted.append(event), hooks.offer(event)))
        hooks.configure(specs)
        for event in events:
            hooks.offer(event)
        if then:
            await then(hooks, emitted)
        await hooks.close()

    asyncio.run(main())
    return emitted


def is_gone(pid):
    with suppress(psutil.NoSuchProcess):
        return psutil.Process(pid).status() == psutil.STATUS_ZOMBIE
    return True


def test_a_burst_of_the_chosen_events_starts_one_process(tmp_path):
    out = tmp_path / "a b; $HOME"
    assert deliver([script('cat > "$0.$$"', out)], [Event("started", "", {}, 1.0), *missing(10_000)]) == []
    [only] = tmp_path.iterdir()
    assert only.stem == out.name
    assert jobs(only) == [f"1.{number}" for number in range(10_000)]


def test_a_reload_keeps_pending_events_and_one_process_at_a_time(tmp_path):
    text = 'cd "$0"; mkdir lock || exit 1; cat >> out; until [ -e go ]; do sleep 0.01; done; rmdir lock'
    first, second, third, fourth = missing(4)

    async def then(hooks, _):
        await until((tmp_path / "lock").exists)
        hooks.offer(second)
        hooks.configure([script(text, tmp_path), script('cd "$0"; cat > new; sleep 0.1; touch go', tmp_path)])
        hooks.offer(third)
        hooks.configure([])
        hooks.offer(fourth)

    assert deliver([script(text, tmp_path)], [first], then) == []
    assert jobs(tmp_path / "out") == ["1.0", "1.1", "1.2"]
    assert jobs(tmp_path / "new") == ["1.2"]


@pytest.mark.parametrize(
    ("spec", "reason", "stderr"),
    [
        (script("seq 99999 >&2; echo no pager >&2; exit 3", "secret"), "exited with status 3", "no pager"),
        (script("kill -9 $$"), "killed by signal 9", ""),
        (Spec(["/no/such/hook"]), "No such file", ""),
        (Spec(["true", "\0"]), "null byte", ""),
    ],
)
def test_a_failure_is_reported(spec, reason, stderr):
    [failure] = deliver([spec], missing(1))
    assert failure.name == "hook_failed"
    assert reason in failure.fields["reason"]
    assert failure.fields["stderr"].endswith(stderr)
    assert len(failure.fields["stderr"]) <= 500
    assert "secret" not in repr(failure)


@pytest.mark.parametrize("ending", ["wait", "exit 0"])
def test_a_hook_that_hangs_is_cut_off_with_its_children(ending):
    [failure] = deliver([script(f"sleep 60 & echo $! >&2; {ending}", timeout=1)], missing(5000))
    assert failure.fields["reason"] == "was cut off after 1s"
    asyncio.run(until(lambda: is_gone(int(failure.fields["stderr"]))))


def test_closing_cuts_a_slow_hook_off(tmp_path, monkeypatch):
    monkeypatch.setattr(hooks_module, "GRACE", 0.5)
    path = tmp_path / "pid"
    spec = script('echo $$ > "$0"; exec sleep 60', path)
    [failure] = deliver([spec], missing(1), lambda *_: until(path.exists))
    assert failure.fields["reason"] == "was cut off at shutdown"
    assert is_gone(int(path.read_text()))


def test_the_backlog_is_bounded(tmp_path, monkeypatch):
    monkeypatch.setattr(hooks_module, "BACKLOG", 2)
    [failure] = deliver([Spec(["tee", str(tmp_path / "out")])], missing(7))
    assert failure.fields["dropped"] == 5
    assert jobs(tmp_path / "out") == ["1.5", "1.6"]


def test_hooks_on_failures_cannot_loop():
    async def then(_, emitted):
        await until(lambda: len(emitted) >= 3)

    listeners = [script(f"exit {status}", events=("hook_failed",)) for status in (1, 2)]
    emitted = deliver([Spec(["false"]), *listeners], missing(1), then)
    assert [event.fields["secondary"] for event in emitted] == [False, True, True]
