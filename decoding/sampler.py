"""Decides a step for a whole batch. It keeps only compiled lists, so any sampler can answer any call."""

import asyncio
import logging
import time
from collections.abc import Mapping, Sequence
from concurrent.futures import ThreadPoolExecutor
from typing import NamedTuple

from cachetools import LRUCache, TTLCache

from decoding.arrays import Scores
from decoding.blocklist import EMPTY_BLOCKLIST, Blocklist
from decoding.compiled import CompiledList
from decoding.lexicon import Lexicon
from decoding.logprobs import Distribution
from decoding.mask import Mask
from decoding.nucleus import LogitsError
from decoding.request import Request
from decoding.shortlist import Shortlist, is_enough
from decoding.state import Decision, State
from decoding.step import step

logger = logging.getLogger("ray.serve")

REQUEST_LISTS_BYTES = 128 * 2**20
OPERATOR_LISTS_KEPT = 2  # Model replicas do not all switch at the same moment.
SLOW_DECISION_SECONDS = 0.05


class Task(NamedTuple):
    request: Request
    state: State
    rows: int  # of the call's logits


Rows = Sequence[Scores | Shortlist]


class Call(NamedTuple):
    logits: Rows
    tasks: list[Task]
    operator_digest: str
    lists: tuple[Blocklist, ...] = ()  # sent only after a miss


class Missing(NamedTuple):
    """Ask again for this task alone, with these lists: this sampler lacks them, or they would hold the batch up."""

    digests: tuple[str, ...]


class TooShort(NamedTuple):
    """Ask again with the whole of the task's logits."""


class Failure(NamedTuple):
    message: str


Outcome = Decision | Missing | TooShort | Failure


class Sampler:
    def __init__(self, lexicon: Lexicon) -> None:
        self.lexicon = lexicon
        self._empty = CompiledList(EMPTY_BLOCKLIST, lexicon)
        # Apart, so that no number of requests' lists can push out the operator's.
        self._operator_lists: LRUCache[str, CompiledList] = LRUCache(OPERATOR_LISTS_KEPT)
        self._request_lists: LRUCache[str, CompiledList] = LRUCache(
            REQUEST_LISTS_BYTES, lambda compiled: min(compiled.approximate_bytes, REQUEST_LISTS_BYTES)
        )
        self._compiling: dict[str, asyncio.Future[CompiledList]] = {}
        self._slow_lists: TTLCache[str, bool] = TTLCache(1024, ttl=5)
        # One thread for all that requests' own lists cost, so that they take at most a share of the batch's time.
        self._side_thread = ThreadPoolExecutor(1, "request-lists")

    async def __call__(self, call: Call) -> list[Outcome]:
        # Held here, so that the caches cannot drop a list between its compile and its use.
        sent = {
            blocklist.digest: await self.compile(blocklist, is_operators=blocklist.digest == call.operator_digest)
            for blocklist in call.lists
        }
        outcomes, first = [], 0
        for task in call.tasks:
            outcomes.append(
                await self._answer(task, call.logits[first : first + task.rows], call.operator_digest, sent)
            )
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
                thread, loop = None if is_operators else self._side_thread, asyncio.get_running_loop()
                self._compiling[digest] = loop.run_in_executor(thread, CompiledList, blocklist, self.lexicon)
                self._compiling[digest].add_done_callback(lambda _: self._compiling.pop(digest))
            compiled = await asyncio.shield(self._compiling[digest])
        if blocklist:
            (self._operator_lists if is_operators else self._request_lists)[digest] = compiled
        return compiled

    async def _answer(self, task: Task, logits: Rows, operators: str, sent: Mapping[str, CompiledList]) -> Outcome:
        own = task.request.blocklist_digest
        lists = {digest: sent.get(digest) or self._find(digest) for digest in (operators, own)}
        if own in self._slow_lists and own not in sent:
            lists[own] = None
        if None in lists.values():
            return Missing(tuple(digest for digest, compiled in lists.items() if compiled is None))
        work = (task, logits, Mask(self.lexicon, list(filter(None, lists.values())), task.request.lead), operators)
        is_own = own not in (operators, EMPTY_BLOCKLIST.digest)
        if is_own and own in sent:
            outcome, seconds = await asyncio.get_running_loop().run_in_executor(self._side_thread, _decide, *work)
        else:
            outcome, seconds = _decide(*work)
        if is_own and seconds > SLOW_DECISION_SECONDS:
            self._slow_lists[own] = True
        return outcome

    def _find(self, digest: str) -> CompiledList | None:
        if digest == EMPTY_BLOCKLIST.digest:
            return self._empty
        return self._operator_lists.get(digest) or self._request_lists.get(digest)


def _decide(task: Task, logits: Rows, mask: Mask, operator_digest: str) -> tuple[Outcome, float]:
    """With the processor time that it took."""
    began = time.thread_time()
    outcome: Outcome
    try:
        outcome = _step_if_enough(task, logits, mask, operator_digest)
    except LogitsError as error:
        outcome = Failure(f"the model failed on this request: {error}")
    except Exception:  # One request's fault must not end its batch.
        logger.exception("The sampler failed on a request")
        outcome = Failure("the sampler failed on this request; the server's log has the cause")
    return outcome, time.thread_time() - began


def _step_if_enough(task: Task, logits: Rows, mask: Mask, operator_digest: str) -> Decision | TooShort:
    # At the first step, the choices are alike and share one row of logits.
    for given, row in zip(logits, task.state.rows, strict=False):
        if isinstance(given, Shortlist) and not is_enough(given, row, task.request, mask):
            return TooShort()
    size = len(mask.lexicon.token_bytes)
    models = [given.distribution(size) if isinstance(given, Shortlist) else Distribution(given) for given in logits]
    return step(models, task.request, task.state, mask, operator_digest)
