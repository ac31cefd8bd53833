"""Children that are kept for reuse are few, and go away by themselves."""

import asyncio
import contextlib
import pwd

import psutil
import pytest

from gridmanager.bindings.requests import Inspect
from gridmanager.workers import children as module
from gridmanager.workers.children import Children

NOTHING = Inspect([], [])


def run(scenario):
    """The scenario gets the children, and a way to wait until so many live, each holding one descriptor of ours."""

    async def main():
        children, me = Children(), psutil.Process()
        try:
            await children.call(NOTHING, None, None, 60)
            [server] = [each for each in me.children() if "workers.forkserver" in " ".join(each.cmdline())]
            descriptors = me.num_fds()

            async def left(count):
                async with asyncio.timeout(20):
                    while (len(server.children()), me.num_fds() - descriptors) != (count, count):
                        await asyncio.sleep(0.02)
                return server.children()

            await scenario(children, left)
        finally:
            children.close()

    asyncio.run(main())


def test_only_the_most_recently_used_are_kept(monkeypatch):
    monkeypatch.setattr(module, "KEPT_FOR_CALLS", (2, 600))
    monkeypatch.setattr(module, "BRIEFLY", 600)

    async def scenario(children, left):
        await children.call(NOTHING, None, None, 60, "often")
        [often] = await left(1)
        for number in range(5):
            for reuse in (f"once {number}", "often"):
                assert await children.call(NOTHING, None, None, 60, reuse) == []
        assert often in await left(2)

    run(scenario)


def test_one_owner_too_many_costs_one_fork_a_round(monkeypatch):
    monkeypatch.setattr(module, "KEPT_FOR_CALLS", (4, 600))
    owners = [account.pw_name for account in pwd.getpwall() if account.pw_uid][:5]

    async def scenario(children, left):
        kept = []
        for _ in range(3):
            for owner in owners:
                assert await children.call(NOTHING, owner, None, 60, "files") == []
            kept.append(set(await left(4)))
        assert kept[0] == kept[1] == kept[2]

    run(scenario)


def test_a_fork_server_that_cannot_start_says_why():
    async def main():
        with contextlib.closing(Children(["no such type"])) as children:
            return await children.call(NOTHING, None, None, 60)

    assert asyncio.run(main()).reason == "could not start a child process: KeyError: 'no such type'"


@pytest.mark.parametrize(
    "limits",
    [
        pytest.param({"KEPT_FOR_CALLS": (9, 0.2), "KEPT_FOR_SESSIONS": (9, 0.2)}, id="idle for too long"),
        pytest.param({"BRIEFLY": 0.2, "KEPT_FOR_SESSIONS": (9, 600)}, id="it serves only the local schedd"),
        pytest.param({"REUSE_FOR": 0.2}, id="too old"),
    ],
)
def test_kept_children_end_although_no_call_follows(monkeypatch, limits):
    for name, value in limits.items():
        monkeypatch.setattr(module, name, value)

    async def scenario(children, left):
        async with children.session(None, "batch") as session:
            assert await session.call(NOTHING, 60) == []
        assert await children.call(NOTHING, None, None, 60, "probe") == []
        await left(0)

    run(scenario)
