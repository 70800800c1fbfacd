"""The search that the guard and `bridle check` rest on, against the definitions in tests/."""

import json
import random
from pathlib import Path

import pytest

from decoding.matching.folding import fold, origins
from decoding.matching.letters import Outline, bare, letters_of
from decoding.matching.search import ListSearch
from decoding.matching.spans import Status
from decoding.rules.blocklist import Blocklist
from tests import forms_rule, rule

FORMS = json.loads(Path(__file__).with_name("forms.json").read_text("utf-8"))
WORDS = json.loads(Path(__file__).with_name("cases.json").read_text("utf-8"))
PIECES = [*"abcsABe  -*.'1+", "es", "ab", "\u0430", "é", "\\n", "\\u0061", "\\", "<b>", "北"]


def search(entries, match="forms", **more):
    return ListSearch(Blocklist.of(entries, match=match, **more), match_accents=False)


def found(text, entries, match="forms", **more):
    return list(dict.fromkeys(text[start:end] for start, end, *_ in search(entries, match, **more).matches(text)))


@pytest.mark.parametrize("case", FORMS, ids=lambda case: ascii(case["output"]))
def test_the_examples_of_forms(case):
    assert bool(found(case["output"], [case["entry"]])) == case["blocked"]
    assert forms_rule.is_blocked(case["output"], [case["entry"]]) == case["blocked"]


def test_the_examples_of_words_and_forms_takes_all_that_words_does():
    for case in WORDS:
        for match in ("words", "forms") if case["blocked"] else ("words",):
            spans = search([case["entry"]], match).scan(case["output"], 0, case.get("prompt", ""))
            assert any(span.is_match for span in spans) == case["blocked"], case


@pytest.mark.parametrize(
    ("entry", "text", "expected"),
    [
        ("C++", "c is not C++", ["C++"]),
        (".NET", "a net, and .net", [".net"]),
        ("vienna", r'"Stops:\nVienna"', ["Vienna"]),
        ("vienna", r'"\u0056ienna"', [r"\u0056ienna"]),
        ("vienna", r'"C:\\nvienna"', []),
        ("😀", r'"\ud83d\ude00"', [r"\ud83d\ude00"]),
        ("کیک", "یک كيك", ["كيك"]),
        ("***", "a * b", ["*"]),
        (r"\d{3}", "123", []),
    ],
)
@pytest.mark.parametrize("match", ["words", "forms"])
def test_marks_escapes_and_persian_letters(entry, text, expected, match):
    assert found(text, [entry], match) == expected


@pytest.mark.parametrize(
    ("entry", "allowed", "text", "expected"),
    [
        ("apple", "apple pie", "an apple pie, an Apple piece", ["Apple"]),
        ("paris", "plaster of Paris", "plaster of paris from Paris", ["Paris"]),
        ("京都", "東京都", "東京都", []),
        ("京都", "東京都", "西京都", ["京都"]),
        ("apple", "apple pie", "two apple pies", []),
    ],
)
def test_allowed_phrases(entry, allowed, text, expected):
    assert found(text, [entry], allowed=[allowed]) == expected


def random_case(rng):
    texts = ("".join(rng.choices([*"abcsAB1", "ab", " ", "'", "+"], k=rng.randint(1, 4))).strip() for _ in range(4))
    entries = [rng.choice(["{}", "{}", "{}", "{}*", "*{}"]).format(text) for text in texts if text]
    disguises = [rng.choice(["", "-", " ", "*"]).join(entry.strip("*")) for entry in entries]
    return entries, "".join(rng.choices(PIECES + disguises, k=rng.randint(1, 12)))


@pytest.mark.parametrize("match", ["words", "forms"])
def test_a_search_equals_the_definition(match):
    rng, definition = random.Random(0), rule if match == "words" else forms_rule
    verdicts = []
    for _ in range(1500):
        entries, text = random_case(rng)
        for entry in entries:
            verdicts.append(definition.is_blocked(text, [entry]))
            assert bool(found(text, [entry], match)) == verdicts[-1], (entry, text)
    assert 0.1 < sum(verdicts) / len(verdicts) < 0.9


@pytest.mark.parametrize("match", ["words", "forms"])
def test_what_is_certain_stays_and_every_match_was_announced(match):
    rng = random.Random(1)
    for _ in range(300):
        entries, text = random_case(rng)
        each = search(entries, match)
        final = each.matches(text)
        for end in range(1, len(text)):
            so_far = each.scan(text[:end])
            for span in so_far:
                assert span.status is not Status.CERTAIN or any(span.overlaps(it) for it in final), (entries, text, end)
            later = {span[:2] for span in each.scan(text, end) if span.is_match}
            assert later == {span[:2] for span in final if span.end > end}, (entries, text, end)


def test_a_match_leaves_the_tags_around_it_alone():
    assert found("<b>Wal</b>mart</i> or <b>Walmart</b>.", ["walmart"]) == ["Wal</b>mart", "Walmart"]


@pytest.mark.parametrize("entry", ["It goes without saying…", "It goes without saying ...", "…goes without saying…"])
@pytest.mark.parametrize("match", ["words", "forms"])
def test_an_ellipsis_at_an_end_of_an_entry_stands_for_the_rest_of_a_sentence(entry, match):
    assert found("It goes without saying that", [entry], match)
    assert found("Wait... and wait", ["...", "wait...*"], match) == ["Wait...", "..."]


@pytest.mark.parametrize(
    ("entry", "text", "is_blocked"),
    [
        ("U.S. Bank", "Please call us. Bank holidays are excluded", False),
        ("Be.Live", "Let it be. Live music follows", False),
        ("U.S. Bank", "at US. Bank", True),
        ("U.S. Bank", "at us bank", True),
        ("J.K. Rowling", "by j. k. Rowling", True),
        ("St. Louis", "in St. Louis", True),
        ("Amazon.com", "on Amazon. com", True),
        ("Walmart", "see #walmartdeals", True),
        ("Walmart", "ask @walmarthelp", True),
        ("Amazon", "the amazonian", False),
        ("Paris", "#parish", False),
        ("U.S.", "Please contact us.", False),
        ("U.S.", "Made in the US.", True),
        ("M&S", "It takes 5 ms", False),
        ("M&S", "at ms.com", True),
        ("we're", "we were", False),
        ("Macy's", "at macys", True),
    ],
)
def test_forms_leave_ordinary_text_alone_and_reach_into_hashtags(entry, text, is_blocked):
    assert bool(found(text, [entry])) == forms_rule.is_blocked(text, [entry]) == is_blocked


def test_the_quick_readings_equal_the_slow_ones():
    rng, pieces = random.Random(2), [*PIECES, *"\n\t_\x01\u200bßﬁ…", "PayPal", "x" * 30]
    for _ in range(1000):
        text = "".join(rng.choices(pieces, k=rng.randint(1, 12)))
        grown = [len(fold(text[: at + 1])) - len(fold(text[:at])) for at in range(len(text))]
        assert origins(text) == [at for at, count in enumerate(grown) for _ in range(count)], text
        letters, outline = letters_of(text, False), Outline(text, False)
        assert outline.text == letters.text == bare(text, False)
        assert outline.edges == [at for at, is_edge in enumerate(letters.edges) if is_edge], text
        if letters.text:
            start = rng.randrange(len(letters.text))
            part, first = outline.around(start, start + 1)
            assert part.places == letters.places[first : first + len(part.places)], text
            assert part.gaps[start - first : start - first + 2] == letters.gaps[start : start + 2], text


def test_forms_finds_each_match_of_words_in_a_long_text():
    rng = random.Random(3)
    for _ in range(100):
        entries, text = random_case(rng)
        text = "".join(rng.choices([text, " and so on", "\n", *PIECES], k=80))
        words, forms = ({span[:2] for span in search(entries, each).matches(text)} for each in ("words", "forms"))
        assert words <= forms, (entries, text)
