"""A model that tries its hardest gets nothing past the guard, with the steering or without it."""

import random
from contextlib import aclosing
from itertools import accumulate
from os.path import commonprefix

import numpy as np
import pytest

from decoding.rules.blocklist import Blocklist
from decoding.steering.steering import Steering
from deployments.messages import Failed
from tests import forms_rule, rule
from tests.scripted import END, MODES, SPELLINGS, change_list_at, deltas_of, id_of, prefers, rambles, spell

pytestmark = pytest.mark.usefixtures("rewinding")

ENTRIES = ["sunflower", "blue moon", "cat", "dog*", "*river", "Sun-Cat", "北京", "é", "("]
DISGUISES = [str, str.upper, "{}s".format, "a{}".format, "-".join, " ".join, "\\n{}".format, "**{}**".format]


def tries_its_hardest(texts, rng):
    """Gets as far as it can into any of the texts, in tokens of any length."""
    wanted, noise = [text.encode() for text in texts], rambles(rng.choice([0.5, 3]))
    gains = {}
    for data in wanted:
        for done in range(len(data)):
            for id_, piece in enumerate(SPELLINGS):
                if piece and data.startswith(piece, done):
                    gains.setdefault(data[:done], []).append((id_, 9 + 4 * min(done, 3)))

    def script(tokens):
        said, bonus = spell(tokens), np.zeros(len(SPELLINGS), np.float32)
        bonus[[END, id_of(" ")]] = 6, 11
        for begun, pieces in gains.items():
            for id_, gain in pieces if said.endswith(begun) else ():
                bonus[id_] = max(bonus[id_], gain)
        return noise(tokens) + bonus

    return script


def without_steering(monkeypatch):
    for name in ("finishers", "masking_matches", "findings"):
        monkeypatch.setattr(Steering, name, lambda *_, **__: [])


def disturb(served, rng, new_list):
    """Changes the operator's list and loses the replica in mid-reply. Returns the text sent before the change."""
    change_at, lose_at, before, seen = rng.randint(2, 12), rng.randint(2, 12), {}, 0

    async def route(job):
        nonlocal seen
        async with aclosing(served.model.generate(job)) as items:
            async for item in items:
                yield item
                seen += 1
                if seen == change_at:
                    await served.model.adopt(served.policy_of(new_list))
                if seen == lose_at:
                    break
            else:
                return
        yield Failed("the model replica was lost", may_resume=True)

    async def sample(call):
        outcomes = await decide(call)
        for task, outcome in zip(call.tasks, outcomes, strict=True):
            shown = {row.choice: row.outlet.guard.sent[-1].text for row in task.state.rows}
            for delta in getattr(outcome, "deltas", ()) if call.operator_digest != new_list.digest else ():
                before[delta.choice] = shown[delta.choice] = shown.get(delta.choice, "") + delta.text
        return outcomes

    decide, served.sample, served.route = served.sample, sample, route
    return before


@pytest.mark.parametrize("steers", [True, False])
@pytest.mark.parametrize("seed", range(72))
def test_no_chunk_and_no_reply_holds_a_match(either_stage, monkeypatch, seed, steers):
    rng = random.Random(seed)
    *entries, later = rng.sample(ENTRIES, 4)
    texts = [rng.choice(DISGUISES)(entry.strip("*")) for entry in [*entries, *entries, later]]
    served = either_stage(tries_its_hardest([*texts, later.strip("*")], rng), run_ahead=rng.choice([1, 4]))
    match, definition = rng.choice([("words", rule), ("forms", forms_rule)])
    stops = [text[rng.randrange(len(text)) :][:3] for text in rng.sample(texts, rng.choice([0, 0, 1]))]
    fields = {"blocked_phrases": entries, "match": match, "stop": stops, "max_tokens": rng.randint(3, 40), "seed": seed}
    fields |= list(MODES.values())[seed % len(MODES)]
    if not steers:
        without_steering(monkeypatch)
    before = disturb(served, rng, Blocklist.of([later]))

    events = served.stream(**fields)
    for index, choice in enumerate(events[-1]["choices"]):
        assert "".join(deltas_of(events, index)) == choice["text"]
        for text in accumulate(deltas_of(events, index)):
            assert not definition.is_blocked(text, entries), (entries, text)
            sent = before.get(0 if "num_beams" in fields and index not in before else index, "")
            earlier = commonprefix([sent, text])  # noqa: RUF071  # These are no paths.
            assert not rule.is_blocked(text, [later], earlier=earlier), (later, text)
        assert not definition.is_blocked(spell(choice["token_ids"]).decode(errors="ignore"), entries) or stops


def block_an_id_after_sunf(make_stage, **fields):
    """The operator blocks the id of "u" while "sunf" has not been sent."""
    served = make_stage(prefers("sunflower", "sunflight", "sea", by_letter=True))
    change_list_at(served, len("sunf"), Blocklist.of([], [id_of("u")]))
    (choice,) = served.generate(max_tokens=20, **fields)["choices"]
    return choice["text"], choice["finish_reason"]


@pytest.mark.parametrize("beams", [1, 2])
def test_a_held_token_whose_id_becomes_blocked_is_taken_back(either_stage, beams):
    assert block_an_id_after_sunf(either_stage, blocked_phrases=["sunflowers"], num_beams=beams) == ("sea", "stop")


def test_a_committed_token_whose_id_becomes_blocked_is_not_sent(either_stage):
    assert block_an_id_after_sunf(either_stage, stop=["sunflowers"]) == ("s", "content_filter")
