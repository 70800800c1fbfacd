"""Decides a step for a whole batch. It keeps only compiled lists, so any sampler can answer any call."""

import asyncio
import logging
import time
from collections.abc import Mapping, Sequence
from concurrent.futures import ThreadPoolExecutor

from cachetools import LRUCache, TTLCache

from decoding.blocklist import EMPTY_BLOCKLIST, Blocklist
from decoding.logprobs import Distribution
from decoding.mask import Mask
from decoding.matching.compiled import CompiledList
from decoding.matching.lexicon import Lexicon
from decoding.nucleus import LogitsError
from decoding.shortlist import Shortlist, is_enough
from decoding.state import Decision, Delta, Move
from decoding.step import step
from deployments.messages import Call, Failed, Outcome, Resend, TaskSteps

logger = logging.getLogger("ray.serve")

REQUEST_LISTS_BYTES = 128 * 2**20
OPERATOR_LISTS_KEPT = 2  # Model replicas do not all switch at the same moment.
SLOW_DECISION_SECONDS = 0.05


class SamplerService:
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
        return [await self._answer(task, call.operator_digest, sent) for task in call.tasks]

    async def mask(self, operators: Blocklist, requests: Sequence[Blocklist]) -> Mask:
        own = [await self.compile(blocklist, is_operators=False) for blocklist in requests]
        return Mask(self.lexicon, [await self.compile(operators, is_operators=True), *own])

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

    async def _answer(self, task: TaskSteps, operators: str, sent: Mapping[str, CompiledList]) -> Outcome:
        own = [digest for digest in task.spec.list_digests if digest != operators]
        lists = {digest: sent.get(digest) or self._find(digest) for digest in (operators, *own)}
        # A slow list is treated as missing, so that its task comes back in a call that the batch does not wait for.
        lists |= {digest: None for digest in own if digest in self._slow_lists and digest not in sent}
        if None in lists.values():
            return Resend(tuple(digest for digest, compiled in lists.items() if compiled is None))
        work = (task, Mask(self.lexicon, list(filter(None, lists.values())), task.spec.lead), operators)
        if any(digest in sent for digest in own):
            outcome, seconds = await asyncio.get_running_loop().run_in_executor(self._side_thread, _decide, *work)
        else:
            outcome, seconds = _decide(*work)
        if seconds > SLOW_DECISION_SECONDS:
            self._slow_lists.update(dict.fromkeys(own, True))
        return outcome

    def _find(self, digest: str) -> CompiledList | None:
        if digest == EMPTY_BLOCKLIST.digest:
            return self._empty
        return self._operator_lists.get(digest) or self._request_lists.get(digest)


def _decide(task: TaskSteps, mask: Mask, operator_digest: str) -> tuple[Outcome, float]:
    """Returns the outcome and the processor time that it took."""
    began = time.thread_time()
    outcome: Outcome
    try:
        outcome = _decide_steps(task, mask, operator_digest)
    except LogitsError as error:
        outcome = Failed(f"the model failed on this request: {error}")
    except Exception:  # One request's fault must not end its batch.
        logger.exception("The sampler failed on a request")
        outcome = Failed("the sampler failed on this request; the server's log has the cause")
    return outcome, time.thread_time() - began


def _decide_steps(task: TaskSteps, mask: Mask, operator_digest: str) -> Decision | Resend:
    """Returns the deltas of every step that it decided, with the state and the moves of the last."""
    state, size = task.state, len(mask.lexicon.token_bytes)
    deltas: list[Delta] = []
    moves: list[Move] | None = None
    for logits, assumed_token in task.steps:
        # At the first step, the choices are alike and share one row of logits.
        rows = zip(logits, state.rows, strict=False)
        if any(isinstance(given, Shortlist) and not is_enough(given, row, task.spec, mask) for given, row in rows):
            break
        models = [given.distribution(size) if isinstance(given, Shortlist) else Distribution(given) for given in logits]
        state, new_deltas, moves = step(models, task.spec, state, mask, operator_digest)
        deltas += new_deltas
        if assumed_token is None or [move.token for move in moves] != [assumed_token]:
            break
    return Resend() if moves is None else Decision(state, deltas, moves)
