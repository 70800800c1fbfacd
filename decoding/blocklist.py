"""A blocklist as it is written, and what each of its entries means."""

import hashlib
import json
from collections.abc import Iterable
from dataclasses import dataclass
from typing import NamedTuple

from decoding.matching.folding import fold

LONGEST_PHRASE = 1000
"""In folded characters. A row remembers this much of its text, so that any later list can be checked against it."""


class BlocklistError(ValueError):
    """A list that cannot be used. The message never quotes an entry, since it reaches logs and `/info`."""


class Phrase(NamedTuple):
    text: str  # folded
    open_start: bool  # a word may go on before it
    open_end: bool


def parse_entry(entry: str, match_accents: bool = False) -> Phrase:
    folded = fold(entry, match_accents).strip()
    phrase = folded.removeprefix("*").removesuffix("*")
    if not phrase:
        raise BlocklistError("the entry holds no phrase, only spaces, hyphens, invisible characters or a *")
    if phrase != phrase.strip():
        raise BlocklistError("the entry has a * that does not touch its phrase; remove the * or the gap beside it")
    if len(phrase) > LONGEST_PHRASE:
        raise BlocklistError(f"the entry has {len(phrase)} characters, and the most is {LONGEST_PHRASE}")
    return Phrase(phrase, folded.startswith("*"), folded.endswith("*"))


@dataclass(frozen=True)
class Blocklist:
    phrases: tuple[str, ...]
    token_ids: tuple[int, ...]
    digest: str  # the same for the same entries in any order

    @classmethod
    def of(cls, phrases: Iterable[str] = (), token_ids: Iterable[int] = ()) -> "Blocklist":
        phrases, token_ids = tuple(dict.fromkeys(phrases)), tuple(dict.fromkeys(token_ids))
        content = json.dumps([sorted(phrases), sorted(token_ids)])
        return cls(phrases, token_ids, hashlib.sha256(content.encode()).hexdigest())

    @property
    def version(self) -> str:
        return version_of(self.digest)

    def __bool__(self) -> bool:
        return bool(self.phrases or self.token_ids)


def version_of(digest: str) -> str:
    """The short form that users see. Caches use the whole digest, which no request can collide with."""
    return digest[:8]


EMPTY_BLOCKLIST = Blocklist.of()
