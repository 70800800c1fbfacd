"""Compares a server's tokens with those of transformers' `generate`."""

from concurrent.futures import ThreadPoolExecutor

import torch
from transformers import AutoModelForCausalLM, AutoTokenizer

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
