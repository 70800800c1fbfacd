"""`from decoding import Guard`, and the streams that it shares with the proxy."""

import asyncio
import random
import subprocess
import sys
from concurrent.futures import ThreadPoolExecutor

import pytest

from decoding import Guard
from decoding.guard.streams import Stream
from decoding.guard.texts import Searches
from decoding.matching.search import ListSearch
from decoding.rules.blocklist import Blocklist
from decoding.rules.rule import Rule

POLICY = f"""
format: 1
tenants:
  support: {{key_sha256: {"a" * 64}}}
rules:
  - {{name: personal data, kinds: [email, card], except_tools: [pay]}}
  - {{name: rivals, phrases: [Walmart, blue moon]}}
  - {{name: refunds, phrases: [full refund], tenants: [support], action: stop, message: Ask a person.}}
  - {{name: keys, phrases: [hunter2], parts: [input], action: stop, message: No passwords.}}
"""
PIECES = [
    "Wal",
    "mart",
    "-",
    " ",
    "s",
    "blue",
    " moon",
    "ada",
    "@",
    "example.org",
    "4111 ",
    "1111 ",
    "full refund",
    ".",
]


@pytest.fixture(scope="module")
def policy(tmp_path_factory):
    (path := tmp_path_factory.mktemp("policy") / "policy.yaml").write_text(POLICY)
    return path


@pytest.fixture(scope="module")
def guard(policy):
    return Guard(policy, tenant="support")


def test_a_policy_file_and_its_tenants(policy, guard):
    result = guard.check("Mail ada@example.org")
    assert (result.text, result.stopped) == ("Mail [redacted]", False)
    assert result.hits == [{"at": 5, "rule": "personal data", "action": "redact"}]
    result = guard.check("Yes. A full refund is due")
    assert (result.text, result.stopped) == ("Yes. A \n\nAsk a person.", True)
    assert Guard(str(policy)).check("A full refund").text == "A full refund"


def test_parts_and_tools(guard):
    assert guard.check("hunter2").text == "hunter2"
    result = guard.check("Use hunter2 now", part="input")
    assert (result.text, result.stopped, result.message) == ("Use ", True, "No passwords.")
    arguments = '{"to": "ada\\u0040example.org"}'
    assert guard.check(arguments, "arguments").text == '{"to": "[redacted]"}'
    assert guard.check(arguments, "arguments", tool="pay").text == arguments


def test_a_requests_fields_come_after_the_policy_and_have_no_limit_on_their_size(policy):
    phrases = {"Paris", "example", *(f"word{number}x" for number in range(12_000))}
    result = Guard(policy, blocked_phrases=phrases, private_values={"NAME": "Ana"}).check("Ana, a@example.org, Paris")
    assert result.text == "[NAME], [redacted], [redacted]"
    assert [hit.get("entry") or hit.get("label") for hit in result.hits] == ["NAME", None, "Paris"]
    assert Guard(blocked_phrases=["Paris"]).check("To Paris", part="input").text == "To [redacted]"


@pytest.mark.parametrize(
    ("fields", "cause"),
    [
        ({}, "needs a policy"),
        ({"blocked_phrases": "Paris"}, "valid list"),
        ({"blocked_phrase": ["Paris"]}, "blocked_phrase\n"),
        ({"blocked_phrases": ["a", " "]}, r"blocked_phrases\[1\]"),
        ({"blocked_kinds": ["emails"]}, "'email'"),
        ({"blocked_phrases": [], "tenant": "sales"}, "no tenant 'sales'"),
        ({"policy": "missing.yaml"}, "missing.yaml"),
    ],
)
def test_a_mistake_is_named(fields, cause):
    with pytest.raises(ValueError, match=cause):
        Guard(**fields)


def test_what_is_no_text_is_refused(guard):
    with pytest.raises(TypeError, match="bytes"):
        guard.check(b"Walmart")
    with pytest.raises(TypeError, match="NoneType"):
        list(guard.stream(["a", None]))
    with pytest.raises(ValueError, match="part is 'output'"):
        guard.check("a", part="output")


def test_pieces_join_to_the_whole_on_threads_that_share_a_guard(guard):
    def case(seed):
        rng, hits = random.Random(seed), []
        text = "".join(rng.choices(PIECES, k=14))
        cuts = sorted(rng.choices(range(len(text) + 1), k=rng.choice([1, 5, 40])))
        chunks = [text[start:end] for start, end in zip([0, *cuts], [*cuts, None], strict=True)]
        whole = guard.check(text)
        assert ("".join(guard.stream(chunks, on_hit=hits.append)), hits) == (whole.text, whole.hits), chunks
        return bool(hits)

    with ThreadPoolExecutor(4) as threads:
        assert sum(threads.map(case, range(150))) > 50


def test_a_stream_holds_only_an_opening_and_never_gives_it_after_a_failure():
    async def chunks():
        yield "Go to Wal"
        raise ConnectionError

    async def read():
        async for piece in Guard(blocked_phrases=["Walmart"]).astream(chunks()):
            pieces.append(piece)

    pieces = []
    with pytest.raises(ConnectionError):
        asyncio.run(read())
    assert pieces == ["Go to "]


def test_a_character_may_be_cut_in_half(guard):
    assert "".join(guard.stream(["\ud835", "\udc16almart \ud83d", "\ude00 \ud83d"])) == "[redacted] 😀 \ufffd"


def test_small_chunks_cost_no_more_late_in_a_text_than_early(monkeypatch):
    """It counts the characters that are searched, in a text that could stay an opening for ever."""
    read, scan = [], ListSearch.scan

    def counting(self, text, since=0, lead=""):
        read.append(len(text) - since)
        return scan(self, text, since, lead)

    def cost(length):
        read.clear()
        assert "".join(guard.stream("blue" + " " * length + "moon")) == "[redacted]"
        return sum(read)

    guard = Guard(blocked_phrases=["blue moon"], match="words")
    monkeypatch.setattr(ListSearch, "scan", counting)
    assert cost(16_000) < 1.5 * cost(2000)


def test_it_is_imported_without_torch_ray_or_numpy():
    script = "import sys; from decoding import Guard; Guard(blocked_kinds=['phone']).check('a')\n"
    script += "sys.exit(bool({'torch', 'ray', 'numpy'} & set(sys.modules)))"
    assert subprocess.run([sys.executable, "-c", script]).returncode == 0


def stream():
    return Stream(Searches().guard([Rule("r", Blocklist.of(["Starbucks", "So. Cal"], kinds=["email", "card"]))]))


@pytest.mark.parametrize(
    ("text", "ending", "expected"),
    [
        ("Pay 4111 1111 1111", {}, "Pay 4111 1111 1111"),
        ("Pay 4111 1111 1111", {"is_cut": True}, "Pay "),
        ("Pay 4111 1111 1111", {"stops": ["\n", " 1111"]}, "Pay "),
        ("Mail ada@example", {"stops": ["."]}, "Mail "),
        ("At Starb", {"stops": ["ucks"]}, "At "),
        ("At Paris.", {"stops": ["END", "\n", "."]}, "At Paris."),
        ("It is 1234567", {"stops": ["\n", "User:"]}, "It is 1234567"),
    ],
)
def test_a_text_that_was_cut_gives_no_match_away(text, ending, expected):
    cut = stream()
    assert cut.feed(text).text + cut.finish(**ending).text == expected


@pytest.mark.parametrize(
    ("before", "early", "after", "expected"),
    [
        ("I think so.", "think so.", " Yes", "I think so. Yes"),
        ("I think so.", "think so.", " Cal is", "I think so.[redacted] is"),
        ("At Starb", "", "ucks", "At [redacted]"),
        ("Mail ada@example.", "", "org", "Mail [redacted]"),
    ],
)
def test_a_pause_shows_only_the_plain_end_of_a_sentence(before, early, after, expected):
    each = stream()
    pieces = [it.text for it in (each.feed(before), each.pause(), each.pause(), each.feed(after), each.finish())]
    assert (pieces[1], "".join(pieces)) == (early, expected)
