"""Lists that must be read exactly, with nothing to warn of."""

import csv
import io
import json
import random
from pathlib import Path

import pytest
import yaml

from decoding.rules.blocklist import Blocklist, BlocklistError
from decoding.rules.files.options import ReadOptions
from decoding.rules.files.reader import read_blocklist

FILES = Path(__file__).parent / "files"
EXPECTED = tuple(json.loads((FILES / "expected.json").read_bytes()))
SAMPLES = sorted(FILES.glob("[a-z]*"))

SPAM_AND_EGGS = {
    "no extension": ("en", "spam\neggs"),
    "comments and rulers": ("a.txt", "# Food\n=====\n\n spam \n// more\n--- Breakfast ---\neggs\n"),
    "joined files": ("a.txt", "\ufeffspam\n\ufeffeggs\n\x1a"),
    "line separator": ("a.txt", "spam\u2028eggs"),
    "bullets": ("a.md", "# Food\n\n- spam\n- `eggs`\n"),
    "below an HTML comment": ("a.txt", "<!-- a comment -->\n- spam\n- eggs\n"),
    "below a long HTML comment": ("list", "<!--\nKept by the kitchen.\n-->\n# Food\n* spam\n* eggs\n"),
    "among HTML comments": ("a.md", "# Food\n- spam <!-- junk -->\n<!--\n- ham\n-->\n- eggs\n"),
    "table below an HTML comment": ("a.md", "<!-- a, b -->\n| Word | Note |\n|---|---|\n| spam | a |\n| eggs | b |"),
    "numbered": ("a.txt", "1. spam\n2) eggs\n"),
    "pasted from code": ("a.txt", "\"spam\",\n'eggs',\n"),
    "trailing commas": ("a.txt", "spam,\neggs,\n"),
    "scores in text": ("a.txt", "spam\t5\neggs\t3\n"),
    "table in text": ("a.txt", "word,reason\nspam,junk\neggs,food\n"),
    "markdown table": ("a.md", "| Word | Reason |\n|---|---|\n| spam | junk |\n| eggs | food |\n"),
    "fenced table": ("a.csv", "```csv\nPhrase,Note\nspam,a\neggs,b\n```\n"),
    "fenced JSON": ("a.json", '```json\n["spam", "eggs"]\n```\n'),
    "blank cell": ("a.csv", 'spam\n""\neggs\n'),
    "one column": ("a.csv", "spam\neggs\n"),
    "one column with a header": ("a.csv", "Banned words\nspam\neggs\n"),
    "one row": ("a.csv", "spam;eggs;\n"),
    "no header": ("a.csv", "1,spam,0.5\n2,eggs,0.9\n"),
    "decimal commas": ("a.csv", "spam;0,5\neggs;0,9\n"),
    "tabs named csv": ("a.csv", "Id\tTerm\n1\tspam\n2\teggs\n"),
    "pandas index": ("a.csv", ",word\n0,spam\n1,eggs\n"),
    "separator hint": ("a.csv", 'sep=;\nWord;Note\n="spam";a, b\neggs;c, d\n'),
    "note over two lines": ("a.csv", 'Phrase,Note\nspam,"one\ntwo"\neggs,\n'),
    "joined exports": ("a.csv", "Phrase,Note\nspam,a\nPhrase,Note\neggs,b\n"),
    "JSON with comments": ("a.json", '// food\n["spam", /* and */ "eggs",]'),
    "JSON named text": ("a.txt", '[\n  "spam",\n  "eggs"\n]'),
    "JSON objects": ("a.json", '[{"id": 1, "word": "spam"}, {"id": 2, "word": "eggs"}]'),
    "JSON scores": ("a.json", '{"spam": 0.9, "eggs": 1}'),
    "JSON with details": ("a.json", '{"name": "Food", "version": 2, "words": ["spam", "eggs"]}'),
    "JSON groups": ("a.json", '{"phrases": {"meat": ["spam"], "other": ["eggs"]}}'),
    "JSON Lines": ("a.jsonl", '{"phrase": "spam"}\n{"phrase": "eggs"}\n'),
    "YAML list": ("a.yml", "---\n- spam  # junk\n- 'eggs'\n"),
    "YAML pairs": ("a.yaml", "- [spam, 0.5]\n- [eggs, 1]\n"),
    "YAML documents": ("a.yaml", "phrases: [spam]\n---\nphrases: [eggs]\n"),
    "YAML with no extension": ("list", "phrases:\n- spam\n- eggs\n"),
    "YAML objects with no extension": ("list", "- phrase: spam\n  reason: junk\n- phrase: eggs\n"),
}


@pytest.mark.parametrize("path", SAMPLES, ids=lambda path: path.name)
def test_each_sample_gives_the_entries_of_a_clean_file(path):
    listed = read_blocklist(path, ReadOptions())
    assert listed.blocklist == Blocklist.of(EXPECTED)
    assert ["--encoding" in warning for warning in listed.warnings] == [True] * (path.name == "notepad-ansi.txt")


@pytest.mark.parametrize(("name", "content"), SPAM_AND_EGGS.values(), ids=SPAM_AND_EGGS)
def test_a_usual_layout_is_read_whatever_its_encoding_and_line_ends(read, name, content):
    for encoding, line_end in [("utf-8", "\n"), ("utf-8-sig", "\r\n"), ("utf-16", "\r\n"), ("utf-8", "\r")]:
        listed = read(name, content.replace("\n", line_end).encode(encoding))
        assert (listed.blocklist.phrases, listed.warnings) == (("spam", "eggs"), ())


@pytest.mark.parametrize(
    ("name", "content", "phrases"),
    [
        ("a.yaml", "- no\n- null\n- 007\n- 1e3\n- 2024-01-01", ("no", "null", "007", "1e3", "2024-01-01")),
        ("a.json", '{"phrases": [1.50, true, "007"]}', ("1.50", "true", "007")),
        ("a.json", '[["spam", "007"]]', ("spam", "007")),
        ("a.json", '[["word", 0.5], ["spam", 0.5]]', ("word", "spam")),
        ("a.txt", "word\n#sale\nC#\n1. FC Köln", ("word", "#sale", "C#", "1. FC Köln")),
        ("a.txt", "spam\n<!--\neggs\n-->", ("spam", "<!--", "eggs", "-->")),
        ("a.md", "- spam\n- `<!-- x -->`\n- <!-- y -->", ("spam", "<!-- x -->", "<!-- y -->")),
        ("a.txt", "win $1,000\nwin $2,000", ("win $1,000", "win $2,000")),
        ("a.txt", '"yes, please"\n"# 1"\n"404: Not Found"', ("yes, please", "# 1", "404: Not Found")),
        ("a.txt", '"Up: One"\n"Up: Two"\n"Up: Three"', ("Up: One", "Up: Two", "Up: Three")),
        ("a.csv", "spam,1\nword,\neggs,2", ("spam", "word", "eggs")),
    ],
)
def test_entries_stay_as_written(read, name, content, phrases):
    assert read(name, content).blocklist.phrases == phrases


@pytest.mark.parametrize(
    ("name", "content", "column"),
    [
        ("a.csv", "en,fr\nspam,pourriel\neggs,oeufs\n", "EN"),
        ("a.csv", "pourriel,spam\noeufs,eggs\n", "2"),
        ("a.csv", "Word,Term\npourriel,spam\noeufs,eggs\n", "2"),
        ("a.json", '{"en": ["spam", "eggs"], "fr": ["pourriel"]}', "en"),
        ("a.json", '[{"en": "spam", "fr": "pourriel"}, {"en": "eggs", "fr": "oeufs"}]', "en"),
    ],
)
def test_column_settles_an_ambiguous_file(read, name, content, column):
    with pytest.raises(BlocklistError, match="--column"):
        read(name, content)
    assert read(name, content, column=column).blocklist.phrases == ("spam", "eggs")


def test_a_named_encoding_is_used_without_a_warning(read):
    listed = read("a.txt", "привет\n".encode("cp1251"), encoding="windows-1251")
    assert (listed.blocklist.phrases, listed.warnings) == (("привет",), ())


@pytest.mark.parametrize(
    ("name", "content"),
    [("a.yaml", "phrases: [spam]\ntoken_ids: [5, 0]"), ("a.json", '{"phrases": ["spam"], "token_ids": [5, 0]}')],
)
def test_token_ids_are_read_beside_phrases(read, name, content):
    assert read(name, content).blocklist == Blocklist.of(["spam"], [5, 0])


@pytest.mark.parametrize("name", ["a.txt", "a.csv", "a.json", "a.yaml", "a"])
def test_any_file_can_be_emptied_on_purpose(read, name):
    assert read(name, "phrases: []\n").blocklist == Blocklist.of()


def as_table(rows, **dialect):
    table = io.StringIO()
    csv.writer(table, **dialect).writerows([("Id", "Phrase", "Note"), *rows])
    return table.getvalue()


def test_what_standard_writers_save_comes_back(read):
    draw = random.Random(0)
    words = [
        "no",
        "007",
        "#sale",
        "café",
        "東京",
        "it's",
        'say "hi"',
        "a,b",
        "x;y",
        "k: v",
        "[x]",
        "@you",
        "null",
        "🚀",
    ]
    for _ in range(30):
        phrases = list(dict.fromkeys(" ".join(draw.choices(words, k=draw.randint(1, 3))) for _ in range(8)))
        rows = [(number, phrase, draw.choice(words)) for number, phrase in enumerate(phrases)]
        for name, content in [
            ("a.json", json.dumps(phrases, indent=draw.choice([None, 2]))),
            ("a.json", json.dumps([[phrase, draw.random()] for phrase in phrases])),
            ("a.yaml", yaml.safe_dump({"phrases": phrases}, allow_unicode=draw.random() < 0.5)),
            ("a.yaml", yaml.safe_dump(phrases, default_flow_style=True, width=1000)),
            *(("a.csv", as_table(rows, delimiter=separator)) for separator in ",;\t|"),
        ]:
            assert list(read(name, content).blocklist.phrases) == phrases, content
