"""A trained model behind the real engine and routes, on the CPU and on a GPU."""

from pathlib import Path

import pytest
import torch
from transformers import AutoModelForCausalLM, AutoTokenizer

from deployments.cli.main import main
from tests import rule

CONTEXT = 20  # not a whole number of pages
PROMPTS = ["the", "the boats came in to the harbour and the"]
DEVICES = ["cpu", pytest.param("cuda", marks=pytest.mark.skipif(not torch.cuda.is_available(), reason="needs a GPU"))]


@pytest.fixture(scope="module")
def folder(tmp_path_factory):
    out, text = tmp_path_factory.mktemp("characters"), Path(__file__).parents[1] / "model/training/harbour.txt"
    sizes = ["--layers=2", "--heads=2", "--width=32", f"--context={CONTEXT}", "--batch-characters=400", "--steps=60"]
    assert main(["train", str(text), "--out", str(out), "--device=cpu", *sizes]) == 0
    return out


@torch.no_grad()
def naive_search(model, prompt, width, length):
    """No cache: every token is predicted from exactly the last `CONTEXT`."""
    beams, scores = torch.tensor([prompt]), torch.zeros(1)
    for _ in range(length):
        totals = scores[:, None] + model(beams[:, -CONTEXT:]).logits[:, -1].log_softmax(-1)
        scores, best = totals.flatten().topk(width)
        beams = torch.cat((beams[best // totals.shape[1]], best[:, None] % totals.shape[1]), 1)
    return beams[0, len(prompt) :].tolist(), scores[0].item()


@pytest.mark.parametrize("device", DEVICES)
@pytest.mark.parametrize("width", [1, 5])
def test_tokens_equal_a_naive_loop_well_past_the_window(stage, folder, width, device):
    model, tokenizer = AutoModelForCausalLM.from_pretrained(folder), AutoTokenizer.from_pretrained(folder)
    requests = [{"prompt": prompt, "max_tokens": 4 * CONTEXT, "num_beams": width} for prompt in PROMPTS]
    replies = stage(folder=folder, precision="float32", device=device).together(requests)
    for prompt, reply in zip(PROMPTS, replies, strict=True):
        ids, logprob = naive_search(model, tokenizer.encode(prompt), width, 4 * CONTEXT)
        assert (reply["choices"][0]["token_ids"], reply["text"]) == (ids, tokenizer.decode(ids))
        assert reply["choices"][0]["logprob"] == pytest.approx(logprob, abs=1e-2)


@pytest.mark.parametrize("device", DEVICES)
@pytest.mark.parametrize("mode", [{}, {"on_block": "mask"}, {"temperature": 0.7, "n": 3}, {"num_beams": 4}])
def test_both_kinds_of_block_hold(stage, folder, mode, device):
    served, fields = stage(folder=folder, device=device), {"max_tokens": 100} | mode
    assert rule.is_blocked(served.generate("and ", **fields)["text"], ["the"])
    (letter,) = served.post("/tokenize", prompt="o").json()["tokens"]
    reply = served.generate("and ", blocked_phrases=["the", "北京"], blocked_token_ids=[letter], **fields)
    for choice in reply["choices"]:
        assert len(choice["text"]) == 100
        assert not rule.is_blocked(choice["text"], ["the"])
        assert "o" not in choice["text"]


def test_unknown_characters_are_named_with_their_positions(stage, folder):
    response = stage(folder=folder).post(prompt="a€b€😀")
    assert response.status_code == 400
    assert "'€' (U+20AC) at 1, 3; '😀' (U+1F600) at 4" in response.json()["error"]["message"]


def test_a_prompt_longer_than_the_window_cannot_be_scored(stage, folder):
    response = stage(folder=folder).post("/v1/completions", prompt=PROMPTS[1], echo=True, logprobs=1)
    assert response.json()["error"]["code"] == "context_length_exceeded"
