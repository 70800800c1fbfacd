"""Gathers what the followers have seen into few sampler calls, and hands each its answer."""

import asyncio
from collections.abc import Callable, Iterator
from dataclasses import dataclass

from decoding.rules.policy import Policy
from decoding.state import Decision
from deployments.messages import Failed
from deployments.model.engine.tasks import log_fault
from deployments.model.sampler_client import MakeSteering, Sample, SamplerClient
from deployments.observations import Checked, Observed, Wanted
from deployments.upstream.follower import Follower
from deployments.upstream.line import EndedError

LEAST_WAIT_SECONDS, WAIT_SECONDS_PER_REQUEST, MOST_WAIT_SECONDS = 0.15, 0.025, 0.5
"""How long a streamed token may stay undecided. A longer wait costs less, and throws more tokens away at a rewind."""

FAULT = Failed("the model replica failed on this request; the server's log has the cause")


@dataclass
class _Question:
    answer: "asyncio.Future[tuple[Wanted, ...]]"
    on_decision: Callable[[Follower, Decision], object]
    since: float
    is_urgent: bool
    is_sent: bool = False


class Decisions:
    def __init__(self, sample: Sample, make_steering: MakeSteering, policy: Policy, most_steps: int) -> None:
        self.sampler = SamplerClient[Follower, Observed](self, sample, make_steering, policy)
        self._most_steps, self._questions = most_steps, dict[Follower, _Question]()
        self._asked = asyncio.Event()

    async def decide(
        self, on_decision: Callable[[Follower, Decision], object], follower: Follower, is_urgent: bool
    ) -> tuple[Wanted, ...]:
        """Raises `EndedError` if the sampler fails on it."""
        loop = asyncio.get_running_loop()
        self._questions[follower] = question = _Question(loop.create_future(), on_decision, loop.time(), is_urgent)
        self._asked.set()
        try:
            return await question.answer
        finally:
            del self._questions[follower]

    def hurry(self, follower: Follower, with_the_others: bool) -> None:
        if question := self._questions.get(follower):
            question.is_urgent = True
            question.since -= MOST_WAIT_SECONDS * with_the_others
            self._asked.set()

    async def run(self) -> None:
        loop = asyncio.get_running_loop()
        while True:
            self._asked.clear()
            unsent = {follower: each for follower, each in self._questions.items() if not each.is_sent}
            patience = min(LEAST_WAIT_SECONDS + WAIT_SECONDS_PER_REQUEST * (len(unsent) - 1), MOST_WAIT_SECONDS)
            left = min((each.since for each in unsent.values()), default=loop.time()) + patience - loop.time()
            # Once any has waited long enough, all go, so that calls are few and full.
            if due := [follower for follower, each in unsent.items() if each.is_urgent or left < 0.002]:
                for follower in due:
                    unsent[follower].is_sent = True
                await self.sampler.decide({follower: follower.observed(self._most_steps) for follower in due})
                continue
            timer = loop.call_later(left, self._asked.set) if unsent else None
            await self._asked.wait()
            if timer:
                timer.cancel()

    # The rest is for the sampler's client.

    def __contains__(self, follower: Follower) -> bool:
        return follower in self._questions and not self._questions[follower].answer.done()

    def __iter__(self) -> Iterator[Follower]:
        return iter(self._questions)

    def steps_of(self, undecided: Observed, is_whole: bool) -> Observed:
        return undecided

    def decided(self, running: Follower, undecided: Observed, outcome: Decision | Checked) -> None:
        if running in self:
            decision, wanted = outcome if isinstance(outcome, Checked) else (outcome, ())
            self._questions[running].on_decision(running, decision)
            self._questions[running].answer.set_result(wanted)

    def fail(self, running: Follower, failed: Failed) -> None:
        if running in self:
            self._questions[running].answer.set_exception(EndedError(failed))

    def fail_with(self, running: Follower, error: Exception) -> None:
        log_fault("A request", error)
        self.fail(running, FAULT)
