"""The control socket holds only a few large replies at a time, whoever asks."""

import asyncio
import json
from types import SimpleNamespace

from gridmanager.service.api.commands import Caller
from gridmanager.service.api.control import BYTES_PER_WRITE, REPLIES_PER_USER, ControlSocket
from gridmanager.service.api.protocol import socket_path
from gridmanager.service.tasks import Tasks

LARGE = "x" * (2 * BYTES_PER_WRITE + 1)


def test_an_operators_lists_of_jobs_take_turns_and_hold_up_no_other_request(tmp_path):
    async def ask(command):
        with socket_path(tmp_path) as path:
            reader, writer = await asyncio.open_unix_connection(path)
        writer.write(json.dumps({"command": command}).encode() + b"\n")
        reply = await reader.read()
        writer.close()
        return json.loads(reply)["result"]

    async def main():
        begun, go_on, bugs = [], asyncio.Event(), []

        async def jobs(request):
            begun.append(request)
            await go_on.wait()
            return LARGE

        queries = SimpleNamespace(jobs=jobs, status=lambda request: asyncio.sleep(0, "fine"))
        failures = SimpleNamespace(add_to_status=lambda status, caller: asyncio.sleep(0, status))
        control = ControlSocket(
            queries,
            commands=None,
            reports=None,
            drains=None,
            failures=failures,
            tails=None,
            history=None,
            tasks=Tasks(bugs.append),
        )
        await control.open(tmp_path)
        lists = asyncio.gather(*(ask("jobs") for _ in range(20)))
        while len(begun) < REPLIES_PER_USER:
            assert await ask("status") == "fine"
        assert (await ask("status"), len(begun)) == ("fine", REPLIES_PER_USER)
        go_on.set()
        assert (await lists, bugs) == ([LARGE] * 20, [])
        control.close()

    asyncio.run(asyncio.wait_for(main(), 30))


def test_a_callers_name_is_looked_up_once_however_many_jobs_it_is_compared_with(monkeypatch):
    asked = []
    monkeypatch.setattr("pwd.getpwuid", lambda uid: asked.append(uid) or SimpleNamespace(pw_name="ann"))
    caller = Caller(1234)
    assert ([caller.name for _ in range(3)], asked) == (["ann"] * 3, [1234])
