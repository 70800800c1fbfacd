from concurrent.futures import ThreadPoolExecutor

import httpx
import pytest
import torch
from transformers import AutoModelForCausalLM, AutoTokenizer

from tests.checkpoints import GPT2, SMOL
from tests.servers import bridle

PROMPTS = ["The capital of France is", "Once upon a time, in a small village by the sea, there lived an old woman who"]
TOKENS = 14


def transformers_cases(name):
    """(request, token ids): greedy and with 5 beams, each then with its own first tokens blocked."""
    model, tokenizer = (
        AutoModelForCausalLM.from_pretrained(name, dtype=torch.float32),
        AutoTokenizer.from_pretrained(name),
    )
    for prompt in PROMPTS:
        inputs = tokenizer(prompt, return_tensors="pt")
        for beams in (1, 5):
            blocked = []
            for _ in range(2):
                options = {"num_beams": beams, "suppress_tokens": blocked or None, "early_stopping": False}
                output = model.generate(**inputs, max_new_tokens=TOKENS, do_sample=False, **options)
                ids = output[0, inputs.input_ids.shape[1] :].tolist()
                fields = {"prompt": prompt, "max_tokens": TOKENS, "temperature": 0, "num_beams": beams}
                yield fields | {"blocked_token_ids": blocked}, ids
                blocked = ids[:3]


def check_alone_and_mixed(client, name):
    def token_ids(fields):
        return client.post("/generate", json=fields).raise_for_status().json()["choices"][0]["token_ids"]

    requests, expected = map(list, zip(*transformers_cases(name), strict=True))
    assert list(map(token_ids, requests)) == expected
    with ThreadPoolExecutor(len(requests)) as pool:
        assert list(pool.map(token_ids, requests)) == expected


def test_smollm2_tokens_equal_transformers(client):
    check_alone_and_mixed(client, SMOL)


def test_distilgpt2_tokens_equal_transformers_with_the_sampler_inline():
    with bridle(GPT2, "--precision=float32", "--device=cpu", "--sampler=inline") as running:
        check_alone_and_mixed(httpx.Client(base_url=running.url, timeout=120), GPT2)
        with pytest.raises(StopIteration):
            running.replica("sampler")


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
