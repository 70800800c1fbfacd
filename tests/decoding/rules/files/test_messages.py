"""Lists that cannot be read for certain. Each is refused or warned of, by file and line, and is never quoted."""

import random

import pytest

from decoding.rules.blocklist import BlocklistError
from decoding.rules.files.entries import MOST_PHRASES

REFUSED = [
    ("a.txt", "# Food\nspam, eggs, ham\n", 2, "one entry on each line"),
    ("a.txt", "toast\ntea\nspam,eggs,ham,jam,oats\n", 3, "full of commas"),
    ("a.txt", "spam،eggs\n", 1, "one entry on each line"),
    ("a.txt", "toast\ntea\nspam\teggs\n", 3, "a tab"),
    ("a.txt", 'toast\ntea\n"spam", "eggs"\n', 3, "several quoted"),
    ("a.txt", "spam - junk\neggs - food\nham - meat\n", 1, "leave only the phrases"),
    ("a.txt", "spam=x\neggs=y\nham=z\n", 1, "leave only the phrases"),
    ("a.txt", "WORDS = [\n  'spam',\n]\n", 1, "code or a setting"),
    ("a.txt", "spam\ntoken_ids: [5]\n", 2, "write the whole file as YAML"),
    ("a.txt", "spam\n*\n", 2, "holds no phrase"),
    ("a.txt", "eggs\nspam *\n", 2, "does not touch"),
    ("a.txt", "spam" * 300, 1, "the most is 1000"),
    ("a.txt", "404: Not Found", 1, "download the list again"),
    ("a.txt", "<!DOCTYPE html>\n<p>spam</p>", 1, "raw file"),
    ("a.txt", "<!-- saved -->\n<script src=spam>\n", 1, "raw file"),
    ("a.md", "<!-- never closed\n- spam\n", 1, "raw file"),
    ("a.md", "<!-- one\ntwo -->\n- spam *\n", 3, "does not touch"),
    ("a.txt", "{\\rtf1 spam}", 1, "rich text"),
    ("a.txt", "version https://git-lfs.github.com/spec/v1\n", 1, "git lfs pull"),
    ("a.txt", "phrases: spam\n", 1, "not a list"),
    ("a.toml", "words = 'spam'\n", 1, "save the entries as"),
    ("a.csv", "spam,eggs\nham,toast\n", 1, "--column"),
    ("a.csv", "spam,stop word,ham\n", 1, "header or entries"),
    ("a.csv", "spam,a\neggs,b\n\nword,c\nham,d\n", 4, "header or entries"),
    ("a.csv", "spam,eggs,ham\ntoast\ntea\n", 1, "several cells"),
    ("a.csv", "Phrase,Reason\nspam, eggs,junk\n", 2, "more cells than the header"),
    ("a.csv", 'Phrase,Reason\n"spam,junk\neggs,food\n', 2, "unclosed"),
    ("a.csv", "Phrase,Reason\neggs,food\nReason,Phrase\njunk,spam\n", 3, "second table"),
    ("a.csv", "Id,Phrase\n1,eggs\nspam\n", 3, "no column 2"),
    ("a.csv", "Reason,Score\nspam,1\n", 1, "no column of this header"),
    ("a.csv", "token_id\n50\n", 1, "`token_ids`"),
    ("a.json", '[\n"spam",\n"eggs', 3, "JSON is broken"),
    ("a.json", '{"phrases": ["spam"],\n"phrases": ["eggs"]}', 2, "repeated"),
    ("a.json", '{"phrases": ["eggs"],\n"spam": ["ham"]}', 2, "unknown"),
    ("a.json", '{"error": 404}', 1, "download the list again"),
    ("a.json", "[12, 345]", 1, "`token_ids` or `phrases`"),
    ("a.json", '["spam\\ud83d"]', 1, "half of an escaped"),
    ("a.json", "[" * 5000, 1, "nested too deeply"),
    ("a.yaml", "phrases:\n", 1, "`phrases: []`"),
    ("a.yaml", "- eggs\n- *spam\n", 2, "put quotes"),
    ("a.yaml", "- eggs\n- #spam\n", 2, "drops the text"),
    ("a.yaml", "- eggs\n  - spam\n", 1, "indentation"),
    ("a.yaml", "- eggs\n- spam: junk\n", 2, "put quotes"),
    ("a.yaml", "token_ids:\n- spam\n", 2, "whole number"),
    ("a.yaml", "token_ids: [-1]\n", 1, "whole number"),
    ("a.yaml", "token_ids: 5\n", 1, "`token_ids` is not a list"),
    ("a.yaml", "- eggs\n- spam\x07\n", 2, "control character"),
    ("a.yaml", "[spam]: eggs\n", 1, "not plain text"),
    ("a.json", '[["eggs", ["spam"]]]', 1, "nested too deeply to tell"),
    ("a.csv", "Phrase Reason\nspam junk\n", 1, "no usual separator"),
]
WARNED = [
    *(
        ("a.txt", f"eggs\n{pattern}\n", 2, "matched literally", ("eggs", pattern))
        for pattern in ["spam|ham", "spam*mer", r"\bspam\b", "spam[s5]", "^spam$", "/spam/i"]
    ),
    ("a.txt", "eggs\nham\nspam, jam\n", 3, "one phrase", ("eggs", "ham", "spam, jam")),
    ("a.txt", "spam # junk\n", 1, "read as a comment", ("spam",)),
    ("a.txt", "spam 9\neggs 5\nham 2\n", 1, "ranks and counts", ("spam 9", "eggs 5", "ham 2")),
    ("a.txt", "spamÃ©\n", 1, "garbled", ("spamÃ©",)),
    ("a.txt", b"eggs\nspam\xe9\n", 2, "--encoding", ("eggs", "spamé")),
    ("a.txt", "# ids\n50256\n198\n", 2, "`token_ids`", ("50256", "198")),
    ("a.txt", "<b>spam</b>.\n", 1, "markup", ("<b>spam</b>.",)),
    ("a.txt", "\x1b[32mspam\n", 1, "colour codes", ("\x1b[32mspam",)),
    ("a.csv", 'Report\n""\nPhrase\nspam\n', 1, "above the header", ("spam",)),
    ("a.csv", "Phrase,Note,Score\nspam,a,1\nTotal,,1\n", 3, "like a sum", ("spam", "Total")),
    ("a.csv", "Report\nspam,1\neggs,2\n", 1, "like a title", ("Report", "spam", "eggs")),
    ("a.csv", "text\nspam\n", 1, "read as a header", ("spam",)),
    ("a.csv", "Phrase,French\neggs,spam\n", 1, "not column 2", ("eggs",)),
    ("a.csv", "Phrase,Note\neggs,a\n,spam\n", 3, "is blank", ("eggs",)),
    ("a.csv", "Phrase,Note\neggs,a\n# 1 spam,b\n", 3, "read as a comment", ("eggs",)),
    ("a.csv", "Phrase,Note\n#NAME?,spam\n", 2, "spreadsheet", ("#NAME?",)),
    ("a.csv", "Phrase,Note\neggs,a\nId,Phrase\n1,spam\n", 3, "second table", ("eggs", "Id", "1")),
    ("a.csv", "Phrase;Note\neggs;a\nspam,b\n", 3, "the same separator", ("eggs", "spam,b")),
    ("a.csv", 'Phrase,Note\neggs,"a\nspam,b"\n', 2, "quote is closed", ("eggs",)),
    ("a.txt", "spam " * 60, 1, "very long", (("spam " * 60).strip(),)),
    ("a.json", '["spam, eggs, ham"]', 1, "only as a whole", ("spam, eggs, ham",)),
    ("a.json", '{"words": ["eggs"],\n"allowed": ["spam"]}', 2, "not blocked", ("eggs",)),
    ("a.yaml", "- spam, eggs\n", 1, "only as a whole", ("spam, eggs",)),
]


def short(value):
    return repr(value)[:40]


def assert_names_the_place_and_no_entry(message, path, line):
    assert message.startswith(f"{path}, line {line}: ")
    assert "spam" not in message.removeprefix(str(path))
    assert "\n" not in message


@pytest.mark.parametrize(("name", "content", "line", "words"), REFUSED, ids=short)
def test_an_ambiguous_or_broken_file_is_refused(read, tmp_path, name, content, line, words):
    with pytest.raises(BlocklistError) as refusal:
        read(name, content)
    assert words in str(refusal.value)
    assert_names_the_place_and_no_entry(str(refusal.value), tmp_path / name, line)


@pytest.mark.parametrize(("name", "content", "line", "words", "phrases"), WARNED, ids=short)
def test_a_doubtful_entry_is_warned_of(read, tmp_path, name, content, line, words, phrases):
    listed = read(name, content)
    (warning,) = listed.warnings
    assert listed.blocklist.phrases == phrases
    assert words in warning
    assert_names_the_place_and_no_entry(warning, tmp_path / name, line)


@pytest.mark.parametrize(
    ("name", "content"),
    [
        ("a.txt", ""),
        ("a.txt", "\ufeff\n# Food\n"),
        ("a.csv", "Phrase,Reason\n"),
        ("a.json", "[]"),
        ("a.json", "{}"),
        ("a.yaml", "token_ids: []\n"),
        ("a.yaml", "phrases: []\nspam: junk\n"),
    ],
)
def test_no_file_is_empty_by_accident(read, name, content):
    with pytest.raises(BlocklistError, match=r"write `phrases: \[\]`|`phrases` is empty"):
        read(name, content)


def test_a_workbook_is_refused_with_the_remedy(read):
    with pytest.raises(BlocklistError, match=r"a\.xlsx: .*save it as CSV"):
        read("a.xlsx", b"PK\x03\x04\x14\x00")


@pytest.mark.parametrize("column", ["Words", "0", "3"])
def test_a_column_that_is_not_there_is_refused(read, column):
    with pytest.raises(BlocklistError, match="--column"):
        read("a.csv", "Phrase,Reason\nspam,junk\n", column=column)


def test_many_doubts_of_one_kind_make_one_warning(read):
    (warning,) = read("a.txt", "".join(f"a*b{number}\n" for number in range(100))).warnings
    assert "line 1 (also 2, 3, 4, 5, 6 and 94 more)" in warning


def test_the_first_phrase_over_the_limit_is_named(read):
    with pytest.raises(BlocklistError, match="line 200001: the list passes the limit of 200,000"):
        read("a.txt", "".join(f"w{number}\n" for number in range(MOST_PHRASES + 1)))


def test_any_jumble_is_read_or_refused_without_being_quoted(read, tmp_path):
    draw = random.Random(0)
    pieces = [*"\n\n\n,,;\t|\"'[]{}:#*&!\\ ", "- ", ": ", "spam", "spam", "Phrase", "phrases", "token_ids", "Id", "1"]
    for _ in range(1500):
        name = draw.choice(["a.txt", "a.csv", "a.json", "a.yaml"])
        content = "".join(draw.choices(pieces, k=draw.randint(1, 14)))
        try:
            messages = read(name, content, column=draw.choice([None, None, "2", "Phrase"])).warnings
        except BlocklistError as error:
            messages = [str(error)]
        assert "spam" not in "".join(messages).replace(str(tmp_path), ""), content
