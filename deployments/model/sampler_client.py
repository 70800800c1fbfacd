"""Asks the sampler to decide a step, and asks again for the tasks that it could not decide at once."""

import asyncio
import logging
import time
from collections import defaultdict
from collections.abc import Awaitable, Callable, Sequence
from contextlib import suppress

from decoding.arrays import Scores
from decoding.blocklist import Blocklist
from decoding.mask import Mask
from decoding.shortlist import Shortlist
from decoding.spec import Options
from decoding.state import Decision, Delta
from deployments.messages import Call, Failed, Outcome, Resend, Step, TaskSteps
from deployments.model.tasks import RunningTask, RunningTasks

logger = logging.getLogger("ray.serve")

Sample = Callable[[Call], Awaitable[list[Outcome]]]
MakeMask = Callable[[Blocklist, Sequence[Blocklist]], Awaitable[Mask]]
Shorten = Callable[[Scores, Options], Scores | Shortlist]
Ready = dict[RunningTask, Scores]
"""Each task with the logits of its rows."""


class SamplerClient:
    def __init__(
        self,
        tasks: RunningTasks,
        sample: Sample,
        make_mask: MakeMask,
        operator_list: Blocklist,
        shorten: Shorten | None,
    ) -> None:
        self.operator_list = operator_list
        self.seconds_waited = 0.0
        self._tasks, self._sample, self._make_mask, self._shorten = tasks, sample, make_mask, shorten
        self._resending: set[asyncio.Task[None]] = set()

    async def decide(self, ready: Ready, resend: Resend | None = None) -> None:
        for running in ready:
            if not running.task.spec.options.max_tokens:
                self._end_without_tokens(running)
        ready = {running: logits for running, logits in ready.items() if running in self._tasks}
        if not ready:
            return
        again: dict[Resend, Ready] = defaultdict(dict)
        for running, outcome in zip(ready, await self._ask(ready, resend), strict=True):
            match outcome:
                case Decision():
                    self._tasks.apply(running, outcome)
                case Failed():
                    self._tasks.fail(running, outcome)
                case Resend():
                    again[Resend(outcome.digests + (resend.digests if resend else ()))][running] = ready[running]
        # In the background, so that only these tasks wait while their lists compile or their whole rows travel.
        for wanted, waiting in again.items():
            resending = asyncio.create_task(self.decide(waiting, wanted))
            self._resending.add(resending)
            resending.add_done_callback(self._resending.discard)

    async def switch_to(self, operator_list: Blocklist) -> None:
        """Has the list compiled before any call names it, so that running requests do not wait for that."""
        with suppress(Exception):  # If no sampler answers, the first task that needs the list sends it again.
            await self._sample(Call([], operator_list.digest, (operator_list,)))
        if any(running.scorer for running in self._tasks.by_scheduled.values()):
            await self._make_mask(operator_list, ())
        self.operator_list = operator_list

    async def local_mask(self, blocklists: Sequence[Blocklist]) -> Mask:
        """A mask in this process, for scoring a prompt, whose logits are too many to send."""
        return await self._make_mask(self.operator_list, blocklists)

    def _end_without_tokens(self, running: RunningTask) -> None:
        state = running.task.state._replace(rows=(), operator_digest=self.operator_list.digest)
        deltas = [Delta(choice, (), "", "length") for choice in range(running.task.spec.options.n)]
        self._tasks.apply(running, Decision(state, deltas, []))

    async def _ask(self, ready: Ready, resend: Resend | None) -> list[Outcome]:
        known = (self.operator_list, *(blocklist for running in ready for blocklist in running.blocklists))
        lists = {each.digest: each for each in known if resend and each.digest in resend.digests}
        began = time.monotonic()
        try:
            tasks = [self._steps(running, logits, is_whole=resend is not None) for running, logits in ready.items()]
            for running in ready:
                running.outbox.use_idle_core()
            return await self._sample(Call(tasks, self.operator_list.digest, tuple(lists.values())))
        except Exception as error:
            logger.error("No sampler answered (%s)", type(error).__name__)
            return [Failed("no sampler replica answered")] * len(ready)
        finally:
            self.seconds_waited += time.monotonic() - began

    def _steps(self, running: RunningTask, logits: Scores, is_whole: bool) -> TaskSteps:
        _, spec, state = running.task
        rows = [row if is_whole or not self._shorten else self._shorten(row, spec.options) for row in logits]
        return TaskSteps(spec, state, [Step(rows)])
