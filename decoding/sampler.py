"""Decides a step for a whole batch. It keeps only compiled lists, so any sampler can answer any call."""

import asyncio
import logging
from collections.abc import Mapping
from typing import NamedTuple

from cachetools import LRUCache

from decoding.arrays import Scores
from decoding.blocklist import EMPTY_BLOCKLIST, Blocklist
from decoding.compiled import CompiledList
from decoding.lexicon import Lexicon
from decoding.mask import Mask
from decoding.nucleus import LogitsError
from decoding.request import Request
from decoding.state import Decision, State
from decoding.step import step

logger = logging.getLogger("ray.serve")

REQUEST_LISTS_BYTES = 128 * 2**20
OPERATOR_LISTS_KEPT = 2  # Model replicas do not all switch at the same moment.


class Task(NamedTuple):
    request: Request
    state: State
    rows: int  # of the call's logits


class Call(NamedTuple):
    logits: Scores
    tasks: list[Task]
    operator_digest: str
    lists: tuple[Blocklist, ...] = ()  # sent only after a miss


class Missing(NamedTuple):
    """The task needs lists that this sampler does not have."""

    digests: tuple[str, ...]


class Failure(NamedTuple):
    message: str


Outcome = Decision | Missing | Failure


class Sampler:
    def __init__(self, lexicon: Lexicon) -> None:
        self.lexicon = lexicon
        self._empty = CompiledList(EMPTY_BLOCKLIST, lexicon)
        # Apart, so that no number of requests' lists can push out the operator's.
        self._operator_lists: LRUCache[str, CompiledList] = LRUCache(OPERATOR_LISTS_KEPT)
        self._request_lists: LRUCache[str, CompiledList] = LRUCache(
            REQUEST_LISTS_BYTES, lambda compiled: min(compiled.approximate_bytes, REQUEST_LISTS_BYTES)
        )
        self._compiling: dict[str, asyncio.Task[CompiledList]] = {}

    async def __call__(self, call: Call) -> list[Outcome]:
        # Held here, so that the caches cannot drop a list between its compile and its use.
        sent = {
            blocklist.digest: await self.compile(blocklist, is_operators=blocklist.digest == call.operator_digest)
            for blocklist in call.lists
        }
        outcomes, first = [], 0
        for task in call.tasks:
            outcomes.append(self._decide(task, call.logits[first : first + task.rows], call.operator_digest, sent))
            first += task.rows
        return outcomes

    async def mask(self, operators: Blocklist, requests: Blocklist) -> Mask:
        return Mask(self.lexicon, [await self.compile(operators, True), await self.compile(requests, False)])

    async def compile(self, blocklist: Blocklist, is_operators: bool) -> CompiledList:
        """On a thread, and once however many calls wait for it."""
        digest = blocklist.digest
        compiled = self._find(digest)
        if compiled is None:
            if digest not in self._compiling:
                self._compiling[digest] = asyncio.create_task(asyncio.to_thread(CompiledList, blocklist, self.lexicon))
                self._compiling[digest].add_done_callback(lambda _: self._compiling.pop(digest))
            compiled = await asyncio.shield(self._compiling[digest])
        if blocklist:
            (self._operator_lists if is_operators else self._request_lists)[digest] = compiled
        return compiled

    def _decide(self, task: Task, logits: Scores, operator_digest: str, sent: Mapping[str, CompiledList]) -> Outcome:
        digests = (operator_digest, task.request.blocklist_digest)
        lists = {digest: sent.get(digest) or self._find(digest) for digest in digests}
        if None in lists.values():
            return Missing(tuple(digest for digest, compiled in lists.items() if compiled is None))
        try:
            mask = Mask(self.lexicon, list(filter(None, lists.values())), task.request.lead)
            return step(logits, task.request, task.state, mask, operator_digest)
        except LogitsError as error:
            return Failure(f"the model failed on this request: {error}")
        except Exception:  # One request's fault must not end its batch.
            logger.exception("The sampler failed on a request")
            return Failure("the sampler failed on this request; the server's log has the cause")

    def _find(self, digest: str) -> CompiledList | None:
        if digest == EMPTY_BLOCKLIST.digest:
            return self._empty
        return self._operator_lists.get(digest) or self._request_lists.get(digest)
