import codecs
import gzip
import random
import tracemalloc
import unicodedata

import pytest

from deployments.cli.train import read_corpus
from model.errors import ModelError
from model.training.corpus import CHARACTERS_AT_ONCE

SAVED_AS = {
    "byte-order mark": lambda text: text.encode("utf-8-sig"),
    "utf-16": lambda text: text.encode("utf-16"),
    "utf-16 big-endian": lambda text: codecs.BOM_UTF16_BE + text.encode("utf-16-be"),
    "utf-16 without a mark": lambda text: text.encode("utf-16-le"),
    "windows-1252": lambda text: text.encode("windows-1252"),
    "joined files with marks": lambda text: b"".join(line.encode("utf-8-sig") for line in text.splitlines(True)),
    "separate accents": lambda text: unicodedata.normalize("NFD", text).encode(),
    "crlf": lambda text: text.replace("\n", "\r\n").encode(),
    "cr": lambda text: text.replace("\n", "\r").encode(),
}


def read(tmp_path, content, encoding=None):
    path = tmp_path / "corpus.txt"
    path.write_bytes(content)
    return read_corpus(path, encoding)


def spell(corpus, tokens):
    return "".join(corpus.characters[token] for token in tokens.tolist())


@pytest.mark.parametrize("form", SAVED_AS)
def test_text_reads_the_same_however_it_was_saved(tmp_path, text_path, form, capsys):
    text = text_path.read_text("utf-8")
    corpus = read(tmp_path, SAVED_AS[form](text))
    assert corpus.characters == "".join(sorted(set(text)))
    assert spell(corpus, corpus.tokens) == text
    assert corpus.digest == read_corpus(text_path).digest
    assert ("read as Windows-1252" in capsys.readouterr().err) == (form == "windows-1252")


def test_named_encoding_is_used(tmp_path):
    corpus = read(tmp_path, "мир и море".encode("windows-1251"), "windows-1251")
    assert spell(corpus, corpus.tokens) == "мир и море"


def test_another_legacy_encoding_is_refused_until_it_is_named(tmp_path):
    with pytest.raises(ModelError, match=r"may be in cp1251.*--encoding"):
        read(tmp_path, ("мир и море\n" * 30).encode("windows-1251"))


def test_last_tenth_is_for_validation(tmp_path):
    corpus = read(tmp_path, b"a" * 90 + b"b" * 10)
    assert (spell(corpus, corpus.training), spell(corpus, corpus.validation)) == ("a" * 90, "b" * 10)


@pytest.mark.parametrize("different", [256, 257, 65_537])
def test_ids_do_not_wrap_in_a_large_vocabulary(tmp_path, different):
    text = "".join(map(chr, range(0x30000, 0x30000 + different)))
    assert read(tmp_path, text.encode()).tokens.tolist() == list(range(different))


def test_character_that_first_appears_late_is_in_the_vocabulary(tmp_path):
    corpus = read(tmp_path, ("b" * CHARACTERS_AT_ONCE + "a🙂").encode())
    assert spell(corpus, corpus.tokens[-3:]) == "ba🙂"


def test_accent_at_the_edge_of_a_piece_joins_its_letter(tmp_path):
    corpus = read(tmp_path, ("b" * (CHARACTERS_AT_ONCE - 1) + "e\u0301 c").encode())
    assert spell(corpus, corpus.tokens[-4:]) == "bé c"


def test_reading_takes_a_few_bytes_for_each_character(tmp_path):
    path = tmp_path / "large.txt"
    path.write_bytes(b"a line of text\n" * 2_000_000)
    tracemalloc.start()
    try:
        read_corpus(path)
        peak = tracemalloc.get_traced_memory()[1]
    finally:
        tracemalloc.stop()
    assert peak < 4 * path.stat().st_size


@pytest.mark.parametrize(
    ("content", "message"),
    [
        (b"", "is empty"),
        (codecs.BOM_UTF8, "is empty"),
        (b" \r\n\r\n", "is empty but for white space"),
        (random.Random(0).randbytes(4000), "not a text file"),
        (gzip.compress(b"some words"), "not a text file"),
    ],
    ids=["nothing", "only a mark", "blank lines", "random bytes", "gzip"],
)
def test_unusable_file_is_named_with_the_cause(tmp_path, content, message):
    with pytest.raises(ModelError, match=f"corpus.txt.*{message}"):
        read(tmp_path, content)


def test_too_short_text_is_told_what_would_fit(tmp_path):
    with pytest.raises(ModelError, match=r"too short: it has 160 characters.* needs 161.* --context 15 or less"):
        read(tmp_path, b"ab" * 80).require_window(16)
    read(tmp_path, b"ab" * 80).require_window(15)
    read(tmp_path, b"ab" * 80 + b"a").require_window(16)
