"""Follows one job to its end. When its replica dies or hangs, it goes on elsewhere from what was delivered."""

import asyncio
import time
from collections.abc import AsyncGenerator, Callable
from contextlib import aclosing
from dataclasses import dataclass, replace
from typing import Protocol

from decoding.rules import Hit
from decoding.state import Delta
from deployments.messages import HEARTBEAT_SECONDS, Accepted, Declined, Failed, Item, Job, Progress, Refused
from deployments.tokenizer.audit import AuditLog
from deployments.tokenizer.errors import ApiError, bad_field
from deployments.tokenizer.transcript import Transcript

MOST_RESUMES = 2
"""So that a request that kills replicas does not kill them all."""

LONGEST_SILENCE_SECONDS = 8 * HEARTBEAT_SECONDS
RETRY_SECONDS = 0.25


class QueueFullError(Exception):
    """The model's replicas and its queue are full."""


class Observer(Protocol):
    def first_token(self, seconds: float) -> None: ...
    def later_tokens(self, seconds_each: float) -> None: ...
    def hit(self, hit: Hit) -> None: ...
    def resumed(self) -> None: ...
    def ended(self, transcript: Transcript, outcome: str) -> None: ...


Deltas = list[tuple[int, Delta]]


@dataclass(frozen=True)
class Relay:
    # Gives a lost replica as a `Failed` item, and raises `QueueFullError`.
    generate: Callable[[Job], AsyncGenerator[Item]]
    observer: Observer
    timeout: float
    audit: AuditLog

    async def follow(self, transcript: Transcript) -> AsyncGenerator[Deltas]:
        """Fills the transcript. The first item is empty and says that the job was accepted. Raises `ApiError`."""
        last, tokens, outcome = time.monotonic(), 0, "cancelled"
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
                    for hit in (hit for _, delta in deltas for hit in delta.hits):
                        self.observer.hit(hit)
                        self.audit.write(transcript, hit)
                    yield deltas
            outcome = "finished"
        except ApiError as error:
            outcome = error.code or "failed"
            raise
        finally:
            self.observer.ended(transcript, outcome)

    async def _across_replicas(self, transcript: Transcript, deadline: float) -> AsyncGenerator[Deltas]:
        resumes, is_accepted, obstacle = 0, False, ""
        while transcript.job.tasks:
            async with aclosing(self._on_one_replica(transcript.job, deadline, obstacle)) as items:
                async for item in items:
                    match item:
                        case Accepted():
                            transcript.job = replace(transcript.job.shortened(item.most_tokens), seen_list=item.stamp)
                            obstacle = ""
                            if not is_accepted:
                                is_accepted = True
                                yield []
                        case Progress():
                            if item.stamp:
                                transcript.job = replace(transcript.job, seen_list=item.stamp)
                            if deltas := transcript.record(item.updates):
                                yield deltas
                        case Refused():
                            raise bad_field(item.param, item.message)
                        case QueueFullError() if not is_accepted:
                            raise ApiError(429, "the server's queue is full; try again shortly", code="queue_full")
                        case QueueFullError() | Declined():
                            obstacle = item.message if isinstance(item, Declined) else "the queue was full"
                            await asyncio.sleep(RETRY_SECONDS)
                        case Failed() if item.may_resume and resumes < MOST_RESUMES:
                            resumes += 1
                            self.observer.resumed()
                        case Failed() if transcript.job.tasks:
                            tried = f", and the request was tried {resumes + 1} times" if item.may_resume else ""
                            raise ApiError(503, item.message + tried, code="failed")

    async def _on_one_replica(self, job: Job, deadline: float, obstacle: str) -> AsyncGenerator[Item | QueueFullError]:
        patience = self.timeout  # The first item waits its turn in the queue.
        async with aclosing(self.generate(job)) as items:
            while (left := deadline - time.monotonic()) > 0:
                try:
                    async with asyncio.timeout(min(left, patience)):
                        item = await anext(items, None)
                except QueueFullError as full:
                    yield full
                    return
                except TimeoutError:
                    if left <= patience:
                        break
                    yield Failed("the model replica stopped answering", may_resume=True)
                    return
                if item is None:
                    return
                patience = LONGEST_SILENCE_SECONDS
                yield item
        because = f" ({obstacle})" if obstacle else ""
        raise ApiError(503, f"the request passed the server's limit of {self.timeout:g} s{because}", code="timeout")
