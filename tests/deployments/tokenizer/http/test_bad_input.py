import asyncio
import json
import logging

import pytest

from tests.scripted import SIZE, START, id_of, only, rambles, says

CHAT = {"messages": [{"role": "user", "content": "hi"}]}
ROUTES = {"/generate": {"prompt": "hi"}, "/v1/completions": {"prompt": "hi"}, "/v1/chat/completions": CHAT}
MISTAKES = [
    ({"temperature": -1}, "temperature: input should be greater than or equal to 0"),
    ({"temperature": float("nan")}, "temperature: input should be a finite number"),
    ({"temperature": "1"}, "temperature: input should be a valid number"),
    ({"temperature": 10**400}, "temperature:"),
    ({"top_p": 1.5}, "top_p: input should be less than or equal to 1"),
    ({"top_k": -2}, "top_k:"),
    ({"n": 17}, "n: input should be less than or equal to 16"),
    ({"n": True}, "n: input should be a valid integer"),
    ({"n": 3, "num_beams": 2}, "n: it is 3, and beams give at most num_beams (2)"),
    ({"num_beams": 2, "top_p": 0.9}, "top_p: beam search draws nothing"),
    ({"num_beams": 2, "temperature": 0.5}, "temperature: beam search draws nothing"),
    ({"max_tokens": 8193}, "max_tokens: it is 8193, and this server allows at most 8192; its --max-tokens"),
    ({"max_tokens": 0}, "max_tokens: it must be at least 1"),
    ({"max_tokens": 2, "max_new_tokens": 3}, "max_tokens: max_tokens and max_new_tokens name one limit"),
    ({"max_tokens": 2, "min_tokens": 3}, "min_tokens: it is 3, and max_tokens is 2"),
    ({"stop": ""}, "stop: it has 0 characters"),
    ({"stop": ["a", "b" * 201]}, "stop[1]: string should have at most 200 characters"),
    ({"stop": ["a"] * 17}, "stop: list should have at most 16 items"),
    ({"stop": "\ud800"}, "stop:"),
    ({"stop_token_ids": [SIZE]}, f"stop_token_ids[0]: {SIZE} is not a token"),
    ({"blocked_token_ids": [1, SIZE]}, f"blocked_token_ids[1]: {SIZE} is not a token"),
    ({"blocked_token_ids": [-1]}, "blocked_token_ids[0]:"),
    ({"blocked_phrases": "cat"}, "blocked_phrases: input should be a valid list"),
    ({"blocked_phrases": ["cat", " "]}, "blocked_phrases[1]: the entry holds no phrase"),
    ({"blocked_phrases": ["cat", None]}, "blocked_phrases[1]:"),
    ({"blocked_phrases": ["a"] * 10_001}, "blocked_phrases: list should have at most 10000 items"),
    ({"bad_words": ["* cat"]}, "bad_words[0]: the entry has a * that does not touch"),
    ({"blocked_phrase": ["cat"]}, "blocked_phrase: no such field; did you mean blocked_phrases?"),
    ({"bad_words_ids": [[1]]}, "bad_words_ids: no such field; did you mean blocked_token_ids?"),
    ({"logit_bias": {"cat": 1}}, "logit_bias: the key 'cat' is not a token id"),
    ({"logit_bias": {"999": 1}}, "logit_bias.999: 999 is not a token"),
    ({"logit_bias": {"5": 101}}, "logit_bias.5: input should be less than or equal to 100"),
    ({"on_block": "skip"}, "on_block: input should be 'auto', 'stop', 'rewind', 'mask', 'redact' or 'report'"),
    ({"blocked_phrases": ["**"]}, "blocked_phrases[0]: the entry holds no phrase, only spaces, hyphens, invisible "),
    ({"allowed_phrases": ["ok", "*"]}, "allowed_phrases[1]: the entry holds no phrase"),
    ({"match": "fuzzy"}, "match: input should be 'words' or 'forms'"),
    ({"blocked_kinds": ["passport"]}, "blocked_kinds[0]: input should be 'email', 'phone', 'card', 'us_ssn', "),
    ({"protected_text": ["too few words"]}, "protected_text[0]: it has fewer than 8 words"),
    ({"protected_text": "word " * 50_000}, "protected_text: it has more than 200,000 characters"),
    ({"on_block": "redact", "blocked_phrases": ["cat"], "replacement": "a Cat"}, "replacement: it matches one of"),
    ({"blocked_kinds": ["email"], "replacement": "a@example.com"}, "replacement: it matches one of"),
]


def send(served, path, body, **headers):
    content = json.dumps(body) if isinstance(body, dict) else body
    return served.run(served.client.post(path, content=content, headers=headers))


@pytest.mark.parametrize("stream", [False, True])
@pytest.mark.parametrize("path", ROUTES)
def test_a_mistake_gets_a_400_that_names_the_field(stage, path, stream):
    served = stage(rambles())
    for fields, message in MISTAKES:
        if "chat" in path and fields == {"max_tokens": 8193}:  # A chat's is lowered.
            continue
        response = send(served, path, ROUTES[path] | fields | {"stream": stream})
        assert response.status_code == 400, fields
        error = response.json()["error"]
        assert error["message"].startswith(message)
        assert error["param"] in fields
        assert error.keys() == {"message", "type", "param", "code"}
    assert served.runner.tokens_computed == 0


@pytest.mark.parametrize(
    ("path", "body", "message"),
    [
        ("/generate", {}, "prompt: send either"),
        ("/generate", {"prompt": "a"} | CHAT, "prompt: send either"),
        ("/generate", {"prompt": [1, SIZE]}, f"prompt[1]: {SIZE} is not a token"),
        ("/generate", {"prompt": "a\ud800"}, "prompt:"),
        ("/generate", {"prompt": "a", "\ud800": 1}, "the body:"),
        ("/generate", {"prompt": "a", "user": "me"}, "user: no such field"),
        ("/generate", {"prompt": "a", "(text)": 1}, "(text): no such field"),
        ("/generate", '{"prompt": "a", "bad_words": ["a"], "bad_words": []}', "bad_words: it is given twice"),
        ("/generate", '{"prompt": ', "the body is not valid JSON"),
        ("/generate", b"\xff\x00\xfe", "the body is not valid JSON"),
        ("/generate", "[1]", "the body must be a JSON object"),
        pytest.param("/generate", "[" * 10**4, "the body is nested too deeply", id="nested"),
        ("/generate", {"prompt": "a", "n": 16, "logprobs": 20, "max_tokens": 2048}, "max_tokens: the reply could hold"),
        ("/v1/completions", {}, "prompt: field required"),
        ("/v1/completions", {"prompt": ["a", 1]}, "prompt[1]: input should be a valid string"),
        ("/v1/completions", {"prompt": ["a"] * 9, "n": 16}, "prompt: 9 prompts of 16 rows each"),
        ("/v1/completions", {"prompt": "a", "best_of": 3}, "best_of: Bridle does not implement"),
        ("/v1/completions", {"prompt": "a", "num_beams": 2, "do_sample": True}, "do_sample: Bridle does not implement"),
        ("/v1/completions", {"prompt": "a", "suffix": "b"}, "suffix: Bridle does not implement"),
        ("/v1/chat/completions", {"messages": []}, "messages: list should have at least 1 item"),
        ("/v1/chat/completions", {"messages": [{"role": "robot", "content": "a"}]}, "messages[0].role:"),
        ("/v1/chat/completions", {"messages": [{"role": "user", "content": "\ud800"}]}, "messages[0].content:"),
        (
            "/v1/chat/completions",
            {"messages": [{"role": "user", "content": [{"type": "image_url", "image_url": {}}]}]},
            "messages[0].content[0].type: input should be 'text'",
        ),
        ("/v1/chat/completions", CHAT | {"logprobs": True, "top_logprobs": 500_000}, "top_logprobs: input should be"),
        ("/v1/chat/completions", CHAT | {"top_logprobs": 2}, "top_logprobs: it needs logprobs"),
        ("/v1/chat/completions", CHAT | {"tools": [{"type": "function"}]}, "tools[0].function: field required"),
        ("/v1/chat/completions", CHAT | {"response_format": {"type": "xml"}}, "response_format.type: input"),
        ("/tokenize", {}, "prompt: send either"),
        ("/tokenize", {"prompt": "\ud800"}, "prompt:"),
        ("/detokenize", {"tokens": [SIZE]}, "tokens[0]:"),
    ],
)
def test_a_bad_body_gets_a_400(stage, path, body, message):
    response = send(stage(rambles(), config={"n_positions": 4096}), path, body)
    assert response.status_code == 400
    assert response.json()["error"]["message"].startswith(message)


def test_an_oversized_body_gets_a_413_before_it_is_read(stage):
    served, sent = stage(rambles()), []

    async def endless():
        while True:
            sent.append(2**20)
            yield b" " * 2**20

    assert send(served, "/generate", endless()).status_code == 413
    assert len(sent) == 5
    assert send(served, "/generate", endless(), **{"content-length": "9999999"}).status_code == 413
    assert len(sent) == 5


def test_null_means_the_default_and_harmless_extras_are_accepted(stage):
    served = stage(says(" dog"))
    nulls = dict.fromkeys(["max_tokens", "top_p", "stop", "n", "seed", "logit_bias", "stream", "on_block", "tools"])
    extras = {"user": "me", "num_ctx": 9, "response_format": {"type": "text"}, "continuous_usage_stats": True}
    reply = served.post("/v1/completions", prompt=">", temperature=0, **nulls, **extras).json()
    assert reply["choices"][0]["text"] == " dog"


def test_every_name_of_the_phrase_list_is_honoured(stage):
    served = stage(lambda _: only({id_of(word): -n for n, word in enumerate([" cat", " dog", " sun", " moon"])}))
    lists = {"blocked_phrases": ["cat"], "bad_words": ["dog"], "banned_strings": ["sun"]}
    assert served.generate(max_tokens=1, **lists)["text"] == " moon"


@pytest.mark.parametrize("stream", [False, True])
def test_a_prompt_one_token_too_long_gets_both_counts(stage, stream):
    served = stage(rambles(), max_model_len=50)
    for fields, counts in (({"prompt": "x" * 50}, "50 tokens and 1"), ({"prompt": "x" * 41, "max_tokens": 10}, "41")):
        error = served.post(**fields, stream=stream).json()["error"]
        assert f"the prompt has {counts}" in error["message"]
        assert "the context holds 50" in error["message"]
    assert served.generate("x" * 40, ignore_eos=True)["usage"]["total_tokens"] == 50
    assert served.generate("y" * 99 + "x" * 9, truncate_prompt_tokens=9) == served.generate("x" * 9)


def test_an_empty_prompt_starts_from_the_start_token_if_there_is_one(stage):
    served = stage(rambles())
    assert served.generate("") == served.generate([]) == served.generate([START])
    response = stage(rambles(), config={"bos_token_id": None}).post(prompt="")
    assert "no start token" in response.json()["error"]["message"]


def test_unknown_routes_methods_and_models_get_our_error_shape(stage):
    served = stage(rambles())
    assert served.post("/v1/embeddings").json()["error"]["code"] == "unknown_route"
    assert served.run(served.client.get("/generate")).status_code == 405
    unknown = served.post("/v1/completions", prompt="a", model="other")
    assert (unknown.status_code, unknown.json()["error"]["param"]) == (404, "model")


def test_the_key_guards_every_route_but_health_and_the_playground(stage):
    served = stage(rambles(), api_key="sesame")
    client = served.client
    for route in served.client._transport.app.routes:
        method, path = min(route.methods), route.path.replace("{name:path}", "scripted")
        is_open = path in ("/health", "/") or path.endswith((".js", ".css"))
        for wrong in (b"", b"Bearer sesam", b"Bearer sesame2", b"Basic sesame", b"Bearer \xff"):
            response = served.run(client.request(method, path, headers={"Authorization": wrong}))
            assert response.status_code == (200 if is_open else 401)
        response = served.run(client.request(method, path, headers={"Authorization": "bearer sesame"}))
        assert response.status_code == (200 if method == "GET" else 400)


def test_an_empty_key_does_not_open_the_server(stage):
    with pytest.raises(ValueError, match="BRIDLE_API_KEY is set and empty"):
        stage(rambles(), api_key="")


def test_an_unforeseen_fault_is_logged_without_the_prompt(stage, caplog, monkeypatch):
    monkeypatch.setattr(logging.getLogger("ray.serve"), "propagate", True)
    served = stage(rambles())
    served.translator.vocabulary.encode = lambda text, **_: {}[text]
    response = served.post(prompt="my secret")
    assert (response.status_code, response.json()["error"]["type"]) == (500, "server_error")
    assert "KeyError" in caplog.text
    assert "my secret" not in caplog.text + response.text


def test_large_bodies_that_wait_to_be_read_are_bounded(stage):
    served = stage(rambles())

    async def flood():
        body = json.dumps({"prompt": "a"}).ljust(4 * 2**20)
        return await asyncio.gather(*(served.client.post("/tokenize", content=body) for _ in range(10)))

    assert [response.status_code for response in served.run(flood())] == [200] * 8 + [429] * 2
    assert served.run(flood())[0].status_code == 200
