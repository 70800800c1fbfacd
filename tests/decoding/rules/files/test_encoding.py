import gzip
import random

import pytest

from decoding.rules.files.encoding import EncodingError, decode_text

TEXTS = ["Acme Corp\ncafé\n", "привет\nмир\n", "一个\n上海市中心\n", "привет", "a", "rocket 🚀\n"]
WIDE = ["utf-16-le", "utf-16-be", "utf-32-le", "utf-32-be"]
TOO_SHORT_TO_TELL = [("a", codec) for codec in WIDE] + [("привет", "utf-16-le"), ("привет", "utf-16-be")]
UNMARKED = [(text, codec) for text in TEXTS for codec in ["utf-8", *WIDE]]


@pytest.mark.parametrize(("text", "codec"), UNMARKED)
def test_unicode_with_a_mark_is_read(text, codec):
    assert decode_text(f"\ufeff{text}".encode(codec)) == (text, False)


@pytest.mark.parametrize(("text", "codec"), [case for case in UNMARKED if case not in TOO_SHORT_TO_TELL])
def test_unicode_with_no_mark_is_read(text, codec):
    assert decode_text(text.encode(codec)) == (text, False)


@pytest.mark.parametrize(("text", "codec"), [*TOO_SHORT_TO_TELL, ("я", "utf-16-le"), ("ab\n", "utf-16-be")])
def test_short_wide_text_with_no_mark_is_refused_with_the_flag_to_give(text, codec):
    with pytest.raises(EncodingError, match=r"no byte-order mark.*--encoding"):
        decode_text(text.encode(codec))


@pytest.mark.parametrize(("text", "codec"), [*UNMARKED, ("上海市中心", "utf-16-le"), ("ab\n", "utf-16-be")])
def test_unicode_with_no_mark_is_read_when_its_encoding_is_named(text, codec):
    assert decode_text(text.encode(codec), codec) == (text, False)


@pytest.mark.parametrize("first", ["BMW", "OTTO", "MZ", "ID3", "PAR1", "dex"])
@pytest.mark.parametrize("codec", ["utf-8", "cp1252"])
def test_a_first_word_that_spells_a_file_signature_is_text(first, codec):
    text = f"{first}\nCitroën\n"
    assert decode_text(text.encode(codec)) == (text, codec == "cp1252")


@pytest.mark.parametrize("codec", ["utf-8", "cp1252"])
def test_an_accent_far_into_a_file_decides_its_encoding(codec):
    text = "plain line\n" * 100_000 + "café\n"
    assert decode_text(text.encode(codec)) == (text, codec == "cp1252")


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
    [
        ("привет", "cp1251", "windows-1251"),
        ("東京", "shift-jis", "Shift_JIS"),
        ("ab\ncd\n", "utf-16-be", "utf-16"),
        ("a\n" * 200_000 + "café", "cp1252", "cp1252"),
    ],
    ids=["cyrillic", "japanese", "either byte order", "accent in the last byte"],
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
        (b"one\ntwo\n", "utf-16-le", "is in utf-8"),
        ("東京".encode(), "utf-16-le", "is in utf-8"),
        ("one\n".encode("utf-16-le"), "utf-16-be", "not in utf-16-be; give --encoding the other byte order"),
        ("мир".encode("utf-16-le"), "utf-16-be", "other byte order"),
        ("rocket 🚀".encode("utf-16-le"), "utf-16-be", "is in utf-16-le"),
        ("ab\n".encode("utf-16-be"), "utf-16", "--encoding utf-16-le or --encoding utf-16-be"),
        ("one\ntwo\n".encode("utf-16-le"), "cp1251", "UTF-16"),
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
