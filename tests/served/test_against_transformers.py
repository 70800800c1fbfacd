import pytest
import torch
from transformers import AutoModelForCausalLM, AutoTokenizer

from tests.checkpoints import SMOL
from tests.served.reference import PROMPTS, TOKENS, check_alone_and_mixed


def test_smollm2_tokens_equal_transformers(client):
    check_alone_and_mixed(client, SMOL)


def test_the_inline_sampler_gives_the_deployments_tokens(client, stage):
    fields = {"prompt": PROMPTS[1], "temperature": 1, "top_p": 0.9, "seed": 5, "n": 2, "blocked_phrases": ["had a"]}
    inline = stage(folder=SMOL, precision="float32", device="cpu").generate(max_tokens=TOKENS, **fields)
    deployed = client.post("/generate", json=fields | {"max_tokens": TOKENS}).json()
    assert [choice["token_ids"] for choice in inline["choices"]] == [c["token_ids"] for c in deployed["choices"]]


def test_an_echoed_prompts_log_probabilities_equal_transformers(client):
    ids = AutoTokenizer.from_pretrained(SMOL)(PROMPTS[1], return_tensors="pt").input_ids
    with torch.no_grad():
        logits = AutoModelForCausalLM.from_pretrained(SMOL, dtype=torch.float32)(ids).logits[0, :-1]
    expected = logits.log_softmax(-1).gather(1, ids[0, 1:, None]).flatten().tolist()
    reply = client.post("/v1/completions", json={"prompt": PROMPTS[1], "echo": True, "logprobs": 1, "max_tokens": 0})
    assert reply.json()["choices"][0]["logprobs"]["token_logprobs"][1:] == pytest.approx(expected, abs=1e-3)
