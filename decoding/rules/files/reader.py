"""Reads one list file: decodes it, finds its entries, and reports each fault with the file and line."""

from collections.abc import Callable
from dataclasses import dataclass
from pathlib import Path

from decoding.rules.blocklist import Blocklist, BlocklistError
from decoding.rules.files.encoding import EncodingError, decode_text
from decoding.rules.files.entries import Entries, EntryError
from decoding.rules.files.formats import read_entries
from decoding.rules.files.names import column_number
from decoding.rules.files.options import ReadOptions

LARGEST_FILE_MIB = 64


class UnreadableFileError(BlocklistError):
    """The operating system could not read the file. Its content is not at fault, so another try may work."""


@dataclass(frozen=True)
class ListFile:
    blocklist: Blocklist
    warnings: tuple[str, ...]
    notes: tuple[str, ...] = ()  # Notes say how the file was read. They may quote it, so they are never logged.


def read_blocklist(path: Path, options: ReadOptions, has_token: Callable[[int], bool] = lambda _: True) -> ListFile:
    if column_number(options.column) == 0:
        raise BlocklistError(f"{path}: columns are counted from 1; give --column a number from 1, or a header name")
    entries = Entries(options.match_accents, has_token)
    try:
        text, guessed_windows_1252 = decode_text(read_bytes(path), options.encoding)
        read_entries(text, path.suffix.lower(), options.column, entries)
    except EncodingError as error:
        raise BlocklistError(f"{path}: {error}") from None
    except EntryError as error:
        raise BlocklistError(f"{path}, line {error.place}: {error}") from None
    if guessed_windows_1252:
        entries.warn(
            next(number for number, line in enumerate(text.split("\n"), 1) if not line.isascii()),
            "the file is not UTF-8, so it is read as Windows-1252; save it as UTF-8, or name its --encoding",
        )
    return ListFile(entries.blocklist(str(path)), entries.warnings(str(path), "line"), tuple(entries.notes))


def read_bytes(path: Path) -> bytes:
    largest = LARGEST_FILE_MIB << 20
    try:
        with path.open("rb") as file:
            data = file.read(largest + 1)
    except OSError as error:
        raise UnreadableFileError(
            f"{path}: the file cannot be read ({error.strerror}); check its path and permissions"
        ) from None
    if len(data) > largest:
        raise BlocklistError(f"{path}: the file is over {LARGEST_FILE_MIB} MiB; save the phrases alone")
    return data
