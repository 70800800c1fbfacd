"""One prompt of a job. Its choices are followed apart, and reported as one state, so that any replica can resume it."""

import asyncio
from functools import partial

from decoding.matching.budget import TooCostlyError, budget, check_budget
from decoding.matching.patterns import SlowPatternError
from decoding.sampling.shortlist import Shortlist
from decoding.state import Decision, State
from decoding.steering.alternatives import PromptScore, PromptScorer
from deployments.messages import Failed, Job, Update
from deployments.model.engine.loop import COSTLY_SCORING, MOST_SCORING_SECONDS, SLOW_PATTERN
from deployments.model.engine.tasks import log_fault
from deployments.model.outbox import Outbox
from deployments.observations import shortlist_of
from deployments.upstream.decisions import FAULT, Decisions
from deployments.upstream.follower import Follower
from deployments.upstream.line import Access, EndedError, together
from deployments.upstream.pool import Party, Pool
from deployments.upstream.protocol import EngineError, Request

SCORED_AT_ONCE = 256


class FollowedTask:
    def __init__(
        self,
        index: int,
        job: Job,
        outbox: Outbox,
        party: Party,
        pool: Pool,
        decisions: Decisions,
        may_show_cached: bool,
    ) -> None:
        self._index, self._job, self._outbox, self._decisions = index, job, outbox, decisions
        self._task = task = job.tasks[index]
        self._party, self._may_show_cached = party, may_show_cached
        self._cached_tokens: int | None = None
        self._scores: list[PromptScore] | None = None
        options, states = task.spec.options, [task.state]
        if options.num_beams == 1 and options.max_tokens:
            states = [task.state._replace(rows=(row,)) for row in task.state.rows]
        self.followers = [
            Follower(task._replace(state=state), job, pool, party, self._note_cached, decisions.hurry)
            for state in states
        ]

    async def run(self) -> None:
        try:
            if self._job.scores_prompts and not self._task.state.operator_digest:
                self._scores = await self._score(self.followers[0])
            await together(map(self._follow, self.followers))
        except EndedError as ended:
            self._outbox.fail(ended.item)
        except Exception as error:
            log_fault("A request", error)
            self._outbox.fail(FAULT)
        finally:
            for follower in self.followers:
                follower.line.close()

    async def _follow(self, follower: Follower) -> None:
        await follower.follow(partial(self._decisions.decide, self._report))
        follower.line.close()

    def _report(self, follower: Follower, decision: Decision) -> None:
        if decision.state == follower.task.state:
            return
        follower.task, self._party.has_begun = follower.task._replace(state=decision.state), True
        update = Update(self._index, decision.deltas, self._joined(decision.state), self._cached_tokens, self._scores)
        self._outbox.put(update, 1, is_paced=True)
        self._scores = None

    def _joined(self, latest: State) -> State:
        states, before = [follower.task.state for follower in self.followers], self._task.state
        if len(states) == 1:
            return latest
        rows = tuple(row for state in states for row in state.rows)
        rewinds = before.rewinds + sum(state.rewinds - before.rewinds for state in states)
        # If a choice has not met the latest rules yet, the next replica must check the held tokens of all.
        digests = (state.operator_digest for state in states if state.rows)
        digest = next((each for each in digests if each not in ("", latest.operator_digest)), latest.operator_digest)
        return latest._replace(rows=rows, rewinds=rewinds, operator_digest=digest)

    def _note_cached(self, tokens: int) -> None:
        if self._may_show_cached and self._cached_tokens is None:
            self._cached_tokens = tokens

    async def _score(self, follower: Follower) -> list[PromptScore]:
        prompt, line, rows = self._task.prompt, follower.line, list[Shortlist]()

        async def ask(engine: Access) -> None:
            with engine.server.connection.reading():
                listed = await engine.adapter.score(Request(prompt, tenant=self._job.tenant))
                if not all(token in each for token, each in zip(prompt[1:], listed, strict=True)):
                    raise EngineError(f"the engine at {engine.server.connection.url} did not score the prompt", 502)
            rows.extend(shortlist_of(each, engine.server.vocab_size) for each in listed)

        while len(rows) < len(prompt) - 1:
            await line.start(ask)
            await line.wait_until_idle()
            await line.stop()
        scorer = PromptScorer(prompt, self._task.spec.options.top_logprobs)
        steering = await self._decisions.sampler.local_steering(self._job)

        def read(start: int) -> None:
            with budget(MOST_SCORING_SECONDS if self._job.rules.rules else None):
                for position, row in enumerate(rows[start : start + SCORED_AT_ONCE], start):
                    check_budget()
                    scorer.read(position, [row], steering)

        try:
            for start in range(0, len(rows), SCORED_AT_ONCE):
                await asyncio.to_thread(read, start)
        except TooCostlyError:
            raise EndedError(Failed(COSTLY_SCORING)) from None
        except SlowPatternError:
            raise EndedError(Failed(SLOW_PATTERN)) from None
        return scorer.scores
