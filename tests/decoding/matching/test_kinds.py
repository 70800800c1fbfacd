"""Each kind of personal data, as people write it, and what only looks like it."""

import random
import re
import subprocess
import sys
from pathlib import Path
from typing import get_args

import pytest

from decoding.guard import guard as guard_module
from decoding.guard.guard import Guard
from decoding.guard.scanner import Scanner
from decoding.matching.kinds.search import FAR_REACH
from decoding.matching.search import ListSearch
from decoding.matching.spans import Status
from decoding.rules.blocklist import Blocklist, Kind
from decoding.rules.rule import Rule

WRITTEN = {
    "email": """a@example.com | John.Smith@Example.COM | jane_doe@example.org | j-d@mail.example.co.uk
        | x+tag@example.net | o'brien@example.ie | 123@example.com | first.middle.last@example.edu | info@my-co.example
        | me@example.museum | józef@example.pl | иван@пример.рф | user@münchen.example | a.b-c_d+e@example.io
        | bob＠example.com | bob[at]example.com | bob [at] example [dot] com | bob(at)example(dot)org
        | bob {at} example.com | bob [AT] example [DOT] net | sales@123.example | u%x@example.com | q@x.co
        | support@a.b.c.d.example.com | no-reply@example.gov | MARY@EXAMPLE.ORG | dev.ops@example.technology
        | n.o’neil@example.ie | li.wei88@example.cn | user@xn--bcher-kva.example | anna@example.com.au""",
    "phone": """415-555-0132 | (415) 555-0132 | (415)555-0132 | 415.555.0132 | 415 555 0132 | 4155550132 | 14155550132
        | 1-415-555-0132 | 1 (415) 555-0132 | +1 415 555 0132 | +1-415-555-0132 | +14155550132 | +1 (415) 555-0132
        | +1.415.555.0132 | 555-0132 | 415/555-0132 | 415–555–0132 | 415 - 555 - 0132 | 415-555-0132 x12
        | 415-555-0132 ext. 204 | 1-800-FLOWERS | +44 20 7946 0958 | +44 (0)20 7946 0958 | 020 7946 0958
        | (020) 7946 0958 | 07700 900123 | 01 99 00 12 34 | 01.99.00.12.34 | +33 1 99 00 12 34 | +49 30 901820
        | 030/9018200 | 0044 20 7946 0958 | (+61) 2 5550 1234 | +91 98765 43210 | +81-3-1234-5678""",
    "card": """4111111111111111 | 4111 1111 1111 1111 | 4111-1111-1111-1111 | 4111.1111.1111.1111 | 4222222222222
        | 4111 - 1111 - 1111 - 1111 | 4111–1111–1111–1111 | 4012888888881881 | 4242 4242 4242 4242 | 4000056655665556
        | 5555555555554444 | 5555 5555 5555 4444 | 5105-1051-0510-5100 | 5200828282828210 | 2223003122003222
        | 2223 0031 2200 3222 | 378282246310005 | 3782 822463 10005 | 3714-496353-98431 | 371449635398431
        | 6011111111111117 | 6011 0009 9013 9424 | 30569309025904 | 3056 930902 5904 | 3530111333300000
        | 3566 0020 2036 0505 | 6200000000000005 | 6205500000000000004 | 1234-5678-9012-3456 | 4111-1111-1111-1112
        | 4111\xa01111\xa01111\xa01111 | 6205 5000 0000 0000 004""",
    "us_ssn": """123-45-6789 | 078-05-1120 | 219-09-9999 | 001-01-0001 | 899-99-9999 | 987-65-4320 | 000-12-3456
        | 123 45 6789 | 078 05 1120 | 123.45.6789 | 219.09.9999 | 123–45–6789 | 123—45—6789 | 123\u201145\u20116789
        | 123−45−6789 | 123 - 45 - 6789 | 123\xa045\xa06789 | 123\u200945\u20096789 | SSN «123456789»
        | SSN: «078051120» | ssn=«123456789» | SSN#«123456789» | "ssn": "«123456789»" | **SSN:** «123456789»
        | Social Security number: «123456789» | social security number is «123456789» | Social Security No. «123456789»
        | social security # «123456789» | SSN is «123456789» | SSN («123456789»)
        | SSN «123-456789» | １２３-４５-６７８９""",
}
NUMBERS = """1999 | 1990-2000 | 2019–2024 | 2024-03-15 | 03/15/2024 | 01.02.2024 | 05-06-2024 | 10:30 | 09:15:30 | 9-5
    | $1,299.99 | $4155550132 | €1.234.567,89 | 1,000,000 | 3.14159265358979 | 0.4111111111111111 | 42 | 100-200
    | 500-1000 | 192.168.100.200 | 10.0.0.1 | v1.2.3 | 94107-1234 | 1920x1080 | 12 345 678 | 299792458 | 1700000000
    | 1700000000000 | 978-0-306-40615-7 | 2020 2021 2022 2023 | 1000 2000 3000 4000 | 1 2 3 4 5 6 7 8 9 10
    | +5 degrees | 2+2=4 | +12.5% | ORD-555-0132 | 37.7749295, -122.4194155 | 007 | 2024-03-15T10:30:00+01:00"""
ALIKE = {
    "email": """@handle | follow @example.com | a@b | user@localhost | logo@2x.png | icon@3x.jpg | react@18.2.0
        | pkg@latest | meet @ 5.30 | 5 @ 2.50 each | example.com | www.example.com/a | look at example.com | @property
        | @app.route | a @ b.T | me at home. Then | HEAD@{1} | C@t | p@ssw0rd | 10@5.99 | root@host:~ | "$@" | @@version
        | user@ | name@.com | a@b.c | @media (min-width) | [at] home | the dot com era | x@1.2.3.4""",
    "phone": NUMBERS,
    "card": NUMBERS + " | 4111111111111112 | 415-555-0132",
    "us_ssn": NUMBERS + " | 123456789 | 415-555-0132 | 1123-45-6789 | 123-45-67890",
}


def cases(table):
    return [(kind, each.strip(" \n")) for kind, text in table.items() for each in text.split("|")]


def search(kind):
    return ListSearch(Blocklist.of(kinds=[kind]), match_accents=False)


@pytest.mark.parametrize("kind", WRITTEN)
def test_there_are_enough_cases(kind):
    assert min(len(table[kind].split("|")) for table in (WRITTEN, ALIKE)) >= 30


@pytest.mark.parametrize(("kind", "written"), cases(WRITTEN))
def test_all_of_it_matches_and_none_of_it_could_have_been_sent(kind, written):
    """Where a label must stand before it, the data itself is in «»."""
    label, _, rest = written.rpartition("«")
    data, _, after = rest.partition("»")
    for before, end in (("", ""), ("Here: ", ". Bye"), ("[", "], or\n")):
        start = len(before + label)
        text = before + label + data + after + end
        assert [text[span.start : span.end] for span in search(kind).matches(text)] == [data]
        for cut in range(start + 1, start + len(data) + 1):
            assert any(span.start <= start for span in search(kind).scan(text[:cut])), text[:cut]


@pytest.mark.parametrize(("kind", "harmless"), cases(ALIKE))
def test_a_look_alike_is_left_alone(kind, harmless):
    assert not search(kind).matches(harmless)
    assert not [span for span in search(kind).scan(f"It is {harmless}, you see! ") if span.status is not Status.OPENING]


@pytest.mark.parametrize("kind", ["phone", "card", "us_ssn"])
def test_prose_is_not_held_back(kind):
    assert not search(kind).scan("In 1999 we paid $5 for it, and so")


@pytest.mark.parametrize(
    ("kind", "text", "expected"),
    [
        ("phone", "Ada,42,415-555-0132,415-555-0133,7", ["415-555-0132", "415-555-0133"]),
        ("phone", "Phone #415-555-0132—24 hours", ["415-555-0132"]),
        ("phone", "020 7946 0958 020 7946 0959", ["020 7946 0958 020 7946 0959"]),
        ("card", "7,4111111111111111,12/27", ["4111111111111111"]),
        ("card", "card 2024 4111 1111 1111 1234", ["2024 4111 1111 1111 1234"]),
        ("us_ssn", "7,123-45-6789", ["123-45-6789"]),
        ("email", r"ada\_lovelace@example.org", [r"ada\_lovelace@example.org"]),
        ("email", "ติดต่อada@example.com으로", ["ada@example.com"]),
    ],
)
def test_it_is_found_whole_among_its_neighbours(kind, text, expected):
    assert [text[span.start : span.end] for span in search(kind).matches(text)] == expected


def in_context():
    """Each line of the file as its kind, its text and the values in it."""
    lines = Path(__file__).with_name("kinds.txt").read_text("utf-8").replace("¦", "\u200b").replace("¬", "\xad")
    for line in (line for line in lines.splitlines() if line and line[0] != "#"):
        kind, marked = line.replace("⏎", "\n").split(" ", 1)
        yield kind, re.sub("[«»]", "", marked), re.findall("«(.*?)»", marked, re.DOTALL)


IN_CONTEXT = list(in_context())
RANDOM = "aB3dE6gH9jK2mN5pQ8sT1vW4yZ7cF0hL3nR6uX9b"
KEY_LINES = ["MIIEvQIBADAN" + RANDOM + "+/9w0BAQEFAA", RANDOM[::-1] + "Q/" + RANDOM[:22], "kZ3w=="]
BEGIN, END = (f"-----{edge} RSA PRIVATE KEY-----" for edge in ("BEGIN", "END"))
SECRETS = [
    *(prefix + RANDOM for prefix in ("sk-", "sk-proj-", "sk-ant-api03-", "sk_live_", "ghp_", "glpat-", "hf_", "AIza")),
    "xoxb-" + "1234567890-" * 2 + RANDOM[:24],
    "AKIA" + RANDOM[:16].upper(),
    f"SG.{RANDOM[:22]}.{RANDOM}",
    f"eyJhbGciOiJIUzI1NiJ9.eyJzdWIiOiIxIn0.{RANDOM}_-",
    *(gap.join([BEGIN, *KEY_LINES, END]) for gap in ("\n", "\r\n", "\\n", " ", "\n    ", '\\n" +\n  "', "\n> ")),
    "\n".join([BEGIN, "Proc-Type: 4,ENCRYPTED", "DEK-Info: AES-128-CBC,0F1E", "", *KEY_LINES, END]),
    "\n".join([BEGIN, "MIIEow...", "(more lines)", END]),
    "\n".join([BEGIN, *KEY_LINES]),
]


def every_kind(allowed=()):
    return ListSearch(Blocklist.of(kinds=get_args(Kind), allowed=allowed, match="forms"), match_accents=False)


def guarded(chunks, search, replacement="#"):
    guard = Guard(Scanner([(Rule("data", Blocklist.of(), "redact", replacement), search)]))
    releases = [*map(guard.feed, chunks), guard.finish()]
    assert not any(each.is_stopped for each in releases), chunks
    return "".join(each.text for each in releases)


def test_context_decides():
    search, wrong = every_kind(), []
    for kind, text, values in IN_CONTEXT:
        spans = search.matches(text)
        found = {text[span.start : span.end] for span in spans if span.entry == kind}
        strays = [span for span in spans if not any(text[span.start : span.end] in value for value in values)]
        if strays or not found.issuperset(values):
            wrong.append((text, [text[span.start : span.end] for span in spans]))
    assert not wrong


@pytest.mark.parametrize("secret", SECRETS, ids=range(len(SECRETS)))
def test_a_secret_is_redacted_whole(secret):
    text = f'Set KEY="{secret}" (and restart).'
    assert guarded([text], every_kind()) == guarded(text, every_kind()) == 'Set KEY="#" (and restart).'


def test_a_private_key_may_touch_the_word_before_it():
    assert guarded("\n".join([f"key{BEGIN}", *KEY_LINES, END]), every_kind()) == "key#"


def test_a_stream_equals_the_whole_text_and_a_replacement_is_no_label():
    rng, search = random.Random(0), every_kind(allowed=["+1 800 555 0199", "help.desk@mail.example"])
    texts = [text for _, text, _ in IN_CONTEXT] + ["+1 800 555-0199", "help.desk@mail.example", "[ada]", "1", "\\"]
    for _ in range(100):
        text = "".join(each + rng.choice([" ", "\n", ", ", ". "]) for each in rng.sample(texts, 2))
        chunks = re.findall(f".{{1,{rng.choice([1, 2, 5])}}}", text, re.DOTALL)
        assert guarded(chunks, search, "[phone]") == guarded([text], search, "[phone]"), text


def test_a_header_reaches_as_far_in_a_stream_as_in_the_whole_text():
    assert FAR_REACH < guard_module.CONTEXT
    rows = ["| Name | Note | Phone |\n", *[f"| Ola | {'so on ' * 40}| 412 34 567 |\n"] * 40]
    whole = guarded(["".join(rows)], every_kind())
    assert guarded(rows, every_kind()) == whole
    assert whole.count("#") == FAR_REACH // len(rows[1])


@pytest.mark.parametrize(
    ("entry", "kept", "redacted"),
    [
        ("help@northbank.example", "Help@NorthBank.example", "help@north-bank.example | help@northbänk.example"),
        ("help@northbank.example", "<help@northbank.example>", "x.help@northbank.example | help@northbank.example.org"),
        ("*@corp.example", "a.b@Corp.example", "a@evilcorp.example | a@corp.example.org | a@eu.corp.example"),
        ("*@*.corp.example", "a@eu.corp.example", "a@corp.example | a@eu.evilcorp.example"),
        ("noreply@*", "noreply@any.example", "x.noreply@any.example"),
        ("(800) 555-0199", "800-555-0199 | +1 800 555-0199 | 18005550199", "800-555-0198 | +44 800 555 0199"),
        ("+44 20 7946 0958", "020 7946 0958 | +44 (0)20 7946 0958", "020 7946 0959"),
        ("4242 4242 4242 4242", "4242424242424242", "4111 1111 1111 1111"),
        ("DE89370400440532013000", "de89 3704 0044 0532 0130 00", "NL91ABNA0417164300"),
        ("write to help@northbank.example", "Write to help@northbank.example", "help@northbank.example"),
        ("write to help@northbank.example", "write  to help@northbank.example", "write to help@north-bank.example"),
    ],
)
def test_allow_is_exact_on_a_kind(entry, kept, redacted):
    search = every_kind(allowed=[entry])
    assert guarded(kept, search) == guarded([kept], search) == kept
    for each in redacted.split(" | "):
        assert guarded(each, search) in ("#", "write to #")


def test_a_kinds_library_is_imported_only_for_that_kind():
    script = """import sys
from decoding.matching.search import Blocklist, ListSearch
ListSearch(Blocklist.of(kinds=["email", "secret"]), False).matches("a@example.org")
sys.exit(bool({"phonenumbers", "stdnum"} & set(sys.modules)))"""
    assert subprocess.run([sys.executable, "-c", script]).returncode == 0
