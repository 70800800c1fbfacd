"""A text file's bytes as text, whichever program saved them."""

import codecs
import re
from typing import NamedTuple

# UTF-32 comes first: its little-endian mark begins with UTF-16's.
_MARKS = {
    codecs.BOM_UTF32_LE: "utf-32-le",
    codecs.BOM_UTF32_BE: "utf-32-be",
    codecs.BOM_UTF8: "utf-8",
    codecs.BOM_UTF16_LE: "utf-16-le",
    codecs.BOM_UTF16_BE: "utf-16-be",
}
_SIGNATURES = {
    b"PK\x03\x04": "a zip archive, or a document such as .xlsx or .docx; unpack it, or save it as CSV or plain text",
    b"\xd0\xcf\x11\xe0": "an Office document such as .xls or .doc; save it as CSV or plain text",
    b"%PDF-": "a PDF; save its words as plain text",
    b"\x1f\x8b": "compressed with gzip; unpack it",
}
_SAMPLE_BYTES = 1 << 16
_CONTROL = re.compile("[\x00-\x08\x0e-\x19\x1c-\x1f]")  # ESC and the end mark of DOS do occur in text
# Ordinary in UTF-8, and nonsense such as "Ã©" or "â€™" in Windows-1252.
_SURELY_UTF_8 = re.compile(
    rb"[\xc2\xc3][\x80-\xbf]|[\xc4-\xc8][\x80-\xbf][a-z]|\xe2[\x80-\x9f][\x80-\xbf]|\xef\xbb\xbf|\xf0\x9f[\x80-\xbf]{2}"
    rb"|[\xc2-\xdf][\x80-\xbf][\xc2-\xdf][\x80-\xbf]|[\xe0-\xef][\x80-\xbf]{2}[\xe0-\xef][\x80-\xbf]{2}"
)
_REMEDY = "save the file as UTF-8, or name its encoding with --encoding"


class EncodingError(ValueError):
    """Bytes that cannot be read as text. The message gives the remedy and quotes no content."""


class DecodedText(NamedTuple):
    text: str
    guessed_windows_1252: bool


def decode_text(data: bytes, encoding: str | None = None) -> DecodedText:
    """Every line end becomes a line feed. A byte-order mark outranks `encoding`."""
    named = None if encoding is None else _codec_name(encoding)
    for signature, kind in _SIGNATURES.items():
        if data.startswith(signature):
            raise EncodingError(f"this is not a text file: it is {kind}")
    text, guessed = _decode(data, named)
    sample = text[:_SAMPLE_BYTES]
    if "\0" in text or len(_CONTROL.findall(sample)) > max(1, len(sample) // 50):
        raise EncodingError(f"this is not a text file: it holds NUL or control bytes; {_REMEDY}")
    if "\r" in text:
        text = text.replace("\r\n", "\n").replace("\r", "\n")
    return DecodedText(text, guessed)


def _codec_name(encoding: str) -> str:
    try:
        "a".encode(encoding)  # also refuses codecs that are not for text, such as base64
    except (LookupError, ValueError):
        raise EncodingError(
            f"the encoding {encoding!r} is unknown; give --encoding a name such as utf-8, windows-1251 or shift-jis"
        ) from None
    return codecs.lookup(encoding).name


def _decode(data: bytes, named: str | None) -> tuple[str, bool]:
    for mark, codec in _MARKS.items():
        if data.startswith(mark):
            return _strictly(memoryview(data)[len(mark) :], codec, "mend that line and save the file as UTF-8"), False
    wide = _wide_codec(data[:_SAMPLE_BYTES])
    if named is not None:
        return _as_named(data, wide if wide and wide.startswith(named) else named, wide), False
    if wide is not None:
        return _strictly(data, wide, _REMEDY), False
    try:
        return data.decode(), False
    except UnicodeDecodeError as error:
        stray = error.start
    if b"\0" in data:
        raise EncodingError(f"this is not a text file: it holds NUL bytes; {_REMEDY}")
    if _holds_utf_8(data, stray):
        line = _line_at(data, stray, "utf-8")
        raise EncodingError(
            f"line {line} is not UTF-8, though other parts of the file are; mend that line, "
            "or name the whole file's encoding with --encoding"
        )
    return _strictly(data, "windows-1252", _REMEDY), True


def _as_named(data: bytes, named: str, wide: str | None) -> str:
    # Most codecs accept any bytes, so a wrong name would otherwise garble the text in silence.
    evident = wide or ("utf-8" if _is_plainly_utf_8(data, named) else None)
    if evident is not None and not named.startswith(evident):
        raise EncodingError(f"the file is in {evident}, not {named}; leave out --encoding")
    return _strictly(data, named, _REMEDY)


def _is_plainly_utf_8(data: bytes, named: str) -> bool:
    if data.isascii():
        return named.startswith(("utf-16", "utf-32")) and b"\n" in data and b"\0" not in data
    try:
        data.decode()
    except UnicodeDecodeError:
        return False
    return True


def _wide_codec(sample: bytes) -> str | None:
    """UTF-16 or UTF-32 without a mark. In those, spaces, line ends and most alphabets bring control bytes."""
    controls = len(_CONTROL.findall(sample.decode("latin-1")))
    if not controls or (controls < len(sample) / 4 and sample.isascii()):
        return None
    scores = {}
    for codec in ("utf-32-le", "utf-32-be", "utf-16-le", "utf-16-be"):
        try:
            text = codecs.getincrementaldecoder(codec)().decode(sample)
        except UnicodeDecodeError:
            continue
        line_ends, alphabetic = text.count("\n") + text.count("\r"), sum(character < "\u1000" for character in text)
        # Narrow text that is read as wide loses its line ends inside other characters.
        keeps_lines = line_ends * 2 > sample.count(b"\n") + sample.count(b"\r")
        if not _CONTROL.search(text) and (keeps_lines or alphabetic * 2 > len(text)):
            scores[codec] = (line_ends, alphabetic)
    return max(scores, key=scores.__getitem__, default=None)


def _holds_utf_8(data: bytes, stray: int) -> bool:
    nearby = data[max(0, stray - _SAMPLE_BYTES) : stray + _SAMPLE_BYTES].decode(errors="replace")
    invalid = nearby.count("\ufffd")
    valid = len(nearby) - len(nearby.encode("ascii", "ignore")) - invalid
    return valid > invalid or _SURELY_UTF_8.search(data) is not None


def _strictly(data: bytes | memoryview, codec: str, remedy: str) -> str:
    try:
        return str(data, codec)
    except UnicodeError as error:
        line = _line_at(data, getattr(error, "start", 0), codec)
        raise EncodingError(f"line {line} is not valid {codec}; {remedy}") from None


def _line_at(data: bytes | memoryview, offset: int, codec: str) -> int:
    before = str(memoryview(data)[:offset], codec, "replace")
    return 1 + before.count("\n") + before.count("\r") - before.count("\r\n")
