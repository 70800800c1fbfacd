import random

import numpy as np
import pytest

from tests.scripted import END, deltas_of, id_of, only, rambles, says

PROMPT = [id_of(">")]


def naive_beams(script, width, most_tokens, length_penalty, blocked, ends):
    def rank(beam):
        return beam[0] / len(beam[1]) ** length_penalty

    live, finished = [(0.0, [])], []
    for length in range(1, most_tokens + 1):
        candidates = []
        for score, ids in live:
            logits = script(PROMPT + ids).astype(np.float64)
            logprobs = logits - np.log(np.exp(logits).sum())
            candidates += [(score + logprobs[t], [*ids, t]) for t in range(len(logits)) if t not in blocked]
        candidates.sort(key=lambda beam: -beam[0])
        done = [beam for beam in candidates[:width] if beam[1][-1] in ends or length == most_tokens]
        finished = sorted(finished + done, key=rank, reverse=True)[:width]
        live = [beam for beam in candidates if beam[1][-1] not in ends][:width]
        if len(finished) == width and rank(live[0]) <= rank(finished[-1]):
            break
    return [(ids, pytest.approx(rank((score, ids)), abs=1e-4)) for score, ids in finished]


@pytest.mark.parametrize("seed", range(30))
def test_beams_equal_a_naive_search(stage, seed):
    rng = random.Random(seed)
    among = [END, *rng.sample(range(3, 280), 14)]
    script, blocked, stop_id = rambles(2, among), among[1 : rng.randint(1, 4)], among[-1]
    width, most_tokens, penalty = rng.randint(2, 6), rng.randint(1, 24), rng.choice([0, 0.6, 1, 2])
    reply = stage(script).generate(
        num_beams=width,
        n=width,
        max_tokens=most_tokens,
        length_penalty=penalty,
        blocked_token_ids=blocked,
        stop_token_ids=[stop_id],
    )
    found = [(choice["token_ids"], choice["score"]) for choice in reply["choices"]]
    assert found == naive_beams(script, width, most_tokens, penalty, blocked, {END, stop_id})
    for choice in reply["choices"]:
        assert choice["finish_reason"] == ("stop" if choice["token_ids"][-1] in (END, stop_id) else "length")


def test_there_are_fewer_beams_sooner_than_a_masked_one(stage):
    legal = [id_of(" dog"), id_of(" cat")]
    blocked = [token for token in range(282) if token not in legal]
    reply = stage(rambles()).generate(num_beams=5, n=5, max_tokens=1, blocked_token_ids=blocked)
    assert sorted(choice["token_ids"] for choice in reply["choices"]) == sorted([token] for token in legal)


def test_beams_end_at_a_stop_string(stage):
    events = stage(says(" dog END NOW dog")).stream(num_beams=3, stop="END NOW", max_tokens=10, length_penalty=0)
    assert "".join(deltas_of(events)) == events[-1]["text"] == " dog "
    assert events[-1]["choices"][0]["finish_reason"] == "stop"


def test_beams_end_at_any_of_several_end_tokens(stage):
    served = stage(lambda _: only({END: 2, 2: 1}), config={"eos_token_id": [END, 2]})
    choices = served.generate(num_beams=2, n=2)["choices"]
    assert [(choice["token_ids"], choice["finish_reason"]) for choice in choices] == [([END], "stop"), ([2], "stop")]


def test_beams_stream_what_they_agree_on(stage):
    events = stage(rambles()).stream(num_beams=3, max_tokens=60, ignore_eos=True)
    assert len(deltas_of(events)) > 3
    assert "".join(deltas_of(events)) == events[-1]["text"]
