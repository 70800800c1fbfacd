"""Gathers the entries of one file or of `user_config`, and checks each as it arrives."""

import re
from collections import defaultdict
from collections.abc import Callable

from decoding.rules.blocklist import Blocklist, BlocklistError, parse_entry
from decoding.rules.files.doubts import (
    ACCENTS_IGNORED,
    ONLY_PUNCTUATION,
    comes_down_to_punctuation,
    doubt_about,
    looks_vietnamese_or_turkish,
)

MOST_PHRASES = 200_000
_MOST_PLACES_NAMED = 5
_SHARE_THAT_SHOWS_A_LANGUAGE = 0.1  # One foreign name in a long list does not.
_TOKEN_ID = re.compile("[1-9][0-9]{0,5}|0")
_FRACTION = re.compile(r"-?\d*[.,]\d+")
_SURROGATE = re.compile("[\ud800-\udfff]")


class EntryError(ValueError):
    """A fault at one place in a file or in `user_config`. Like a warning, it never quotes the content."""

    def __init__(self, place: int, problem: str) -> None:
        super().__init__(problem)
        self.place = place  # This is a line of a file, or a position in `user_config`.


class Entries:
    def __init__(self, match_accents: bool, has_token: Callable[[int], bool]) -> None:
        self._match_accents = match_accents
        self._has_token = has_token
        self._phrases: dict[str, int] = {}  # Maps each phrase to the place where it first appears.
        self._token_ids: dict[int, None] = {}
        self._warned_places: defaultdict[str, dict[int, None]] = defaultdict(dict)
        self.is_empty_on_purpose = False
        self.notes: dict[str, None] = {}  # Notes may quote the file, so only `bridle check` shows them.

    def add_phrase(self, written: str, place: int) -> None:
        phrase = written.strip()
        if phrase in self._phrases:
            return
        if "\n" in phrase or "\r" in phrase:
            raise EntryError(
                place, "the entry runs over several lines; check its quotes and indentation, and give each entry a line"
            )
        if _SURROGATE.search(phrase):
            raise EntryError(place, "the entry holds half of an escaped character; write the character itself")
        try:
            parsed = parse_entry(phrase, self._match_accents)
        except BlocklistError as error:
            raise EntryError(place, f"{error}; mend or remove the entry") from None
        if len(self._phrases) == MOST_PHRASES:
            raise EntryError(place, f"the list passes the limit of {MOST_PHRASES:,} phrases here; shorten it")
        if comes_down_to_punctuation(phrase, parsed):
            self.warn(place, ONLY_PUNCTUATION)
        elif doubt := doubt_about(phrase):
            self.warn(place, doubt)
        self._phrases[phrase] = place

    def add_token_id(self, token_id: int, place: int) -> None:
        if token_id < 0 or not self._has_token(token_id):
            raise EntryError(place, "the model has no token with this id; use the ids of this model's tokenizer")
        self._token_ids[token_id] = None

    def warn(self, place: int, warning: str) -> None:
        self._warned_places[warning][place] = None

    def note(self, note: str) -> None:
        self.notes[note] = None

    def blocklist(self, source: str) -> Blocklist:
        if not (self._phrases or self._token_ids) and self.is_empty_on_purpose and self._warned_places:
            raise BlocklistError(f"{source}: `phrases` is empty, but the file holds more; move that in, or remove it")
        if not (self._phrases or self._token_ids or self.is_empty_on_purpose):
            raise BlocklistError(f"{source}: there are no entries; to block nothing on purpose, write `phrases: []`")
        return Blocklist.of(self._phrases, self._token_ids)

    def warnings(self, source: str, unit: str) -> tuple[str, ...]:
        """Returns one warning for each kind of doubt, so that a long list cannot flood the log."""
        if self._phrases and not self._token_ids and all(map(_TOKEN_ID.fullmatch, self._phrases)):
            self.warn(
                next(iter(self._phrases.values())),
                "every entry is a number, and is blocked as text; token ids go under `token_ids` in JSON or YAML",
            )
        fractions = [place for phrase, place in self._phrases.items() if _FRACTION.fullmatch(phrase)]
        if len(fractions) > len(self._phrases) / 2:
            self.warn(fractions[0], "most entries look like scores; check that the phrases' column is the one read")
        if not self._match_accents:
            accented = [place for phrase, place in self._phrases.items() if looks_vietnamese_or_turkish(phrase)]
            if accented and len(accented) >= _SHARE_THAT_SHOWS_A_LANGUAGE * len(self._phrases):
                self.warn(accented[0], ACCENTS_IGNORED)
        return tuple(
            f"{source}, {_name_places(list(places), unit)}: {warning}"
            for warning, places in self._warned_places.items()
        )


def _name_places(places: list[int], unit: str) -> str:
    first, *others = places
    if not others:
        return f"{unit} {first}"
    named = ", ".join(map(str, others[:_MOST_PLACES_NAMED]))
    unnamed = len(others) - _MOST_PLACES_NAMED
    return f"{unit} {first} (also {named}{f' and {unnamed:,} more' if unnamed > 0 else ''})"
