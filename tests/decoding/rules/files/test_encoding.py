import gzip
import random

import pytest

from decoding.rules.files.encoding import EncodingError, decode_text

TEXTS = ["Acme Corp\ncafé\n", "привет\nмир\n", "一个\n上海市中心\n", "привет", "a", "rocket 🚀\n"]
WIDE = ["utf-16-le", "utf-16-be", "utf-32-le", "utf-32-be"]
TOO_SHORT_TO_TELL = [("a", codec) for codec in WIDE] + [("привет", "utf-16-le"), ("привет", "utf-16-be")]
UNMARKED = [(text, codec) for text in TEXTS for codec in ["utf-8", *WIDE]]
WESTERN = [
    "café\n",
    "Hermès\nNestlé\n",
    "„Gruß“ für Jürgen",
    "Nous avons passé «\xa0un été\xa0» chez ma mère, puis nous sommes rentrés à Noël",
    "informação\n“está…”\n",
    "Nestlé\ncrème brûlée\nsœur\nscène\n",
    "perché\ncosì\ncaffè\nlunedì\npuò\n",
    "smørrebrød\nMærsk\ntræ\nkøen\nhøy\n",
    "¿Qué tal estás?\nseñor\npiso nº 5\n10 m³ de agua\n",
    "Acme®\n————\nMüller\n£100\n",
]
LEGACY = {
    "cp1251": "привет\nплохое слово\nконкурент\n",
    "koi8-r": "привет\nплохое слово\nконкурент\n",
    "cp866": "привет\nплохое слово\nконкурент\n",
    "gb18030": "上海市中心\n竞争对手\n价格\n",
    "big5hkscs": "台北市中心\n競爭對手\n價格\n",
    "cp932": "東京\nありがとう\n競合他社\n",
    "cp949": "서울\n경쟁사\n안녕하세요\n",
    "cp1253": "καλημέρα\nανταγωνιστής\n",
    "cp1255": "שלום\nמתחרים\n",
    "cp1256": "مرحبا\nالمنافس\n",
    "cp1254": "değil\nkarşılaştırma\nışık\n",
    "cp1257": "Rīga\nkļūda\nsāncensis\nmuļķis\n",
}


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


@pytest.mark.parametrize("text", WESTERN)
def test_other_bytes_are_guessed_to_be_windows_1252(text):
    assert decode_text(text.encode("cp1252")) == (text, True)


def test_a_short_western_text_that_is_refused_loads_with_the_name_that_the_message_gives():
    text = "«\xa0un été\xa0» à Noël"
    with pytest.raises(EncodingError, match="usually windows-1252"):
        decode_text(text.encode("cp1252"))
    assert decode_text(text.encode("cp1252"), "windows-1252") == (text, False)


@pytest.mark.parametrize(("codec", "text"), LEGACY.items(), ids=LEGACY)
def test_another_legacy_encoding_is_refused_with_the_guess_until_it_is_named(codec, text):
    with pytest.raises(EncodingError, match=f"may be in {codec};.*--encoding"):
        decode_text(text.encode(codec))
    assert decode_text(text.encode(codec), codec) == (text, False)


@pytest.mark.parametrize(
    ("codec", "word"),
    [
        *(("cp1250", word) for word in ("głupi", "być", "świnia", "żaba", "Łódź", "łapówka", "mąż", "źle", "ktoś")),
        *(("cp1250", word) for word in ("čas", "město", "příklad", "kočka", "článek", "před", "ľudia", "maşina")),
        *(("cp1254", word) for word in ("ışık", "değil", "şey", "İzmir")),
    ],
)
@pytest.mark.parametrize("others", ["", "Acme Corp\nfree money\nclick here\n" * 10], ids=["alone", "among English"])
def test_a_central_european_or_turkish_word_is_refused_until_its_encoding_is_named(codec, word, others):
    text = f"{others}{word}\r\n"
    with pytest.raises(EncodingError, match="--encoding"):
        decode_text(text.encode(codec))
    assert decode_text(text.encode(codec), codec).text == f"{others}{word}\n"


@pytest.mark.parametrize(("word", "codec"), [("мир", "cp1251"), ("мир", "koi8-r"), ("上海", "gbk"), ("mały", "cp1250")])
@pytest.mark.parametrize("lines", [0, 10, 50_000])
def test_one_foreign_word_in_an_english_list_is_not_read_as_windows_1252(word, codec, lines):
    with pytest.raises(EncodingError, match=f"line {lines + 1} is not UTF-8.*--encoding"):
        decode_text(("another plain line\n" * lines + f"{word}\n").encode(codec))


@pytest.mark.parametrize("codec", ["cp1251", "cp1252"])
def test_plain_ascii_that_declares_an_encoding_is_no_guess(codec):
    text = f"# coding: {codec}\nspam\n"
    assert decode_text(text.encode()) == (text, False)


@pytest.mark.parametrize("unicode_part", ["café", "привет", "上海", "ș ț", "it’s", "Việt", "go🚀"])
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
