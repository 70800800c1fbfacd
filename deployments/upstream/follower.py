"""Follows one choice, or one beam search: gets what the sampler wants from an engine, and keeps it while it matters."""

import zlib
from collections.abc import Awaitable, Callable
from contextlib import aclosing
from functools import partial

from decoding.sampling.nucleus import key_of
from decoding.state import Row
from decoding.steering.alternatives import PromptScorer
from deployments.messages import Job, Refused, Task
from deployments.observations import (
    GREEDY,
    Among,
    Draw,
    Likeliest,
    Observed,
    Position,
    Sampling,
    Stream,
    Tokens,
    Wanted,
)
from deployments.upstream.line import Access, EndedError, Line, together
from deployments.upstream.masked import draw_among
from deployments.upstream.pool import Party, Pool, Seat
from deployments.upstream.protocol import EngineError, Request, Seen

STEADY_TOKENS = 8
"""After a stream that went fewer tokens than this, the next is kept short, since it may well be refused too."""

MOST_UNDECIDED, UNDECIDED_WHILE_STEERED = 12, 3
"""So many streamed tokens go to the sampler without further wait. The second is for a reply that is being steered."""


class Follower:
    scorer: PromptScorer | None = None  # A prompt is scored before any follower is decided.

    def __init__(
        self,
        task: Task,
        job: Job,
        pool: Pool,
        party: Party,
        on_cached: Callable[[int], object],
        hurry: Callable[["Follower", bool], object],
    ) -> None:
        self.task, self.job, self._on_cached, self._hurry = task, job, on_cached, hurry
        blocks, rows = pool.blocks_of(job.cache, task.prompt), task.spec.options.num_beams
        seat = Seat(party, rows, blocks, lambda: self.line.interrupt())
        self.line: Line = Line(pool, seat, self._note_cached, partial(hurry, self, False))
        self._prompt_hash = zlib.crc32(repr(task.prompt).encode())
        self._positions: dict[Tokens, Position] = {}
        self._shown: dict[Tokens, Position] = {}  # as the sampler last saw them
        self._pieces_of_work = self._undecided = 0
        self._has_looked = self._is_steered_often = False
        # Of the last stream.
        self._stream: Stream | None = None
        self._open_request: Request | None = None
        self._streamed: list[Tokens] = []
        self._head: Tokens | None = None  # the position that it is working on

    async def follow(self, decide: Callable[["Follower", bool], Awaitable[tuple[Wanted, ...]]]) -> None:
        """`decide` returns once the sampler has. It is told whether the engine waits for that."""
        wanted = await decide(self, True)
        while self.task.state.rows:
            self._forget()
            if wanted and all(self._positions.get(each.after) is self._shown.get(each.after) for each in wanted):
                await self._obtain(wanted)
            has_begun = bool(self.task.state.operator_digest)
            wanted = await decide(self, not (wanted and has_begun and self.line.is_working))

    def observed(self, most_steps: int) -> Observed:
        self._shown, shared = dict(self._positions), min(row.committed for row in self.task.state.rows)
        self._undecided = 0
        return Observed(shared, {after[shared:]: each for after, each in self._shown.items()}, most_steps)

    async def _obtain(self, wanted: tuple[Wanted, ...]) -> None:
        """Returns as soon as a stream has news, or once any other work has ended."""
        line = self.line
        if not self._is_coming(wanted[0]):
            if self._may_wait(wanted[0]):
                await line.wait_until_idle()
            await line.stop()
            self._drop_the_rest_of_the_stream()
            await line.start(partial(self._fetch, wanted))
        line.news.clear()
        await line.news.wait()

    def _is_coming(self, wanted: Wanted) -> bool:
        if not (self._stream and self.line.is_working and wanted.after == self._head):
            return False
        if isinstance(wanted, Stream):
            return wanted.sampling == self._stream.sampling
        return isinstance(wanted, Likeliest) and self._stream.with_logprobs

    def _may_wait(self, wanted: Wanted) -> bool:
        """An engine rounds differently when it reads a reply again, so a greedy stream is kept whole if it can be."""
        options = self.task.spec.options
        is_unhurried = options.is_greedy and not (self.job.stream or options.stop or self._has_looked)
        return isinstance(wanted, Likeliest) and wanted.may_wait and is_unhurried

    def _drop_the_rest_of_the_stream(self) -> None:
        """How far a stream got before it was closed is a matter of timing, on which a seed's text must not depend."""
        if self._stream and self._stream.sampling.temperature:
            reached = _reached(self.task.state.rows[0])
            for after in self._streamed:
                if len(after) > reached:
                    self._positions.pop(after, None)
        self._streamed, self._head = [], None

    def _forget(self) -> None:
        """Keeps the positions to which a row may go back, and those to which a single row may go on."""
        rows, is_single = self.task.state.rows, self.task.spec.options.num_beams == 1

        def matters(after: Tokens, row: Row) -> bool:
            reached = _reached(row)
            if len(after) >= (row.committed if is_single else reached) and row.ids[: len(after)] == after:
                return True
            return (is_single or bool(row.probing)) and after[:reached] == row.ids[:reached]

        for after in [after for after in self._positions if not any(matters(after, row) for row in rows)]:
            del self._positions[after]
        self._streamed = [after for after in self._streamed if after in self._positions]

    async def _fetch(self, wanted: tuple[Wanted, ...], engine: Access) -> None:
        self._pieces_of_work += 1
        if self._open_request:
            await engine.adapter.wait_until_closed(self._open_request)
            self._open_request = None
        if isinstance(wanted[0], Stream):
            await self._write_on(wanted[0], engine)
        else:
            self._has_looked = True
            await together(self._look(each, engine) for each in wanted if not isinstance(each, Stream))

    async def _write_on(self, stream: Stream, engine: Access) -> None:
        gained = max(len(stream.after) - len(self._stream.after), 1) if self._stream else STEADY_TOKENS
        most = stream.most_tokens if gained >= STEADY_TOKENS else min(stream.most_tokens, 2 * gained)
        # Log-probabilities slow every token down, so they come unasked only while the reply needs them often.
        self._is_steered_often = self._has_looked and gained < STEADY_TOKENS
        self._stream = stream = stream._replace(with_logprobs=stream.with_logprobs or self._is_steered_often)
        request = self._request(stream.after)._replace(
            sampling=stream.sampling, most_tokens=most, with_logprobs=stream.with_logprobs, banned=stream.banned
        )
        try:
            await self._read(request, engine)
        except EngineError as error:
            if request.reply or not error.is_a_refusal:
                raise
            # The request held nothing but what the client sent, so the client may read the engine's answer.
            param = next(
                (name for name in Sampling._fields if name in error.detail and getattr(request.sampling, name)),
                "prompt",
            )
            raise EndedError(Refused(param, f"the engine refused the request: {error.detail or error}")) from None

    async def _read(self, request: Request, engine: Access) -> None:
        self._open_request, self._head = request, request.reply
        async with aclosing(engine.generate(request)) as stream:
            async for seen in stream:
                self._record(self._head, request, seen)
                self._streamed.append(self._head)
                self.line.news.set()
                self._undecided += 1
                if self._undecided >= (UNDECIDED_WHILE_STEERED if self._is_steered_often else MOST_UNDECIDED):
                    self._hurry(self, not self._is_steered_often)
                self._head += () if seen.token is None else (seen.token,)
        self._open_request = None

    async def _look(self, wanted: Likeliest | Among, engine: Access) -> None:
        after, request = wanted.after, self._request(wanted.after)
        if isinstance(wanted, Among):
            request = request._replace(sampling=wanted.sampling)
            self._positions[after] = await draw_among(engine, request, wanted, self._positions.get(after, Position()))
        elif wanted.positions == 1:
            request = request._replace(most_tokens=0)
            self._record(after, request, await engine.one(request))
        else:
            most = min(wanted.positions, max(self.task.spec.options.longest - len(after), 1))
            async with aclosing(engine.generate(request._replace(most_tokens=most))) as stream:
                async for seen in stream:
                    self._record(after, request, seen)
                    after += () if seen.token is None else (seen.token,)
        self.line.made_progress()

    def _record(self, after: Tokens, request: Request, seen: Seen) -> None:
        draws, logprobs, is_final = self._positions.get(after, Position())
        draws += () if seen.token is None else (Draw(request.sampling, seen.token),)
        is_final |= seen.token is None and request.most_tokens > 0
        self._positions[after] = Position(draws, seen.logprobs | logprobs, is_final)
        self.line.made_progress()

    def _request(self, after: Tokens) -> Request:
        """With one seed for all of a reply's requests, each would repeat the draws of the first."""
        row, draws = self.task.state.rows[0], self._positions.get(after, Position()).draws
        attempt = row.rewinds + sum(each.sampling != GREEDY for each in draws)
        seed = (key_of(self.task.spec.options.seed, row.choice, len(after), attempt) ^ self._prompt_hash) % 2**31
        return Request(self.task.prompt, after, seed=seed, tenant=self.job.tenant)

    def _note_cached(self, tokens: int) -> None:
        if self._pieces_of_work == 1:
            self._on_cached(tokens)


def _reached(row: Row) -> int:
    """The length of the row without any probe."""
    return row.probing.position if row.probing else len(row.ids)
