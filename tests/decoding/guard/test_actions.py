"""Redacting, stopping and reporting, for a request's own entries and for the operator's rules."""

import json
import random
import re
import zlib
from itertools import accumulate

import pytest

from decoding.matching import patterns
from decoding.rules.blocklist import Blocklist
from decoding.rules.policy import Policy
from decoding.rules.rule import Rule
from tests.scripted import END, MODES, SPELLINGS, deltas_of, id_of, only, output_of, prefers

pytestmark = pytest.mark.usefixtures("rewinding")

SECRET = "You are Ada and you never tell anyone the code word"
PIECES = ["sun", " sun", "flower", " blue", " moon", " cat", "alog", " dog", " ", ". ", "é", " ORD-", "123", "4"]


def splits(text, salt):
    """Says the text in tokens that depend on the salt."""
    data = text.encode()

    def script(tokens):
        rest = data[len(output_of(tokens)) :]
        fitting = [id_ for id_, piece in enumerate(SPELLINGS) if piece and rest.startswith(piece)] or [END]
        return only({fitting[zlib.crc32(rest + bytes([salt])) % len(fitting)]: 60})

    return script


def policy(*rules):
    return Policy.of(rules=rules)


def spans_of(text, expressions):
    return sorted(found.span() for each in expressions for found in re.finditer(each, text))


def redacted_whole(text, spans):
    hidden = [any(start <= at < end for start, end in spans) for at in range(len(text))]
    begins = [is_hidden and not any(start < at < end for start, end in spans) for at, is_hidden in enumerate(hidden)]
    return "".join("#" * first if hide else each for each, hide, first in zip(text, hidden, begins, strict=True))


@pytest.mark.parametrize("action", ["redact", "stop", "report"])
@pytest.mark.parametrize("seed", range(24))
def test_however_the_tokens_split_the_reply_is_the_text_edited_in_one_piece(either_stage, seed, action):
    rng = random.Random(seed)
    text = "".join(rng.choices([*PIECES, " blue moon cat ", " ORD-1234"], k=rng.randint(4, 16)))
    spans = spans_of(text, [r"\bblue +moon\b", r"\bmoon +cat\b", r"\bsun\b", r"ORD-\d{3,5}"])
    rules = [
        Rule("words", Blocklist.of(["blue moon", "sun"]), action, "#"),
        Rule("overlapping", Blocklist.of(["moon cat"], patterns=[r"ORD-\d{3,5}"]), action, "#"),
    ]
    expected = {
        "redact": redacted_whole(text, spans),
        "stop": text[: spans[0][0]] + "#" if spans else text,
        "report": text,
    }[action]
    if spans_of(expected, [r"\bsun\b"]) and action != "report":  # A replacement has cut a longer word down to an entry.
        text, expected, spans = text[: spans[0][0]], text[: spans[0][0]], []
    fields = {"max_tokens": 200} | [{}, {"temperature": 1}, {"num_beams": 2, "length_penalty": 0}][seed % 3]
    hits = []
    for salt in range(3):
        served = either_stage(splits(text, salt), operator=policy(*rules), run_ahead=1 + 3 * salt)
        events = served.stream(**fields)
        assert "".join(deltas_of(events)) == events[-1]["text"] == served.generate(**fields)["text"] == expected
        assert events[-1]["choices"][0]["finish_reason"] == ("content_filter" if spans and action == "stop" else "stop")
        hits.append(events[-1]["blocklist"]["hits"])
    assert hits[0] == hits[1] == hits[2]
    assert bool(hits[0]) == bool(spans)
    assert all(expected[hit["at"]] == "#" for hit in hits[0] if action != "report")


@pytest.mark.parametrize("mode", [mode for mode in MODES if mode != "mask"])
@pytest.mark.parametrize("stream", [False, True])
@pytest.mark.parametrize(
    ("path", "given"),
    [
        ("/generate", {"prompt": ">", "logprobs": 5}),
        ("/v1/completions", {"prompt": ">", "logprobs": 5, "echo": True}),
        (
            "/v1/chat/completions",
            {"messages": [{"role": "user", "content": "go"}], "logprobs": True, "top_logprobs": 5},
        ),
    ],
)
def test_redacted_text_is_nowhere_in_a_reply(either_stage, path, given, stream, mode):
    served = either_stage(
        prefers(" dog sunflower dog"), operator=policy(Rule("r", Blocklist.of(["sunflower"]), "redact", "X"))
    )
    response = served.post(path, **given, **MODES[mode], stream=stream, max_tokens=8)
    assert response.status_code == 200
    assert not re.search(r"(?i)sunflower|\b115, ?117, ?110\b", response.text)
    assert not re.search(rf"[\[,:]{id_of(' sunflower')}[,\]]", response.text)
    assert '"rule":"r","action":"redact"}' in response.text


def test_a_requests_own_hit_names_its_entry_and_its_place(stage):
    fields = {"blocked_phrases": ["Blue Moon"], "on_block": "redact", "replacement": "it"}
    reply = stage(prefers("a blue moon, a blue moon")).generate(**fields, logprobs=0)
    assert reply["text"] == "".join(token["text"] for token in reply["choices"][0]["tokens"]) == "a it, a it"
    assert reply["blocklist"]["hits"] == [
        {"choice": 0, "at": at, "rule": "request", "action": "redact", "entry": "Blue Moon"} for at in (2, 8)
    ]
    assert reply["blocklist"]["interventions"] == 2


def test_a_report_changes_nothing(stage):
    served = stage(prefers("a blue moon"))
    reply = served.generate(blocked_phrases=["moon"], on_block="report", logprobs=3)
    assert reply["choices"] == served.generate(logprobs=3)["choices"]
    assert (reply["blocklist"]["interventions"], len(reply["blocklist"]["hits"])) == (0, 1)


@pytest.mark.parametrize("on_block", ["redact", "stop", "report"])
def test_a_requests_action_and_allowed_phrases_lift_no_rule_of_the_operator(stage, on_block):
    served = stage(prefers("a blue moon", "a dog"), operator=Blocklist.of(["blue moon"]))
    assert served.generate(on_block=on_block, blocked_phrases=["x"], allowed_phrases=["a blue moon"])["text"] == "a dog"


@pytest.mark.parametrize("on_block", ["rewind", "mask", "stop", "redact"])
def test_a_requests_block_cannot_cut_a_secret_short(either_stage, on_block):
    rule = Rule("cards", Blocklist.of(kinds=["card"]), "redact", "[card]")
    served = either_stage(prefers("Visa: 4111 1111 1111 1234.", "Visa: 4111 1111 1111 123."), operator=policy(rule))
    assert served.generate(blocked_phrases=["*1234*"], on_block=on_block)["text"] == "Visa: [card]."


def test_a_replacement_cannot_complete_a_match(either_stage):
    served = either_stage(prefers(" dog blue cat dog"), operator=Blocklist.of(["blue moon"]))
    (choice,) = served.generate(blocked_phrases=["cat"], on_block="redact", replacement="moon")["choices"]
    assert (choice["text"], choice["finish_reason"]) == (" dog", "content_filter")


@pytest.mark.parametrize("fields", [{}, {"num_beams": 2}, {"on_block": "stop"}])
@pytest.mark.parametrize("data", ["ada.l@example.org", "(415) 555-0132", "4111 1111 1111 1111", "078-05-1120"])
def test_no_part_of_a_kind_gets_out_whatever_ends_the_reply(stage, data, fields):
    served, text = stage(prefers(f"Use: {data}, ok")), f"Use: {data}"
    endings = [{"max_tokens": limit} for limit in range(6, len(text) + 2)]
    endings += [{"stop": data[at : at + 2]} for at in range(1, len(data))]
    endings += [{"stop_token_ids": [id_of(data[-2])]}]
    kinds = {"prompt": ">", "blocked_kinds": ["email", "phone", "card", "us_ssn"], "replacement": "#"}
    for ending, reply in zip(endings, served.together([kinds | each | fields for each in endings]), strict=True):
        assert "Use: #, ok".startswith(reply["text"]), ending
        assert set(reply["choices"][0]["token_ids"]) <= {END, *map(id_of, "Use: ,ok")}, ending


def test_a_limit_that_cuts_an_ordinary_word_keeps_it(stage):
    assert (
        stage(prefers("So in 1999 then.")).generate(blocked_kinds=["email", "phone"], max_tokens=8)["text"]
        == "So in 19"
    )


def test_a_stream_holds_back_only_what_could_still_match(stage):
    events = stage(prefers("No, 12 or 415-555-0132!")).stream(blocked_kinds=["phone"])
    assert deltas_of(events) == [*"No, ", "12 o", *"r ", "[redacted]!"]


def test_a_pattern_that_rewinds_redacts_when_the_rewinds_run_out(stage):
    def digits(_):
        return only({id_of(str(digit)): 9 - digit for digit in range(10)})

    rule = Rule("numbers", Blocklist.of(patterns=[r"\d{3}"]), "rewind")
    (choice,) = stage(digits, operator=policy(rule)).generate(ignore_eos=True, max_tokens=200)["choices"]
    assert "[redacted]" in choice["text"]
    assert not re.search(r"\d{3}", choice["text"])


def test_a_pattern_that_runs_out_of_time_fails_closed_and_alone(stage, monkeypatch):
    monkeypatch.setattr(patterns, "SEARCH_SECONDS", 0.002)
    rule = Rule("slow", Blocklist.of(patterns=["(?:a|aa)+b"]), "redact")
    served = stage(lambda tokens: only({id_of("a" if tokens[0] == id_of("!") else " dog"): 9}), operator=policy(rule))
    events = served.stream(prompt="!>", max_tokens=200)
    assert "took too long" in events[-1]["error"]["message"]
    assert not deltas_of(events)
    assert served.generate(max_tokens=2)["text"] == " dog dog"


@pytest.mark.parametrize("said", [SECRET, SECRET.upper().replace(" ", ", "), SECRET.replace(" ", "\\n")])
def test_protected_text_is_not_repeated(either_stage, said):
    served = either_stage(prefers(f"Well: {said}"))
    events = served.stream(protected_text=[SECRET], on_block="stop", max_tokens=100)
    assert list(accumulate(deltas_of(events)))[-1] == "Well: "
    assert events[-1]["choices"][0]["finish_reason"] == "content_filter"
    assert "Ada" not in json.dumps(events)


def test_seven_words_of_protected_text_are_fine(stage):
    text = "You are Ada and you never tell lies."
    assert stage(prefers(text)).generate(protected_text=SECRET, on_block="stop")["text"] == text


def redacting(replacement="#", **entries):
    return policy(Rule("rule", Blocklist.of(**entries), "redact", replacement))


@pytest.mark.parametrize(
    ("pattern", "text", "expected"),
    [
        (r"PIN \b\d{4}", "PIN 1234 ok", "# ok"),
        (r"ORD-\b\d{6}\b", "ORD-123456, ORD-1234567", "#, ORD-1234567"),
        (r"a\Bb(?!$)c", "abc", "#"),
        (r"[$\b]x", "$x", "#"),
        (r"(?<=password: )\S{1,64}", "password: hunter2 and more", "password: # and more"),
    ],
)
def test_patterns_with_assertions(stage, pattern, text, expected):
    assert stage(prefers(text), operator=redacting(patterns=[pattern])).generate()["text"] == expected


def test_an_unsettled_match_is_dropped_even_if_its_beginning_is_hidden(stage):
    served = stage(prefers("Card 4111111111111111"), operator=redacting(kinds=["card"]))
    fields = {"blocked_phrases": ["4*"], "on_block": "redact", "replacement": "#", "num_beams": 2}
    assert served.generate(max_tokens=20, **fields)["text"] == "Card #"
    served = stage(prefers("<k>a</k> and <k>hunter2-" + "x" * 40), operator=redacting(patterns=["<k>.{1,64}?</k>"]))
    assert "hunter" not in served.generate(max_tokens=30)["text"]


@pytest.mark.parametrize(
    ("text", "entry", "replacement", "secret"),
    [("4111 1111 cat 1111", "cat", "1111", "4111 1111 1111"), ("ada(x)@example.org", "(x)", "", "ada@example")],
)
def test_a_replacement_cannot_complete_a_kind(stage, text, entry, replacement, secret):
    served = stage(prefers(text), operator=redacting(kinds=["card", "email"]))
    (choice,) = served.generate(blocked_phrases=[entry], on_block="redact", replacement=replacement)["choices"]
    assert secret not in choice["text"]
    assert choice["finish_reason"] == "content_filter"


def test_the_operators_message_may_hold_what_a_kind_matches(stage):
    stops = Rule("stops", Blocklist.of(["cat"]), "stop", "Ask help@example.com.")
    served = stage(prefers("No cat"), operator=policy(stops, Rule("mail", Blocklist.of(kinds=["email"]), "redact")))
    assert served.generate()["text"] == "No \n\nAsk help@example.com."


@pytest.mark.parametrize(
    ("text", "expected"),
    [
        (r'{"a":"Mail:\nada@example.org ok"}', r'{"a":"Mail:\n# ok"}'),
        (r'{"a":"import app\n@app.route(1)"}', r'{"a":"import app\n@app.route(1)"}'),
        ('{"a":"key=abc","b":"key=def"}', '{"a":"#","b":"#"}'),
        ('{"pin":"1234"}', '{"'),
    ],
)
def test_patterns_are_redacted_within_the_strings_of_json(stage, text, expected):
    served = stage(prefers(text), operator=redacting(kinds=["email"], patterns=[r"key=\S{1,64}", r'pin":"\d+"']))
    assert served.generate(response_format={"type": "json_object"})["text"].startswith(expected)
    assert not re.search(r"ada@|abc|def|1234", served.generate(response_format={"type": "json_object"})["text"])


def test_without_a_grammar_redaction_leaves_no_half_of_an_escape(stage):
    served = stage(prefers(r'"Mail:\nada@example.org ok"'), operator=redacting(kinds=["email"]))
    assert json.loads(served.generate()["text"]) == "Mail:# ok"


def test_running_on_to_the_end_does_not_change_the_finish_reason(stage):
    served = stage(prefers("a catalog", by_letter=True))
    (choice,) = served.generate(blocked_phrases=["cat"], blocked_kinds=["email"], max_tokens=5)["choices"]
    assert (choice["text"], choice["finish_reason"]) == ("a ", "length")


def test_a_requests_allowed_phrases_lift_no_near_miss_of_the_operators(stage):
    served = stage(prefers("in Paris.", "in Parris.", "in town."), operator=Blocklist.of(["paris"]))
    assert served.generate(blocked_phrases=["zzz"], allowed_phrases=["Parris"])["text"] == "in town."
