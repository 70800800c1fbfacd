"""Turns a file's bytes into text. chardet names the encoding, and the file is either decoded strictly or refused."""

import codecs
import re
from typing import NamedTuple

import chardet

from decoding.matching.folding import fold

_WIDE = ("utf-16", "utf-32")
_UNICODE = ("ascii", "utf-8", "utf-8-sig", *(name + order for name in _WIDE for order in ("", "-le", "-be")))
# Only cp1252 is read. The others are offered so that chardet does not take them for it. cp1250 and cp1257 must have a
# clear lead, because chardet would choose them for many short Western lists, such as one with "Hermès".
_LEGACY = (*(f"cp{page}" for page in (866, 932, 949, *range(1251, 1257))), "koi8-r", "gb18030", "big5hkscs")
_LATIN, _CLEAR_LEAD = ("cp1250", "cp1252", "cp1254", "cp1257"), 2.2
_BYTE_ORDER_MARKS = (codecs.BOM_UTF8, codecs.BOM_UTF16_LE, codecs.BOM_UTF16_BE, codecs.BOM_UTF32_BE)
_OTHER_FORMATS = {
    b"PK\x03\x04": "a zip archive, or a document such as .xlsx or .docx; unpack it, or save it as CSV or plain text",
    b"\xd0\xcf\x11\xe0": "an Office document such as .xls or .doc; save it as CSV or plain text",
    b"%PDF-": "a PDF; save its words as plain text",
    b"\x1f\x8b": "compressed with gzip; unpack it",
}
_LINE_END = re.compile("\r\n?|\n")
_CONTROL = re.compile("[\x00-\x08\x0e-\x19\x1c-\x1f]")  # Leaves out ESC and DOS's end mark, which do occur in text.
# chardet judges a file as a whole, so it calls an English list with a few foreign entries cp1252. Read as cp1252,
# UTF-8 shows as "Ã©" or "â€™", and a Russian or Chinese word as "ïðèâåò".
_NOT_CP1252 = re.compile(
    rb"(?:[\xc2-\xc8]|[\xe2\xef\xf0][\x80-\xbf]|\xe1[\xba\xbb])[\x80-\xbf]"
    rb"|(?<![A-Za-z])(?=[\x80-\xff]?[\xc0-\xff])[\x80-\x9f\xa1-\xff]{3}"
)
# Spellings that Western languages lack. As cp1252, Polish shows as "ma³y" or "byæ", and Czech as "èas" or "mìsto".
_CENTRAL_EUROPEAN = re.compile(
    r"(?im)[a-zóê][¹³¿¾º][a-zóêæ¹¿]|[a-zóê]{3}[¹³¿¾¥]|[³£¯¥¾][a-zóê¹]{2}|¿[a-zóê]+$|(?-i:Ÿ[a-z]|[a-z]Ÿ)|[aeioy]æ"
    r"|œ(?:[mprwæ]|ci|\b)|è(?:[aeouyáíìk]|i(?!x)|n[aouáéíýì])|\bèl|ì[a-z]|[bmnptv]ì|ø[aiáéí]|[pt]øe"
)
# Turkish shows as "ýþýk". Icelandic has those letters too, but also vowels that Turkish lacks.
_TURKISH = re.compile(r"(?is)\A(?!.*[áíóú]).*[ðýþ]")
_REMEDY = "save the file as UTF-8, or name its encoding with --encoding"
_NOT_TEXT = f"this is not a text file, or it is UTF-16 or UTF-32 with no byte-order mark; {_REMEDY}, such as utf-16-le"


class EncodingError(ValueError):
    """The bytes cannot be read as text. The message gives the remedy and never quotes the file."""


class DecodedText(NamedTuple):
    text: str
    guessed_windows_1252: bool


def decode_text(data: bytes, encoding: str | None = None) -> DecodedText:
    """Decodes `data` and turns every line end into a line feed. If it has a byte-order mark, `encoding` is ignored."""
    named = None if encoding is None else _codec_name(encoding)
    for signature, kind in _OTHER_FORMATS.items():
        if data.startswith(signature):
            raise EncodingError(f"this is not a text file: it is {kind}")
    # Spaces go in front, or chardet would take a list that begins with "BMW" for a bitmap.
    shown = re.sub(rb"\A(?=[!-~]{2}[^\0])", b"    ", data)
    guess = chardet.detect(shown, max_bytes=len(shown) + 1, include_encodings=_UNICODE + _LEGACY, compat_names=False)
    detected, is_guessed = guess["encoding"] or "utf-8", False  # chardet has no answer for text with colour codes.
    if named and not data.startswith(_BYTE_ORDER_MARKS):
        text = _as_named(data, named, detected)
    elif detected in _LEGACY:
        text, is_guessed = _as_windows_1252(data, detected), not data.isascii()
    elif guess["encoding"] is None and b"\0" in data:
        raise EncodingError(_NOT_TEXT)
    else:
        text = _strictly(data, detected)
        if detected.endswith(("-le", "-be")) and b"\n" in data and not _LINE_END.search(text):
            raise EncodingError(_NOT_TEXT)  # A wrong guess at UTF-16 merges the line ends into other characters.
    sample = text[: 1 << 16]
    if "\0" in text or len(_CONTROL.findall(sample)) > max(len(sample) > 4, len(sample) // 50):
        raise EncodingError(_NOT_TEXT)
    return DecodedText(text.replace("\r\n", "\n").replace("\r", "\n"), is_guessed)


def _as_windows_1252(data: bytes, detected: str) -> str:
    """Code pages share many letters, such as the é of "café". The guess matters only if it gives another text."""
    text = data.decode("cp1252", "replace")
    accented = "\n".join(line for line in text.splitlines() if not line.isascii())
    if data.decode(detected, "replace") != text:
        problem = f"the file may be in {detected}"
    elif _NOT_CP1252.search(data):
        problem = "other parts of the file are not Windows-1252"
    elif _CENTRAL_EUROPEAN.search(accented):
        problem = "the file may be in cp1250"
    elif _TURKISH.search(accented):
        problem = "the file may be in cp1254"
    elif rival := _likelier_latin_page(accented):
        problem = f"the file may be in {rival}"
    else:
        return _strictly(data, "cp1252")
    remedy = f"{_REMEDY} (Western European text is usually windows-1252)"
    raise EncodingError(f"line {_line_of_fault(data, 'utf-8')} is not UTF-8, and {problem}; {remedy}")


def _likelier_latin_page(accented: str) -> str | None:
    """English lines would outvote a few Latvian ones, so chardet ranks the pages on the accented words alone."""
    if not (words := "\n".join(word for word in re.findall(r"\w+", accented) if not word.isascii())):
        return None
    data, text = words.encode("cp1252"), fold(words)
    ranked = chardet.detect_all(data, ignore_threshold=True, include_encodings=_LATIN, compat_names=False)
    western = max((each["confidence"] for each in ranked if each["encoding"] == "cp1252"), default=0)
    ahead = (each["encoding"] for each in ranked if each["confidence"] > _CLEAR_LEAD * western)
    return next((page for page in ahead if page and fold(data.decode(page, "replace")) != text), None)


def _as_named(data: bytes, named: str, detected: str) -> str:
    """Refuses a name that the bytes contradict. Most codecs accept any bytes, and would garble them in silence."""
    is_wide = named.startswith(_WIDE)
    is_utf_8 = detected in ("ascii", "utf-8") and b"\0" not in data and _line_of_fault(data, "utf-8") is None
    if is_utf_8 and not named.startswith("utf-8") and (not data.isascii() or (is_wide and b"\n" in data)):
        raise EncodingError(f"the file is in utf-8, not {named}; leave out --encoding")
    if named in _WIDE and not detected.startswith(named):
        raise EncodingError(f"the file has no byte-order mark; give --encoding {named}-le or --encoding {named}-be")
    text = _strictly(data, detected if named in _WIDE else named)
    # In the wrong byte order, a line feed (U+000A) becomes U+0A00, and Cyrillic "м" (U+043C) becomes U+3C04.
    if is_wide and ("\u0a00" in text or (len(text) > 1 and all(ord(character) % 256 < 7 for character in text))):
        raise EncodingError(f"the file is not in {named}; give --encoding the other byte order")
    if is_wide and detected.startswith(_WIDE) and not detected.startswith(named) and not _LINE_END.search(text):
        raise EncodingError(f"the file is in {detected}, not {named}; leave out --encoding")
    return text


def _codec_name(encoding: str) -> str:
    try:
        "a".encode(encoding)  # This also refuses codecs that are not for text, such as base64.
    except (LookupError, ValueError):
        raise EncodingError(
            f"the encoding {encoding!r} is unknown; give --encoding a name such as utf-8, windows-1251 or shift-jis"
        ) from None
    return codecs.lookup(encoding).name


def _strictly(data: bytes, codec: str) -> str:
    try:
        return data.decode(codec)
    except UnicodeError:
        raise EncodingError(f"line {_line_of_fault(data, codec)} is not valid {codec}; {_REMEDY}") from None


def _line_of_fault(data: bytes, codec: str) -> int | None:
    try:
        data.decode(codec)
    except UnicodeError as error:
        return 1 + len(_LINE_END.findall(str(memoryview(data)[: getattr(error, "start", 0)], codec, "replace")))
    return None
