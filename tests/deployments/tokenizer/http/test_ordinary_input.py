"""What ordinary clients send is accepted."""

import asyncio

import pytest
from pydantic import ValidationError

from deployments.settings import Settings
from deployments.tokenizer.http import body, responses
from deployments.tokenizer.relay import QUEUE_FULL
from tests.scripted import START, id_of, only, prefers, rambles, read_events, says

USER = {"role": "user", "content": "hi"}
CHAT = "/v1/chat/completions"


def test_an_earlier_reply_may_have_no_content_and_may_have_thinking(stage):
    template = "{% for m in messages %}{{ m.reasoning_content }}|{{ m.content }};{% endfor %}"
    served = stage(rambles(), config={"template": template})
    earlier = [
        {"content": None},
        {"reasoning_details": [], "cache_control": {}},
        {"content": "a", "reasoning_content": "b"},
        {"content": [], "reasoning": "c"},
    ]
    reply = served.post("/tokenize", messages=[{"role": "assistant"} | each for each in earlier]).json()
    assert "".join(reply["pieces"]) == "|;|;b|a;c|;"
    error = served.post(CHAT, messages=[{"role": "user", "content": None}]).json()["error"]
    assert error["message"] == "messages: a user message needs content"


@pytest.mark.parametrize(("settings", "default"), [({}, 2048), ({"max_tokens": 5000}, 5000), ({"max_tokens": 9}, 9)])
def test_a_chat_with_no_length_gets_2048_tokens_unless_the_operator_sets_the_cap(stage, settings, default):
    served, lengths = stage(says(" dog"), config={"n_positions": 9000}, pages=600, **settings), []
    route = served.route
    served.route = lambda job: lengths.append(job.tasks[0].spec.options.max_tokens) or route(job)
    assert served.post(CHAT, messages=[USER], stop=" dog").status_code == 200
    assert served.post(CHAT, messages=[USER], stop=" dog", max_tokens=32000).status_code == 200
    assert lengths == [default, settings.get("max_tokens", 8192)]


def test_other_servers_fields_are_accepted_only_where_they_change_nothing(stage):
    served = stage(says(" dog"))
    neutral = {"spaces_between_special_tokens": True, "early_stopping": False, "repeat_penalty": 1.0, "top_a": 0}
    neutral |= {"prompt_cache_options": {"ttl": "1h"}, "mirostat": 0, "mirostat_tau": 5, "n_predict": -1}
    neutral |= {"repeat_last_n": 64, "num_return_sequences": 1, "min_new_tokens": 0}
    assert served.post("/v1/completions", prompt=">", temperature=0, **neutral).json()["choices"][0]["text"] == " dog"
    for name, value, remedy in (("repeat_penalty", 1.1, "use repetition_penalty"), ("early_stopping", True, "out")):
        error = served.post("/v1/completions", prompt=">", **{name: value}).json()["error"]
        assert (error["param"], error["message"].endswith(remedy)) == (name, True)


def test_a_final_message_is_continued_and_can_begin_a_phrase(stage):
    template = "{% for m in messages %}>{{ m.content | trim }}<pad>{% endfor %}{{ '!' if add_generation_prompt }}"
    served = stage(prefers("blue moon", "blue river"), config={"template": template})
    fields = {"messages": [{"role": "assistant", "content": "blue "}], "continue_final_message": True, "temperature": 0}

    def content(**more):
        return served.post(CHAT, **fields | more).json()["choices"][0]["message"]["content"]

    assert content() == content(add_generation_prompt=False) == " moon"
    assert content(blocked_phrases=["blue moon"]) == "[redacted]"
    assert content(bad_words=["blue moon"]) == " river"
    assert served.post(CHAT, **fields, add_generation_prompt=True).json()["error"]["param"] == "add_generation_prompt"
    counts = [served.post(CHAT, messages=[USER], max_tokens=1, add_generation_prompt=on).json() for on in (False, True)]
    assert [reply["usage"]["prompt_tokens"] for reply in counts] == [4, 5]


@pytest.mark.parametrize("stop", ["<s>", ["x", "\n<s>user"]])
def test_a_stop_string_that_names_a_special_token_stops_there(stage, stop):
    served = stage(lambda tokens: only({START if tokens[-1] == id_of(" cat") else id_of(" cat"): 9}))
    assert served.generate(max_tokens=5)["text"] == " cat cat cat"
    (choice,) = served.generate(max_tokens=5, stop=stop)["choices"]
    assert (choice["text"], choice["finish_reason"]) == (" cat", "stop")


def test_each_unseeded_prompt_has_a_seed_of_its_own(stage):
    served = stage(rambles(spread=1))

    def choices(prompt, **fields):
        return served.post("/v1/completions", prompt=prompt, ignore_eos=True, **fields).json()["choices"]

    first, second = choices(["a", "a"])
    assert first["text"] != second["text"]
    assert [choices("a", seed=each["seed"])[0]["text"] for each in (first, second)] == [first["text"], second["text"]]
    assert len({(each["text"], each["seed"]) for each in choices(["a", "a"], seed=5)}) == 1


def test_a_page_on_another_origin_works_only_if_it_is_listed(stage):
    def preflight(served, origin):
        asks = {"Access-Control-Request-Method": "POST", "Access-Control-Request-Headers": "authorization,x-stainless"}
        return served.run(served.client.options(CHAT, headers={"Origin": origin} | asks))

    served = stage(rambles(), api_key="sesame", cors_origin=["https://App.example:443/"])
    assert preflight(served, "https://app.example").headers["access-control-allow-origin"] == "https://app.example"
    assert preflight(served, "https://other.example").status_code == 400
    refused = served.run(served.client.post(CHAT, headers={"Origin": "https://app.example"}))
    assert (refused.status_code, refused.headers["access-control-allow-origin"]) == (401, "https://app.example")
    assert preflight(stage(rambles()), "https://app.example").status_code == 405
    with pytest.raises(ValidationError, match="a scheme and a host"):
        Settings(cors_origin="localhost:3000")


def test_a_waiting_stream_gets_comments_and_a_quick_refusal_keeps_its_status(stage, monkeypatch):
    served = stage(says(" dog"))
    route, fields = served.route, {"prompt": ">", "temperature": 0, "stream": True}

    async def slow(job):
        async for item in route(job):
            await asyncio.sleep(0.05)
            yield item

    async def full(job):
        await asyncio.sleep(0.05)
        yield QUEUE_FULL

    served.route = full
    assert served.post(**fields).status_code == 429
    monkeypatch.setattr(responses, "COMMENT_SECONDS", 0.01)
    assert read_events(served.post(**fields).text.replace(": waiting\n\n", ""))[0]["error"]["code"] == "queue_full"
    served.route = slow
    text = served.post(**fields).text
    assert text.startswith(": waiting\n\n")
    assert text.count(": waiting\n\n") >= 2  # before the job was accepted, and after
    assert read_events(text.replace(": waiting\n\n", ""))[-1]["text"] == " dog"


@pytest.mark.parametrize("unit", ["1", "é北😀"])
def test_a_huge_prompt_is_refused_unread_or_truncated_from_its_end(stage, unit):
    served, read = stage(rambles()), []
    encode, prompt = served.translator.vocabulary.encode, unit * 300_000 + ">end"
    served.translator.vocabulary.encode = lambda text, **more: read.append(len(text)) or encode(text, **more)
    for path, most in (("/generate", "131,072"), ("/tokenize", "196,608")):
        assert f"the most is {most}" in served.post(path, prompt=prompt).json()["error"]["message"]
    assert not read
    fields = {"truncate_prompt_tokens": 50, "max_tokens": 5}
    assert served.generate(prompt, **fields) == served.generate(prompt[-99:], **fields)
    chats = [{"prompt": None, "messages": [USER | {"content": text}]} | fields for text in (prompt, prompt[-99:])]
    assert served.together(chats[:1])[0]["choices"] == served.together(chats[1:])[0]["choices"]
    assert max(read) < 1000


def test_several_prompts_together_may_be_longer_than_one(stage):
    served = stage(rambles())
    assert len(served.translator.prompts(["x" * 5000] * 64)) == 64
    error = served.post("/v1/completions", prompt=["x" * 5000] * 128).json()["error"]["message"]
    assert "has 640,000 bytes of text, and the most is 393,216" in error
    assert served.post("/tokenize", prompt="x" * 200_000).json()["error"]["message"].endswith("; send less")


@pytest.mark.parametrize("fields", [{"tools": []}, {"response_format": {"type": "text"}}])
def test_fields_that_constrain_nothing_do_not_wait_for_the_schema_checker(stage, monkeypatch, fields):
    monkeypatch.setattr(body, "MOST_WAITING_BYTES", 0)
    served = stage(says(" dog"))
    assert served.post(CHAT, messages=[USER], **fields).status_code == 200
    assert served.post(CHAT, messages=[USER], response_format={"type": "json_object"}).status_code == 429


@pytest.mark.parametrize(
    ("make", "message"),
    [
        (lambda: {"metadata": [1] * 300_001}, "the body has more than 300,000 values"),
        (lambda: {"metadata": [[]] * 20_001}, "the body has more than 20,000 lists and objects"),
        (lambda: dict.fromkeys(map(str, range(100_001)), 1), "the body has more than 100,000 strings"),
        (lambda: {"messages": [USER] * 4097}, "messages: list should have at most 4096 items"),
        (lambda: {"messages": [USER | {"content": "<s>" * 1025}]}, "messages: they name control tokens such as <s>"),
        (lambda: {"allowed_phrases": ["a" * 200] * 2001}, "allowed_phrases: with the other phrases it has more than"),
        (lambda: {"protected_text": "\ufdfa" * 20_000}, "protected_text: it has more than 200,000 characters"),
        (lambda: {"protected_text": "".join(map(chr, range(256, 21_000)))}, "protected_text: it has more than 20,000"),
    ],
)
def test_each_cost_has_a_stated_limit(stage, make, message):
    error = stage(rambles()).post(CHAT, **{"messages": [USER]} | make()).json()["error"]
    assert error["message"].startswith(message)


def test_punctuation_inside_strings_counts_towards_no_limit(stage):
    reply = stage(says(" dog")).generate('\\"[{,\\' * 400_000 + ">", truncate_prompt_tokens=9)
    assert reply["text"] == " dog"
