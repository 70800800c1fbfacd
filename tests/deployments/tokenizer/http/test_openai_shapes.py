import numpy as np
import pytest
from openai.types import Completion
from openai.types.chat import ChatCompletion, ChatCompletionChunk

from deployments.tokenizer.http import responses
from tests.scripted import SIZE, id_of, only, rambles, says

CHAT = {"messages": [{"role": "user", "content": "hi"}]}


def logprob(script, tokens, token):
    logits = script(tokens).astype(np.float64)
    return pytest.approx(logits[token] - np.log(np.exp(logits).sum()), abs=1e-5)


def test_prompts_as_text_ids_or_lists_of_either(stage):
    served, fields = stage(rambles()), {"temperature": 1, "seed": 3, "n": 2, "ignore_eos": True}

    def texts(prompt):
        reply = Completion.model_validate(served.post("/v1/completions", prompt=prompt, **fields).json())
        assert [choice.index for choice in reply.choices] == list(range(len(reply.choices)))
        assert reply.usage.completion_tokens == 16 * len(reply.choices)
        return [choice.text for choice in reply.choices]

    assert texts("a") == texts([id_of("a")]) == texts(["a"])
    assert texts(["a", "b"]) == texts([[id_of("a")], [id_of("b")]]) == texts("a") + texts("b")


@pytest.mark.parametrize("max_tokens", [0, 2])
def test_echo_gives_the_prompts_log_probabilities(stage, max_tokens):
    script, prompt = rambles(), "né " * 20
    served, ids = stage(script), [3 + byte for byte in prompt.encode()]
    for _ in range(2):  # The second finds the prompt's pages cached, and must still score them.
        reply = served.post("/v1/completions", prompt=prompt, echo=True, logprobs=1, max_tokens=max_tokens).json()
        (choice,) = reply["choices"]
        listed = choice["logprobs"]
        assert choice["text"].startswith(prompt)
        assert (choice["finish_reason"], reply["usage"]["completion_tokens"]) == ("length", max_tokens)
        assert listed["token_logprobs"][:80] == [None, *(logprob(script, ids[:n], ids[n]) for n in range(1, 80))]
        assert max(listed["top_logprobs"][1].values()) == logprob(script, ids[:1], script(ids[:1]).argmax())
        assert "".join(listed["tokens"][:80]) == prompt
        assert listed["text_offset"][:5] == [0, 1, 1, 2, 3]
        assert {len(column) for column in listed.values()} == {80 + max_tokens}


def test_echo_lists_no_masked_alternative(stage):
    served = stage(lambda _: only({id_of(" cat"): 9, id_of(" dog"): 8}))
    fields = {"prompt": "ab", "echo": True, "logprobs": 1, "max_tokens": 0, "blocked_phrases": ["cat"]}
    top = served.post("/v1/completions", **fields).json()["choices"][0]["logprobs"]["top_logprobs"]
    assert list(top[1]) == [" dog", "b"]


def test_log_probabilities_are_strict_json_with_few_legal_tokens(stage):
    logits = np.full(SIZE, -np.inf, np.float32)
    logits[[id_of(" cat"), id_of(" dog")]] = 0
    served = stage(lambda _: logits)
    (event,) = served.stream("/v1/completions", prompt="ab", echo=True, logprobs=5, max_tokens=1)
    listed = event["choices"][0]["logprobs"]
    assert listed["token_logprobs"][1] == -9999
    assert listed["top_logprobs"][2].keys() == {" cat", " dog"}


@pytest.mark.parametrize("include_usage", [False, True])
def test_a_chat_stream_has_a_role_then_text_then_a_reason(stage, include_usage):
    served = stage(says("é dog"), config={"template": ">"})
    fields = CHAT | {"logprobs": True, "top_logprobs": 1, "temperature": 0}
    events = served.stream("/v1/chat/completions", stream_options={"include_usage": include_usage}, **fields)
    chunks = [ChatCompletionChunk.model_validate(event) for event in events]
    plain = ChatCompletion.model_validate(served.post("/v1/chat/completions", **fields).json())
    if include_usage:
        last = chunks.pop()
        assert (last.choices, last.usage) == ([], plain.usage)
    assert all(chunk.usage is None for chunk in chunks)
    assert chunks[-1].blocklist == plain.blocklist
    choices = [chunk.choices[0] for chunk in chunks]
    assert choices[0].delta.role == "assistant"
    assert [choice.finish_reason for choice in choices] == [None] * (len(choices) - 1) + ["stop"]
    assert "".join(choice.delta.content or "" for choice in choices) == plain.choices[0].message.content == "é dog"
    tokens = [token for choice in choices if choice.logprobs for token in choice.logprobs.content]
    assert tokens == plain.choices[0].logprobs.content
    assert bytes(byte for token in tokens for byte in token.bytes).decode() == "é dog"


def test_content_parts_and_the_developer_role_are_translated(stage):
    served = stage(rambles())
    parts = [{"type": "text", "text": "a"}, {"type": "text", "text": "b"}]
    reply_sent_back = {"role": "assistant", "content": "c", "refusal": None, "tool_calls": [], "annotations": []}
    given = served.post("/tokenize", messages=[{"role": "developer", "content": parts}, reply_sent_back]).json()
    assert "".join(given["pieces"]) == "<s>system:a\nb<pad><s>assistant:c<pad><s>assistant:>"


def test_a_chat_gets_as_many_tokens_as_fit(stage):
    served = stage(rambles())
    assert served.post("/v1/chat/completions", **CHAT, ignore_eos=True).json()["usage"]["total_tokens"] == 256
    reply = served.post("/v1/chat/completions", **CHAT, ignore_eos=True, max_completion_tokens=3).json()
    assert reply["usage"]["completion_tokens"] == 3


def test_a_model_without_a_template_points_to_completions(stage):
    response = stage(rambles(), config={"template": None}).post("/v1/chat/completions", **CHAT)
    assert response.status_code == 400
    assert "/v1/completions" in response.json()["error"]["message"]


def test_tokenize_and_detokenize_are_inverses(stage):
    served = stage(rambles())
    tokenized = served.post("/tokenize", prompt="é!").json()
    assert (tokenized["count"], tokenized["pieces"]) == (3, ["\ufffd", "\ufffd", "!"])
    assert served.post("/detokenize", tokens=tokenized["tokens"]).json()["prompt"] == "é!"


def test_a_large_reply_is_encoded_off_the_event_loop_and_reads_the_same(stage, monkeypatch):
    served, fields = stage(rambles()), {"logprobs": 2, "max_tokens": 9}
    inline = served.generate(**fields), served.stream(**fields)
    monkeypatch.setattr(responses, "MOST_ENTRIES_ENCODED_INLINE", 0)
    assert (served.generate(**fields), served.stream(**fields)) == inline
