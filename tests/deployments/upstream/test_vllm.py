"""What is particular to vLLM, against the double."""

import hashlib
import math

import numpy as np
import pytest

from deployments.upstream import line
from model.errors import ModelError
from tests.deployments.upstream.tiny import FILLER_IDS, FILLERS, SIZE, id_of


def complete(served, prompt="A", **fields):
    return served.post("/v1/completions", prompt=prompt, **{"temperature": 0} | fields)


def text_of(response):
    assert response.status_code == 200, response.text
    return response.json()["choices"][0]["text"]


def test_a_clean_reply_is_one_request_without_log_probabilities(upstream):
    served = upstream(doubles=[{"tokens_in_a_chunk": 3}])
    fields = {
        "blocked_phrases": ["Walmart", "la paz"],
        "blocked_token_ids": FILLER_IDS[:2000],
        "blocked_kinds": ["card"],
    }
    assert text_of(complete(served, "E", max_tokens=40, **fields)) == " la di" * 20
    (request,) = served.double.requests
    assert not request.keys() & {"logprobs", "logit_bias"}


def test_auto_asks_for_one_position_when_it_meets_a_match(upstream):
    served = upstream()
    assert text_of(complete(served, blocked_phrases=["moon"])) == " blue [redacted]."
    (look,) = (each for each in served.double.requests if each["max_tokens"] == 1)
    assert look["prompt"] == [id_of("A"), id_of(" blue")]


def test_the_rest_of_a_reply_with_one_hit_comes_without_log_probabilities(upstream):
    served = upstream()
    story, script = [" la", " di"] * 5 + [" moon"] + [" sun"] * 29, served.double.script
    served.double.script = lambda tokens: script(tokens) + 50 * (np.arange(SIZE) == id_of(story[len(tokens) - 1]))
    assert text_of(complete(served, max_tokens=40, blocked_phrases=["moon"])).endswith("[redacted]" + " sun" * 29)
    assert [each["max_tokens"] for each in served.double.requests if "logprobs" in each] == [1]


def test_an_engine_that_ignores_masks_cannot_leak(upstream):
    served = upstream(doubles=[{"ignores_masks": True}])
    assert text_of(complete(served, blocked_token_ids=[id_of(" moon")])) == " blue river."
    assert complete(served, max_tokens=6, ignore_eos=True).json()["usage"]["completion_tokens"] == 6
    response = complete(served, "F", blocked_token_ids=FILLER_IDS[:2000])
    assert response.status_code == 503
    assert "wrote a token that it was told not to" in response.text


def test_a_bias_that_the_engine_would_ignore_is_refused(upstream):
    served = upstream(doubles=[{"ignores_masks": True}])
    response = complete(served, logit_bias={id_of(" moon"): -100})
    assert (response.status_code, response.json()["error"]["param"]) == (400, "logit_bias")


@pytest.mark.parametrize("limit", ["requests", "tokens"])
def test_its_full_queue_is_waited_out_and_is_then_a_429(upstream, monkeypatch, limit):
    served = upstream()
    served.double.full_queue = limit
    monkeypatch.setattr(line, "MOST_BUSY_SECONDS", 0.02)
    assert complete(served).status_code == 429

    async def make_room():
        await served.until(lambda: len(served.double.requests) > 2 * line.MOST_FAILURES)
        served.double.full_queue = None

    served.double.requests.clear()
    monkeypatch.setattr(line, "MOST_BUSY_SECONDS", 30)
    making_room = served.loop.get_loop().create_task(make_room())
    assert text_of(complete(served)) == " blue moon."
    assert making_room.done()


def test_an_engine_that_takes_no_bias_is_steered_without_one(upstream):
    served = upstream(doubles=[{"speculates": True, "max_logprobs": 5}])
    assert complete(served, max_tokens=6, ignore_eos=True).json()["usage"]["completion_tokens"] == 6
    assert text_of(complete(served, "F", blocked_token_ids=FILLER_IDS[:2000], max_tokens=1)) == FILLERS[2000]
    for name, value in (("logit_bias", {"5": 1}), ("min_p", 0.1), ("frequency_penalty", 1)):
        error = complete(served, temperature=1, **{name: value}).json()["error"]
        assert (error["param"], "speculative decoding" in error["message"]) == (name, True)


def test_values_that_it_refuses_are_translated_or_refused_by_name(upstream):
    served = upstream()
    assert text_of(complete(served, temperature=3, top_p=0, seed=2**64 - 1)) == " blue moon."
    bias = dict.fromkeys(FILLER_IDS[:1024], -1)
    assert text_of(complete(served, "E", logit_bias=bias, ignore_eos=True, max_tokens=2)) == " la di"
    error = complete(served, temperature=2.5).json()["error"]
    assert error["message"] == "temperature: it is 2.5, and vLLM takes at most 2"


def test_the_engines_context_limits_a_request(upstream):
    served = upstream(doubles=[{"max_model_len": 20}])
    assert complete(served, "E" * 15, max_tokens=6).json()["error"]["code"] == "context_length_exceeded"
    assert served.generate("E" * 15, blocked_kinds=["email"])["usage"]["completion_tokens"] <= 5


def test_a_prompt_is_scored(upstream):
    prompt = [id_of(each) for each in ("A", " blue", " river")]
    fields = {"echo": True, "logprobs": 1, "blocked_token_ids": [id_of(" moon")], "n": 2}
    for max_tokens in (0, 1):
        for choice in complete(upstream(), prompt, max_tokens=max_tokens, **fields).json()["choices"]:
            assert choice["logprobs"]["token_logprobs"][2] == pytest.approx(math.log(0.1), abs=1e-3)
            assert list(choice["logprobs"]["top_logprobs"][2]) == [" river"]


def test_tenants_share_no_cached_prefix(upstream, tmp_path):
    tenants = {name: hashlib.sha256(name.encode()).hexdigest() for name in ("north", "south")}
    lines = "".join(f"  {name}: {{key_sha256: {digest}}}\n" for name, digest in tenants.items())
    (tmp_path / "policy.yaml").write_text(f"format: 1\ntenants:\n{lines}rules: [{{name: cats, phrases: [cat]}}]\n")
    served = upstream(policy=tmp_path / "policy.yaml")

    def cached(tenant):
        body, headers = {"prompt": "A" * 40, "max_tokens": 1}, {"Authorization": f"Bearer {tenant}"}
        reply = served.run(served.client.post("/v1/completions", json=body, headers=headers)).json()
        return reply["usage"]["prompt_tokens_details"]["cached_tokens"]

    assert list(map(cached, ["north", "south", "north"])) == [0, 0, 32]


@pytest.mark.parametrize(
    ("quirks", "settings", "cause"),
    [
        ({"models": ["a", "b"]}, {}, "has several models; give --upstream-model one of: a, b"),
        ({}, {"upstream_model": "c"}, "has no model 'c'"),
        ({"key": "secret"}, {}, "wants a key; set BRIDLE_UPSTREAM_API_KEY"),
        ({"max_logprobs": 0}, {}, "has --max-logprobs 0"),
        ({"has_processed_logprobs": True}, {}, "leave out its --logprobs-mode"),
    ],
)
def test_an_unusable_engine_is_refused_at_start(upstream, quirks, settings, cause):
    with pytest.raises(ModelError, match=cause):
        upstream(doubles=[quirks], **settings)


def test_one_of_several_models_can_be_named(upstream):
    served = upstream(doubles=[{"models": ["a", "b"]}], upstream_model="b")
    assert text_of(complete(served)) == " blue moon."
    assert served.double.requests[0]["model"] == "b"
