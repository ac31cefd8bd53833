"""What a stop cuts off, and what it waits for."""

import asyncio

from gridmanager.service.tasks import Tasks


def stop_during(*, finishes, grace):
    """Stops a task in its shielded block, and another beside it. Returns what they got done."""
    done = []

    async def main():
        tasks, inside, go_on = Tasks(done.append), asyncio.Event(), asyncio.Event()

        async def late():
            done.append("late work")

        async def plain():
            try:
                await asyncio.Event().wait()
            finally:
                done.append("plain work cut off")
                if finishes:
                    go_on.set()

        async def careful():
            with tasks.shielded():
                inside.set()
                await go_on.wait()
                tasks.spawn(late())
                done.append("shielded block")
            done.append("the next step")

        tasks.spawn(plain())
        tasks.spawn(careful())
        await inside.wait()
        await tasks.stop(grace)

    asyncio.run(main())
    return done


def test_a_stop_waits_for_a_shielded_block_and_for_nothing_else():
    assert stop_during(finishes=True, grace=60) == ["plain work cut off", "shielded block"]


def test_a_shielded_block_that_hangs_is_cut_off_after_the_grace():
    assert stop_during(finishes=False, grace=0.01) == ["plain work cut off"]
