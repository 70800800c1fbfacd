"""The guard on plain text: however the text is cut into chunks, the same comes out."""

import pickle
import random
import subprocess
import sys

import pytest
import regex

from decoding.guard import guard as guard_module
from decoding.guard.guard import Guard
from decoding.guard.scanner import Scanner
from decoding.matching.patterns import check_pattern
from decoding.matching.search import ListSearch
from decoding.rules.blocklist import Blocklist, BlocklistError
from decoding.rules.rule import Rule

ENTRIES = ["cat", ".NET", "C++", "blue moon", "PayPal", "*ab", "café*", "北京", "moon cat", "(x)"]
PIECES = [
    *ENTRIES,
    *" -.*+\\\n\"'s1N",
    "cat",
    "Pay",
    ".N-ET",
    "</b>",
    "ET",
    "\\n",
    "\\u0063at",
    "<b>",
    "\u200b",
    "\u0301",
    "c\u0430t",
    " pie",
]
PIECES += ["ada@ex.org", "555-0132", "4111 ", "1111 ", "key=", '":"', '{"']
ATOMS = [*"aab1\n", r"\d", r"\s", r"\w", ".", "[ab$]", r"[[:alpha:]$]", r"\R", r"\X", "(?:a|ab)", r"(\w)\1", "(?>a+)"]
ASSERTIONS = [r"\b", r"\B", "$", "^", r"\Z", r"\A", r"\m", r"\M", "(*SKIP)", "(*PRUNE)", "(*F)"]


def scanner(*rules, in_json=False):
    return Scanner([(rule, ListSearch(rule.blocklist, False)) for rule in rules], in_json=in_json)


def guarded(chunks, *scanners):
    """Each chunk meets a new guard, as it may in the server."""
    text, hits, state = "", [], None
    for chunk in [*chunks, None]:
        guard = Guard(*scanners, state=state)
        release = guard.finish() if chunk is None else guard.feed(chunk)
        text, hits, state = text + release.text, hits + list(release.hits), pickle.loads(pickle.dumps(guard.state))
        if release.is_stopped:
            break
    return text, hits, release.is_stopped


def redacted(pattern, chunks):
    return guarded(chunks, scanner(Rule("r", Blocklist.of(patterns=[pattern]), "redact", "#")))[0]


def check_chunks_make_no_difference(seed):
    rng = random.Random(seed)

    def rule(name, **more):
        listed = Blocklist.of(rng.sample(ENTRIES, 3), match=rng.choice(["words", "forms"]), **more)
        return Rule(name, listed, rng.choice(["redact", "redact", "rewind", "report", "stop"]), rng.choice(["#", ""]))

    in_json = rng.random() < 0.2
    data = rule("data", kinds=["email", "phone", "card"], patterns=[r"key=\S{1,9}"])
    scanners = scanner(rule("a", allowed=["cat pie"]), data, in_json=in_json), scanner(rule("request"), in_json=in_json)
    pieces = [piece.strip("*") or piece for piece in rng.choices(PIECES, k=rng.randint(1, 12))]
    whole = guarded(["".join(pieces)], *scanners)
    assert guarded("".join(pieces), *scanners) == whole == guarded(pieces, *scanners), "".join(pieces)
    return bool(whole[1])


def check_a_pattern_is_refused_or_right(seed):
    rng = random.Random(seed)

    def part(depth):
        kind = rng.randrange(7 if depth else 5)
        if kind < 5:
            return rng.choice(ATOMS) + rng.choice(["", "", "", "?", "{1,2}", "+?"]) if kind else rng.choice(ASSERTIONS)
        return f"({rng.choice(['?=', '?!', '?<=', '?<!', '?:a|'])}{part(depth - 1)}{part(depth - 1)})"

    pattern = rng.choice(["", "", "(?m)", "(?s)", "(?w)", "(?V1)"]) + "".join(part(2) for _ in range(rng.randint(1, 4)))
    try:
        check_pattern(pattern)
    except BlocklistError:
        return False
    for _ in range(6):
        text = "".join(rng.choices("aab1 \n\r'", k=rng.randint(1, 8)))
        expected = [found.start() for found in regex.finditer(pattern, text) if found[0]]
        if not any(not found[0] for found in regex.finditer(pattern, text)):
            _, hits, _ = guarded(text, scanner(Rule("r", Blocklist.of(patterns=[pattern]), "report")))
            assert [hit.source_at for hit in hits] == expected, (pattern, text)
    return True


def test_chunks_make_no_difference():
    assert sum(map(check_chunks_make_no_difference, range(250))) > 150


def test_a_pattern_is_refused_or_finds_in_a_stream_what_it_finds_in_the_whole_text():
    assert sum(map(check_a_pattern_is_refused_or_right, range(400))) > 100


@pytest.mark.parametrize(
    ("pattern", "text", "expected"),
    [
        (r"\d{4}(?!$)", "pin 1234\nok", "pin #\nok"),
        (r"\d{4}$", "in 1999\nmore", "in 1999\nmore"),
        (r"\d{4}$", "in 1999\n", "in #\n"),
        (r"(?m)\d{4}$", "in 1999\nmore", "in #\nmore"),
        (r"[a-z]+?(?<!aa)\b", "aab", "#"),
        (r"(?<!a$)\nb", "a\nb", "a#"),
        (r"a[[:alpha:]$]b", "a$b acb a1b", "# # a1b"),
        (r"(?V1)a[[a-z$]--[c]]b", "a$b acb", "# acb"),
        ("(?x) a \\b  # costs $5 [or so", "a ab", "# ab"),
    ],
)
def test_assertions_at_the_end_of_growing_text(pattern, text, expected):
    check_pattern(pattern)
    assert redacted(pattern, text) == redacted(pattern, [text]) == expected


@pytest.mark.parametrize("pattern", [r"a(*SKIP)c|ab", r"a(*PRUNE)b", r"(?w)a\b", r"\m(?<=\p{L}+)b"])
def test_a_pattern_that_a_stream_cannot_follow_is_refused(pattern):
    with pytest.raises(BlocklistError, match="a stream cannot"):
        check_pattern(pattern)


def test_a_steered_rules_match_is_redacted():
    text, (hit,), _ = guarded("a cat sat", scanner(Rule("r", Blocklist.of(["cat"]), "rewind")))
    assert (text, hit.action, hit.at) == ("a [redacted] sat", "redact", 2)


def test_its_state_stays_small_and_remembers_an_open_json_string(monkeypatch):
    monkeypatch.setattr(guard_module, "CONTEXT", 300)
    guard = Guard(scanner(Rule("r", Blocklist.of(["cat"]), "redact", '"pet"'), in_json=True))
    text = "".join(guard.feed(chunk).text for chunk in ['{"a":"', *['so \\"on\\" '] * 500, 'cat"}'])
    assert text.endswith(' \\"pet\\""}')
    assert len(pickle.dumps(guard.state)) < 2500


def test_it_is_imported_without_torch_or_ray():
    script = "import sys, decoding.guard.guard; sys.exit(bool({'torch', 'ray'} & set(sys.modules)))"
    assert subprocess.run([sys.executable, "-c", script]).returncode == 0


def test_in_json_a_backslash_that_begins_no_escape_hides_nothing():
    rules = scanner(Rule("r", Blocklist.of(kinds=["email"]), "redact", "#"), in_json=True)
    assert guarded([r'Dir: "C:\ada@example.org'], rules)[0] == r'Dir: "C:\#'
