"""Turns a file's bytes into text. chardet names the encoding, and the file is either decoded strictly or refused."""

import codecs
import re
from typing import NamedTuple

import chardet

_WIDE = ("utf-16", "utf-32")
_ENCODINGS = (
    "ascii",
    "utf-8",
    "utf-8-sig",
    "cp1252",
    *(name + order for name in _WIDE for order in ("", "-le", "-be")),
)
_BYTE_ORDER_MARKS = (codecs.BOM_UTF8, codecs.BOM_UTF16_LE, codecs.BOM_UTF16_BE, codecs.BOM_UTF32_BE)
_OTHER_FORMATS = {
    b"PK\x03\x04": "a zip archive, or a document such as .xlsx or .docx; unpack it, or save it as CSV or plain text",
    b"\xd0\xcf\x11\xe0": "an Office document such as .xls or .doc; save it as CSV or plain text",
    b"%PDF-": "a PDF; save its words as plain text",
    b"\x1f\x8b": "compressed with gzip; unpack it",
}
_SAMPLE_LENGTH = 1 << 16
_CONTROL = re.compile("[\x00-\x08\x0e-\x19\x1c-\x1f]")  # Leaves out ESC and DOS's end mark, which do occur in text.
# These sequences are ordinary in UTF-8, and are nonsense such as "Ã©" or "â€™" in Windows-1252.
_SURELY_UTF_8 = re.compile(
    rb"[\xc2\xc3][\x80-\xbf]|[\xc4-\xc8][\x80-\xbf][a-z]|\xe2[\x80-\x9f][\x80-\xbf]|\xef\xbb\xbf|\xf0\x9f[\x80-\xbf]{2}"
    rb"|[\xc2-\xdf][\x80-\xbf][\xc2-\xdf][\x80-\xbf]|[\xe0-\xef][\x80-\xbf]{2}[\xe0-\xef][\x80-\xbf]{2}"
)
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
    detected = _detect(data)
    if named is None or data.startswith(_BYTE_ORDER_MARKS):
        decoded = DecodedText(_as_detected(data, detected), detected == "cp1252")
    else:
        decoded = DecodedText(_as_named(data, named, detected), False)
    text, sample = decoded.text, decoded.text[:_SAMPLE_LENGTH]
    if "\0" in text or len(_CONTROL.findall(sample)) > max(len(sample) > 4, len(sample) // 50):
        raise EncodingError(_NOT_TEXT)
    return decoded._replace(text=text.replace("\r\n", "\n").replace("\r", "\n"))


def _detect(data: bytes) -> str | None:
    """Returns None if chardet takes the bytes for binary data, as it does a short text with one colour code."""
    # The first two letters are hidden, or chardet would take a list that begins with "BMW" for a bitmap.
    return chardet.detect(
        re.sub(rb"\A[!-~]{2}", b"  ", data), max_bytes=len(data) + 1, include_encodings=_ENCODINGS, compat_names=False
    )["encoding"]


def _as_detected(data: bytes, detected: str | None) -> str:
    if detected is None and b"\0" in data:
        raise EncodingError(_NOT_TEXT)
    if detected == "cp1252":
        _refuse_mixed_encodings(data)
    codec = detected or "utf-8"
    text = _strictly(data, codec)
    if codec.endswith(("-le", "-be")) and b"\n" in data and not _has_lines(text):
        raise EncodingError(_NOT_TEXT)  # A wrong guess at UTF-16 merges the line ends into other characters.
    return text


def _as_named(data: bytes, named: str, detected: str | None) -> str:
    """Refuses a name that the bytes contradict. Most codecs accept any bytes, and would garble them in silence."""
    is_wide = named.startswith(_WIDE)
    is_utf_8 = detected in ("ascii", "utf-8") and b"\0" not in data and _first_byte_not_utf_8(data) is None
    if is_utf_8 and not named.startswith("utf-8") and (not data.isascii() or (is_wide and b"\n" in data)):
        raise EncodingError(f"the file is in utf-8, not {named}; leave out --encoding")
    if named in _WIDE:
        if detected is None or not detected.startswith(named):
            raise EncodingError(f"the file has no byte-order mark; give --encoding {named}-le or --encoding {named}-be")
        return _as_detected(data, detected)
    text = _strictly(data, named)
    # In the wrong byte order, a line feed (U+000A) becomes U+0A00, and Cyrillic "м" (U+043C) becomes U+3C04.
    if is_wide and ("\u0a00" in text or (len(text) > 1 and all(ord(character) % 256 < 7 for character in text))):
        raise EncodingError(f"the file is not in {named}; give --encoding the other byte order")
    if is_wide and not _has_lines(text) and detected and detected.startswith(_WIDE) and detected != named:
        raise EncodingError(f"the file is in {detected}, not {named}; leave out --encoding")
    return text


def _has_lines(text: str) -> bool:
    return "\n" in text or "\r" in text


def _codec_name(encoding: str) -> str:
    try:
        "a".encode(encoding)  # This also refuses codecs that are not for text, such as base64.
    except (LookupError, ValueError):
        raise EncodingError(
            f"the encoding {encoding!r} is unknown; give --encoding a name such as utf-8, windows-1251 or shift-jis"
        ) from None
    return codecs.lookup(encoding).name


def _refuse_mixed_encodings(data: bytes) -> None:
    """chardet calls UTF-8 with one stray byte Windows-1252. Reading it so would garble every other accent."""
    stray = _first_byte_not_utf_8(data)
    if stray is None:
        return
    nearby = data[max(0, stray - _SAMPLE_LENGTH) : stray + _SAMPLE_LENGTH].decode(errors="replace")
    non_ascii = len(nearby) - len(nearby.encode("ascii", "ignore"))
    if non_ascii > 2 * nearby.count("\ufffd") or _SURELY_UTF_8.search(data):
        raise EncodingError(
            f"line {_line_at(data, stray, 'utf-8')} is not UTF-8, though other parts of the file are; "
            "mend that line, or name the whole file's encoding with --encoding"
        )


def _first_byte_not_utf_8(data: bytes) -> int | None:
    try:
        data.decode()
    except UnicodeDecodeError as error:
        return error.start
    return None


def _strictly(data: bytes, codec: str) -> str:
    try:
        return data.decode(codec)
    except UnicodeError as error:
        line = _line_at(data, getattr(error, "start", 0), codec)
        raise EncodingError(f"line {line} is not valid {codec}; {_REMEDY}") from None


def _line_at(data: bytes, offset: int, codec: str) -> int:
    before = str(memoryview(data)[:offset], codec, "replace")
    return 1 + before.count("\n") + before.count("\r") - before.count("\r\n")
