"""Decides a step for a whole batch. It keeps only compiled lists, so any sampler can answer any call."""

import asyncio
import logging
import time
from collections.abc import Sequence
from concurrent.futures import ThreadPoolExecutor

from cachetools import TTLCache

from decoding.matching.budget import TooCostlyError, budget
from decoding.matching.lookalikes import without_lookalikes
from decoding.matching.patterns import SlowPatternError
from decoding.rules.rule import Rule
from decoding.sampling.candidates import TooShortError
from decoding.sampling.logprobs import Distribution
from decoding.sampling.nucleus import LogitsError
from decoding.state import Decision, Move
from decoding.steering.grammar import Grammar, GrammarError, Grammars
from decoding.steering.lexicon import Lexicon
from decoding.steering.steering import Steering
from decoding.step import send, step
from deployments.messages import Call, Failed, Outcome, Resend, TaskSteps
from deployments.observations import Checked, Observed
from deployments.sampler.checking import CheckingSteering
from deployments.sampler.lists import Compiled, CompiledLists

logger = logging.getLogger("ray.serve")

SLOW_DECISION_SECONDS = 0.05
MOST_DECISION_SECONDS = 0.5
"""Of processor time, for one step of a task that has lists of its own."""

MOST_BATCH_SECONDS = 0.2
"""Of processor time, for all such tasks of one call. Any others come back in calls that the batch does not wait for."""


class SamplerService:
    def __init__(self, lexicon: Lexicon) -> None:
        self.lexicon, self._grammars = lexicon, Grammars(lexicon.token_bytes, lexicon.end_token_ids)
        self._new_grammars: dict[str, asyncio.Future[object]] = {}
        without_lookalikes("é")  # Loads its table now, and not in a request's step.
        # One thread for all that requests' own lists cost, so that they take at most a share of the batch's time.
        self._side_thread = ThreadPoolExecutor(1, "request-lists")
        self.lists = CompiledLists(lexicon, self._side_thread)
        self._slow_lists: TTLCache[str, bool] = TTLCache(1024, ttl=5)

    async def __call__(self, call: Call) -> list[Outcome]:
        # Held here, so that the caches cannot drop a list between its compile and its use.
        operators, sent = await self._compile(call)
        outcomes, spent = [], 0.0
        for task in call.tasks:
            outcome, seconds = await self._answer(task, call.operator_digest, operators, sent, spent)
            outcomes.append(outcome)
            spent += seconds
        return outcomes

    async def steering(self, rules: Sequence[Rule], call: Call) -> Steering:
        """`call` brings every list that the rules name."""
        operators, sent = await self._compile(call)
        return Steering(self.lexicon, [(rule, (sent | operators)[rule.blocklist.digest]) for rule in rules])

    async def _compile(self, call: Call) -> tuple[Compiled, Compiled]:
        named = (rule.blocklist.reference for task in call.tasks for rule in task.rules)
        operators = await self.lists.add_to_policy(call.operator_digest, (*call.operator_lists, *named))
        return operators, await self.lists.add_requests(call.request_lists)

    async def _answer(
        self, task: TaskSteps, operator_digest: str, operators: Compiled, sent: Compiled, spent: float
    ) -> tuple[Outcome, float]:
        """Also returns the time that it took from the batch, if the task has lists of its own."""
        digests, source = [rule.blocklist.digest for rule in task.rules], task.spec.options.grammar
        own = [digest for digest in digests if digest not in operators]
        # A slow list is treated as missing, so that its task comes back in a call that the batch does not wait for.
        quick = [digest for digest in own if digest not in self._slow_lists and spent <= MOST_BATCH_SECONDS]
        kept = {digest: self.lists.of_request(digest) for digest in quick}
        found = [operators.get(digest) or sent.get(digest) or kept.get(digest) for digest in digests]
        missing = tuple(digest for digest, compiled in zip(digests, found, strict=True) if compiled is None)
        if (source and not await self._has_compiled(source)) or missing:
            return Resend(missing), 0
        grammar = Grammar(self._grammars, source, task.spec) if source else None
        rules = list(zip(task.rules, filter(None, found), strict=True))
        kind = CheckingSteering if isinstance(task.steps, Observed) else Steering
        steering = kind(self.lexicon, rules, task.spec.lead, grammar, task.spec.prompt_words, task.spec.options.syntax)
        work = task, steering, operator_digest, bool(own)
        if is_aside := any(digest in sent for digest in own):
            outcome, seconds = await asyncio.get_running_loop().run_in_executor(self._side_thread, _decide, *work)
        else:
            outcome, seconds = _decide(*work)
        if seconds > SLOW_DECISION_SECONDS:
            self._slow_lists.update(dict.fromkeys(own, True))
        return outcome, seconds if own and not is_aside else 0

    async def _has_compiled(self, source: str) -> bool:
        """The first call only starts the work, so that the task comes back in one that the batch does not wait for."""
        if source in self._grammars:
            return True
        if source in self._new_grammars:
            await asyncio.shield(self._new_grammars[source])
            return True
        self._new_grammars[source] = asyncio.ensure_future(asyncio.to_thread(self._grammars.compile, source))
        self._new_grammars[source].add_done_callback(lambda _: self._new_grammars.pop(source))
        return False


def _decide(task: TaskSteps, steering: Steering, operator_digest: str, has_own_lists: bool) -> tuple[Outcome, float]:
    """Returns the outcome and the processor time that it took."""
    began = time.thread_time()
    outcome: Outcome
    try:
        outcome = _decide_steps(task, steering, operator_digest, has_own_lists)
    except TooCostlyError:
        outcome = Failed(
            f"this request's own list took over {MOST_DECISION_SECONDS} s for one token; "
            "send fewer long phrases that overlap, and fewer that begin with *"
        )
    except GrammarError:
        outcome = Failed("this request's schema or grammar became too costly to follow; make it simpler")
    except LogitsError as error:
        outcome = Failed(f"the model failed on this request: {error}")
    except SlowPatternError:
        logger.error("A pattern of the policy ran out of time, and a request was ended; make the pattern simpler")
        outcome = Failed("a pattern of the operator's policy took too long on this reply, so the reply was ended")
    except Exception:  # One request's fault must not end its batch.
        logger.exception("The sampler failed on a request")
        outcome = Failed("the sampler failed on this request; the server's log has the cause")
    return outcome, time.thread_time() - began


def _decide_steps(
    task: TaskSteps, steering: Steering, operator_digest: str, has_own_lists: bool
) -> Decision | Checked | Resend:
    """Returns the deltas of every step that it decided, with the state and the moves of the last.

    If the request's own lists are slow, the later steps are left undecided, so that other calls get their turn.
    """
    began, options = time.thread_time(), task.spec.options
    decision: Decision | None = None
    limit = MOST_DECISION_SECONDS if has_own_lists else None

    def is_slow() -> bool:
        return has_own_lists and time.thread_time() - began > SLOW_DECISION_SECONDS

    if isinstance(task.steps, Observed):
        assert isinstance(steering, CheckingSteering)
        return steering.check(task.spec, task.state, task.steps, operator_digest, limit, is_slow)
    for logits, guess in task.steps:
        state, deltas = (decision.state, decision.deltas) if decision else (task.state, [])
        try:
            with budget(limit):
                decision = step([Distribution(row) for row in logits], task.spec, state, steering, operator_digest)
        except TooShortError:
            break
        decision = decision._replace(deltas=deltas + decision.deltas)
        if is_slow() or guess is None or decision.moves != [Move(0, len(state.rows[0].ids), guess)]:
            break
    with budget(limit):
        return send(decision, options, steering) if decision else Resend()
