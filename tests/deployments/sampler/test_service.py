import asyncio

import pytest

from decoding.rules.blocklist import EMPTY_BLOCKLIST, Blocklist
from decoding.rules.rule import REQUEST, Rule
from decoding.spec import Options, TaskSpec
from decoding.state import Move, State
from decoding.steering.lexicon import Lexicon
from deployments.messages import Call, Failed, Resend, Step, TaskSteps
from deployments.sampler import service
from deployments.sampler.service import SamplerService
from tests.scripted import END, SPELLINGS, id_of, only

CAT, DOG, MOON = id_of(" cat"), id_of(" dog"), id_of(" moon")
OPTIONS = Options(max_tokens=9, temperature=0)
LOGITS = only({CAT: 3, DOG: 2, MOON: 1})


def ask(steps, own=(), sent=None, state=None):
    rules = [Rule(REQUEST, blocklist.reference, "mask") for blocklist in own]
    task = TaskSteps(TaskSpec(OPTIONS), state or State.start(OPTIONS), steps, rules)
    call = Call([task], EMPTY_BLOCKLIST.digest, (), tuple(own if sent is None else sent))
    (outcome,) = asyncio.run(SamplerService(Lexicon(SPELLINGS, [END]))(call))
    return outcome


def text_of(decision):
    return "".join(delta.text for delta in decision.deltas)


def test_a_task_may_have_any_number_of_lists():
    lists = [Blocklist.of(["cat"]), Blocklist.of(["river"]), Blocklist.of([], [DOG])]
    assert ask([Step([LOGITS])], lists).moves == [Move(0, 0, MOON)]
    assert ask([Step([LOGITS])], lists, sent=lists[1:2]) == Resend((lists[0].digest, lists[2].digest))


@pytest.mark.parametrize(("assumed", "decided"), [([CAT, CAT], 3), ([CAT, DOG], 2), ([DOG, CAT], 1)])
def test_several_steps_are_decided_up_to_the_first_wrong_guess(assumed, decided):
    together = ask([*(Step([LOGITS], token) for token in assumed), Step([LOGITS])])
    one_by_one = ask([Step([LOGITS])])
    for _ in range(decided - 1):
        one_by_one = ask([Step([LOGITS])], state=one_by_one.state)
    assert text_of(together) == " cat" * decided
    assert (together.state, together.moves) == (one_by_one.state, one_by_one.moves)


def test_a_task_whose_own_list_is_slow_gets_one_step_in_a_call(monkeypatch):
    monkeypatch.setattr(service, "SLOW_DECISION_SECONDS", -1)
    steps, own = [Step([LOGITS], CAT)] * 4, [Blocklist.of(["river"])]
    state = ask(steps[:1]).state
    assert ask(steps, state=state).moves == [Move(0, 4, CAT)]
    assert ask(steps, own, state=state).moves == [Move(0, 1, CAT)]


def test_a_fault_in_a_decision_fails_its_task():
    assert ask([Step([LOGITS[:0]])]) == Failed("the sampler failed on this request; the server's log has the cause")
