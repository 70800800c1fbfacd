"""Follows one job to its end. When its replica dies or hangs, it goes on elsewhere from what was delivered."""

import asyncio
import time
from collections.abc import AsyncGenerator, AsyncIterator, Awaitable, Callable, Iterable
from contextlib import aclosing, asynccontextmanager
from dataclasses import dataclass, field, replace
from typing import Protocol

from decoding.rules.rule import Hit
from decoding.state import Delta
from deployments.cluster.condition import Condition
from deployments.messages import HEARTBEAT_SECONDS, Accepted, Declined, Failed, Item, Job, Progress, Refused
from deployments.tokenizer.auditor import Auditor
from deployments.tokenizer.errors import ApiError
from deployments.tokenizer.retries import Declines, Losses, queue_full, unavailable
from deployments.tokenizer.transcript import Transcript

LONGEST_SILENCE_SECONDS = 8 * HEARTBEAT_SECONDS
RETRY_SECONDS = 0.25
OUTAGE_CHECK_SECONDS = 1.0
CLOCK_SLACK_SECONDS = 0.01  # An event loop's timer can fire a little early.
QUEUE_FULL = Declined("the queue was full", is_full=True)
"""Ray's queue for the whole deployment is full, so unlike one replica's refusal it is not worth another try."""


class Observer(Protocol):
    def first_token(self, seconds: float) -> None: ...
    def later_tokens(self, seconds_each: float) -> None: ...
    def hit(self, hit: Hit, tenant: str | None) -> None: ...
    def unauthorized(self) -> None: ...
    def resumed(self) -> None: ...
    def ended(self, transcript: Transcript, outcome: str) -> None: ...


Deltas = list[tuple[int, Delta]]


@dataclass(frozen=True)
class Relay:
    # Gives a lost replica as a `Failed` item, and a full queue as `QUEUE_FULL`.
    generate: Callable[[Job], AsyncGenerator[Item]]
    observer: Observer
    timeout: float
    auditor: Auditor
    condition: Callable[[], Awaitable[Condition]]
    _trials: asyncio.Lock = field(default_factory=asyncio.Lock)

    async def follow(self, transcript: Transcript) -> AsyncGenerator[Deltas]:
        """Fills the transcript. The first item is empty and says that the job was accepted. Raises `ApiError`."""
        last, tokens, outcome = time.monotonic(), 0, "cancelled"
        self._note(transcript, (each.hit for each in transcript.screened.hits))
        try:
            async with aclosing(self._across_replicas(transcript, last + self.timeout)) as stream:
                async for deltas in stream:
                    if deltas and transcript.job.stream:
                        now, new = time.monotonic(), max(len(delta.tokens) for _, delta in deltas) or 1
                        if tokens:
                            self.observer.later_tokens((now - last) / new)
                        else:
                            self.observer.first_token(now - last)
                        last, tokens = now, tokens + new
                    self._note(transcript, (hit for _, delta in deltas for hit in delta.hits))
                    yield deltas
            is_stopped = any(choice.finish_reason == "content_filter" for choice in transcript.choices.values())
            outcome = "stopped" if is_stopped else "finished"
        except ApiError as error:
            outcome = error.code or "failed"
            raise
        finally:
            self.observer.ended(transcript, outcome)
            if self.auditor.waits:
                await asyncio.shield(asyncio.to_thread(self.auditor.finish, transcript))

    def _note(self, transcript: Transcript, hits: Iterable[Hit]) -> None:
        for hit in hits:
            if not hit.is_repeated:
                self.observer.hit(hit, transcript.job.tenant)
            self.auditor.note(transcript, hit)

    async def _across_replicas(self, transcript: Transcript, deadline: float) -> AsyncGenerator[Deltas]:
        losses, declines, is_new, weights = Losses(self._trials), Declines(), True, ""
        if stopped := transcript.end_stopped_tasks():
            is_new = False
            yield []
            yield stopped
        try:
            while transcript.job.tasks:
                async with aclosing(self._on_one_replica(transcript.job, deadline, losses, declines)) as items:
                    async for item in items:
                        match item:
                            case Accepted():
                                transcript.job = replace(
                                    transcript.job.shortened(item.most_tokens), seen_list=item.stamp
                                )
                                declines, weights = Declines(), item.weights
                                if is_new:
                                    is_new = False
                                    yield []
                            case Progress():
                                if item.updates:
                                    losses.record_step()
                                if deltas := _record(transcript, item, weights):
                                    yield deltas
                            case Refused():
                                raise ApiError(400, f"{item.param}: {item.message}", item.param, item.code)
                            case Declined() if item is QUEUE_FULL and is_new:
                                raise queue_full()
                            case Declined():
                                losses.end_turn()
                                declines.record(item, await self.condition(), is_new)
                                await asyncio.sleep(RETRY_SECONDS / 5 if is_new and item.is_full else RETRY_SECONDS)
                            case Failed() if transcript.job.tasks:
                                losses.record_loss(item)
                                transcript.job = replace(transcript.job, is_suspect=True)
                                self.observer.resumed()
        finally:
            losses.end_turn()

    async def _on_one_replica(
        self, job: Job, deadline: float, losses: Losses, declines: Declines
    ) -> AsyncGenerator[Item]:
        try:
            async with self._waiting(deadline):
                await losses.wait_for_turn()
            async with aclosing(self.generate(job)) as items:
                async with self._waiting(deadline):
                    item = await anext(items, None)
                while item is not None:
                    yield item
                    if (left := deadline - time.monotonic()) <= 0:
                        raise TimeoutError
                    async with asyncio.timeout(min(left, LONGEST_SILENCE_SECONDS)):
                        item = await anext(items, None)
        except TimeoutError:
            if time.monotonic() < deadline - CLOCK_SLACK_SECONDS:
                yield Failed("the model replica stopped answering", may_resume=True)
                return
            cause = declines.last or (await self.condition()).outage
            because = f" ({cause})" if cause else ""
            message = f"the request passed the server's limit of {self.timeout:g} s{because}"
            raise ApiError(503, message, code="timeout") from None

    @asynccontextmanager
    async def _waiting(self, deadline: float) -> AsyncIterator[None]:
        """A wait for a replica ends at the deadline, or as soon as it is known that no replica can start."""
        outage = None

        async def watch(limit: asyncio.Timeout) -> None:
            nonlocal outage
            while not outage:
                await asyncio.sleep(OUTAGE_CHECK_SECONDS)
                outage = (await self.condition()).outage
            if not limit.expired():
                limit.reschedule(0)

        if (left := deadline - time.monotonic()) <= 0:
            raise TimeoutError
        try:
            async with asyncio.timeout(left) as limit:
                watching = asyncio.create_task(watch(limit))
                try:
                    yield
                finally:
                    watching.cancel()
        except TimeoutError:
            if outage:
                raise unavailable(outage) from None
            raise


def _record(transcript: Transcript, progress: Progress, weights: str) -> Deltas:
    if progress.stamp:
        transcript.job = replace(transcript.job, seen_list=progress.stamp)
    if progress.updates and transcript.job.weights is None:
        transcript.job = replace(transcript.job, weights=weights)
    return transcript.record(progress.updates)
