"""Reads the entries in a deployment's `user_config`, which Ray has already parsed."""

from collections.abc import Callable

from decoding.rules.blocklist import BlocklistError
from decoding.rules.files.doubts import ONE_PHRASE, SEPARATOR
from decoding.rules.files.entries import Entries, EntryError
from decoding.rules.files.reader import ListFile

INLINE_SOURCE = "user_config"


def read_inline(config: object, match_accents: bool, has_token: Callable[[int], bool]) -> ListFile:
    if not isinstance(config, dict) or not config.keys() <= {"phrases", "token_ids"}:
        raise BlocklistError(f"{INLINE_SOURCE}: the only keys are `phrases` and `token_ids`, each with a list")
    for key, items in config.items():
        if not isinstance(items, list | tuple):
            raise BlocklistError(f"{INLINE_SOURCE}: `{key}` is not a list; for none, write `{key}: []`")
    entries = Entries(match_accents, has_token)
    entries.is_empty_on_purpose = "phrases" in config
    for key, add in (("phrases", _add_phrase), ("token_ids", _add_token_id)):
        try:
            for place, item in enumerate(config.get(key, ()), 1):
                add(entries, item, place)
        except EntryError as error:
            raise BlocklistError(f"{INLINE_SOURCE}, `{key}` entry {error.place}: {error}") from None
    return ListFile(entries.blocklist(INLINE_SOURCE), entries.warnings(INLINE_SOURCE, "`phrases` entry"))


def _add_phrase(entries: Entries, item: object, place: int) -> None:
    if not isinstance(item, str):
        # The original spelling is lost: `no` and `off` both arrive as False, and `007` arrives as 7.
        raise EntryError(place, "YAML did not read the entry as text; put quotes around it")
    entries.add_phrase(item, place)
    if SEPARATOR.search(item):
        entries.warn(place, ONE_PHRASE)


def _add_token_id(entries: Entries, item: object, place: int) -> None:
    if not isinstance(item, int) or isinstance(item, bool):
        raise EntryError(place, "a token id is a whole number without quotes; text goes under `phrases`")
    entries.add_token_id(item, place)
