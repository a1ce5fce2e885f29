"""Many runs that begin at once take turns, and none waits for another to end."""

import asyncio

import rath
from rath._base.loops import STARTS_PER_PASS

COUNT = 50


class Meeting(rath.Workflow):
    """Each run notes the pass of the event loop in which it began, and waits for all the others."""

    def __init__(self, expected):
        self.passes, self.began, self.everyone = 0, {}, asyncio.Barrier(expected)

    def count_passes(self):
        self.passes += 1
        self.counter = asyncio.get_running_loop().call_soon(self.count_passes)

    async def forward(self, session):
        self.began[session.chunk_table[0].text] = self.passes
        await self.everyone.wait()
        return session


def test_a_burst_starts_a_few_at_a_time_in_order_and_all_are_in_progress_together():
    async def burst():
        (meeting := Meeting(COUNT)).count_passes()
        await asyncio.gather(*(meeting.arun(str(n)) for n in range(COUNT)))
        meeting.counter.cancel()
        return meeting.began

    began = asyncio.run(burst())
    assert list(began) == [str(n) for n in range(COUNT)]
    passes = list(began.values())
    assert max(map(passes.count, passes)) == STARTS_PER_PASS


def test_runs_that_are_cancelled_before_their_turn_hold_up_no_other():
    async def burst():
        meeting = Meeting(COUNT // 2)
        tasks = [asyncio.create_task(meeting.arun(str(n))) for n in range(COUNT)]
        await asyncio.sleep(0)
        for task in (cancelled := tasks[10 : 10 + COUNT // 2]):
            task.cancel()
        await asyncio.wait(tasks)
        assert [task for task in tasks if task.cancelled()] == cancelled
        return len(meeting.began)

    assert asyncio.run(burst()) == COUNT // 2
