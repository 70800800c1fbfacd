import gzip
import random

import pytest

from decoding.lists.encoding import EncodingError, decode_text

TEXTS = ["Acme Corp\ncafé\n", "привет\nмир\n", "一个\n上海市中心\n", "привет", "a", "rocket 🚀\n"]
WIDE = ["utf-16-le", "utf-16-be", "utf-32-le", "utf-32-be"]


@pytest.mark.parametrize("text", TEXTS)
@pytest.mark.parametrize("codec", ["utf-8", *WIDE])
@pytest.mark.parametrize("mark", ["", "\ufeff"])
def test_unicode_is_read_with_or_without_a_mark(text, codec, mark):
    assert decode_text((mark + text).encode(codec)) == (text, False)


def test_every_line_end_becomes_a_line_feed():
    assert decode_text(b"a\r\nb\rc\n").text == "a\nb\nc\n"


def test_no_bytes_are_no_text():
    assert decode_text(b"") == ("", False)


@pytest.mark.parametrize("text", ["café\n", "„Gruß“ für Jürgen", "«\xa0un été\xa0» à Noël"])
def test_other_bytes_are_guessed_to_be_windows_1252(text):
    assert decode_text(text.encode("cp1252")) == (text, True)


@pytest.mark.parametrize("unicode_part", ["café", "привет", "上海", "ș ț", "it’s"])
@pytest.mark.parametrize("mark", ["", "\ufeff"])
def test_utf_8_with_a_stray_byte_is_refused_by_line(unicode_part, mark):
    with pytest.raises(EncodingError, match="line 3 is not"):
        decode_text(f"{mark}one\r\n{unicode_part}\r\n".encode() + b"na\xefve\r\n")


def test_utf_8_far_into_a_windows_1252_file_is_noticed():
    with pytest.raises(EncodingError, match="other parts"):
        decode_text(b"caf\xe9\n" * 50_000 + "naïve".encode())


@pytest.mark.parametrize(
    ("text", "codec", "name"),
    [("привет", "cp1251", "windows-1251"), ("東京", "shift-jis", "Shift_JIS"), ("ab\n", "utf-16-be", "utf-16")],
)
def test_a_named_encoding_is_used(text, codec, name):
    assert decode_text(text.encode(codec), name) == (text, False)


def test_a_mark_outranks_the_named_encoding():
    assert decode_text("café".encode("utf-8-sig"), "cp1251").text == "café"


@pytest.mark.parametrize(
    ("data", "name", "message"),
    [
        (b"a", "klingon", "unknown"),
        (b"a", "base64", "unknown"),
        (b"a\ncaf\xe9", "utf-8", "line 2 is not valid utf-8"),
        ("café".encode(), "latin-1", "is in utf-8"),
        (b"one\ntwo\n", "utf-16", "is in utf-8"),
        ("one\n".encode("utf-16-le"), "utf-16-be", "is in utf-16-le"),
    ],
)
def test_an_unknown_or_wrong_encoding_is_refused(data, name, message):
    with pytest.raises(EncodingError, match=message):
        decode_text(data, name)


@pytest.mark.parametrize(
    "data",
    [
        b"PK\x03\x04abc",
        b"%PDF-1.7\n",
        gzip.compress(b"words"),
        random.Random(0).randbytes(4096),
        bytes(64),
        b"first\nsecond\n\0",
        "café\nsecond\nthird\n\0".encode(),
    ],
    ids=["zip", "pdf", "gzip", "random", "zeros", "stray NUL", "stray NUL in UTF-8"],
)
def test_binary_files_are_refused(data):
    with pytest.raises(EncodingError, match="not a text file"):
        decode_text(data)
