"""Stop strings, broken characters, penalties and lengths."""

import pytest

from tests.scripted import END, deltas_of, id_of, only, rambles, says

CAT, DOG = id_of(" cat"), id_of(" dog")


def test_no_part_of_a_stop_string_is_streamed(stage):
    events = stage(says(" dogEND NOW dog")).stream(stop="END NOW")
    assert deltas_of(events) == [" dog"]
    assert events[-1]["choices"][0]["finish_reason"] == "stop"


def test_the_start_of_a_stop_string_is_sent_when_the_tokens_run_out(stage):
    events = stage(says(" dogEND NOW dog")).stream(stop="END NOW", max_tokens=3)
    assert deltas_of(events) == [" dog", "END NO"]
    assert events[-1]["choices"][0]["finish_reason"] == "length"


def test_the_earliest_of_several_stop_strings_wins(stage):
    assert stage(says(" catalog")).generate(stop=["log", "tal"])["text"] == " ca"


@pytest.mark.parametrize(
    ("data", "max_tokens", "expected"),
    [
        ("a😀b".encode(), 9, ["a", "😀", "b"]),
        ("a😀b".encode(), 3, ["a", "\ufffd"]),
        (b"\xff\xfe\xf0\xf0\xf0a", 9, ["\ufffd", "\ufffd", "\ufffd", "\ufffd", "\ufffda"]),
    ],
)
def test_only_whole_characters_are_streamed(stage, data, max_tokens, expected):
    assert deltas_of(stage(says(data)).stream(max_tokens=max_tokens)) == expected


@pytest.mark.parametrize(
    ("fields", "expected"),
    [
        ({}, [CAT, CAT, CAT, CAT]),
        ({"logit_bias": {DOG: 1.1}}, [DOG, DOG, DOG, DOG]),
        ({"presence_penalty": 1.1}, [CAT, DOG, CAT, CAT]),
        ({"frequency_penalty": 0.6}, [CAT, CAT, DOG, CAT]),
        ({"repetition_penalty": 1.5}, [CAT, DOG, CAT, CAT]),
        ({"repetition_penalty": 1.5, "prompt": [CAT]}, [DOG, CAT, CAT, CAT]),
        ({"presence_penalty": 1.1, "prompt": [CAT]}, [CAT, DOG, CAT, CAT]),
        ({"temperature": 5, "top_k": 1}, [CAT, CAT, CAT, CAT]),
        ({"temperature": 1, "min_p": 0.5}, [CAT, CAT, CAT, CAT]),
    ],
)
def test_penalties_bias_and_filters(stage, fields, expected):
    reply = stage(lambda _: only({CAT: 4, DOG: 3})).generate(max_tokens=4, **fields)
    assert reply["choices"][0]["token_ids"] == expected


@pytest.mark.parametrize(
    ("fields", "ids", "text", "reason"),
    [
        ({}, [END], "", "stop"),
        ({"min_tokens": 2}, [DOG, DOG, END], " dog dog", "stop"),
        ({"ignore_eos": True}, [DOG] * 4, " dog" * 4, "length"),
        ({"ignore_eos": True, "stop_token_ids": [DOG]}, [DOG], "", "stop"),
        ({"ignore_eos": True, "stop": "dog", "min_tokens": 2}, [DOG] * 3, " dog dog ", "stop"),
    ],
)
def test_how_a_text_ends(stage, fields, ids, text, reason):
    (choice,) = stage(lambda _: only({END: 9, DOG: 3})).generate(max_tokens=4, **fields)["choices"]
    assert (choice["token_ids"], choice["text"], choice["finish_reason"]) == (ids, text, reason)


def test_a_seed_gives_one_text_and_is_reported(stage):
    served, fields = stage(rambles(1)), {"temperature": 1, "max_tokens": 10, "n": 3}
    zero, again, one, *unseeded = served.together([{"prompt": ">", "seed": s} | fields for s in (0, 0, 1, None, -1)])
    assert zero == again == served.generate(seed=0, **fields)
    assert len({choice["text"] for reply in (zero, one, *unseeded) for choice in reply["choices"]}) == 12
    assert served.generate(seed=unseeded[0]["seed"], **fields) == unseeded[0]
