"""When a stream's text leaves, on a clock that only the test moves."""

import asyncio

import pytest

from decoding.state import Delta, Row, State
from deployments.messages import Update
from deployments.model import outbox
from deployments.model.outbox import Outbox

TOKEN = Update(0, [Delta(0, (), "a")], State((Row(),)), 0, None)


def items_sent(steps, step_seconds, seconds, running=1):
    """The time and the token count of each item, for a token at each of the first steps."""
    clock, items = [0.0], []

    async def read(box):
        while True:
            updates = await box.take()
            items.append((clock[0], sum(len(update.deltas) for update in updates)))

    async def run():
        asyncio.get_running_loop().time = lambda: clock[0]
        box = Outbox(1, streams=True)
        reader = asyncio.create_task(read(box))
        for step in range(round(seconds / step_seconds)):
            if step < steps:
                box.put(TOKEN, running)
            for _ in range(4):
                await asyncio.sleep(0)
            clock[0] += step_seconds
        reader.cancel()

    with asyncio.Runner(loop_factory=asyncio.SelectorEventLoop) as runner:
        runner.run(run())
    return items


@pytest.mark.parametrize(("running", "pause"), [(1, 0.04), (11, 0.11), (100, 0.25)])
def test_a_very_fast_model_streams_at_the_stated_pace(running, pause):
    times = [time for time, _ in items_sent(2000, 0.0005, 1, running)]
    assert times[0] == 0
    assert [time / number for number, time in enumerate(times) if number] == pytest.approx(
        [pause] * (len(times) - 1), abs=0.004
    )
    assert times[-1] > 1 - pause - 0.004


def test_text_is_sent_though_no_further_step_comes():
    first, second = items_sent(3, 0.001, 1)
    assert first == (0, 1)
    assert second == (pytest.approx(outbox.LEAST_PAUSE_SECONDS, abs=0.002), 2)
