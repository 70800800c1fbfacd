"""A blocklist as it is written, and what each of its entries means."""

import hashlib
import json
import re
from collections.abc import Iterable
from dataclasses import dataclass, replace
from typing import Any, Literal, NamedTuple, TypeVar

from decoding.matching.folding import fold

LONGEST_PHRASE = 1000
"""In folded characters."""

Match = Literal["words", "forms"]
Kind = Literal["email", "phone", "card", "us_ssn", "iban", "secret"]
T = TypeVar("T")
_ELLIPSIS = re.compile(r"^(?:\.{3,9}|…{1,3})|(?:\.{3,9}|…{1,3})$")


class BlocklistError(ValueError):
    """A list that cannot be used. The message never quotes an entry, since it reaches logs and `/info`."""


class Phrase(NamedTuple):
    text: str  # folded
    open_start: bool  # a word may go on before it
    open_end: bool


def without_ellipsis(entry: str) -> str:
    """In `It goes without saying…`, the dots stand for the rest of a sentence."""
    trimmed = _ELLIPSIS.sub("", entry.strip()) if ".." in entry or "…" in entry else entry
    return trimmed if trimmed is entry or any(map(str.isalnum, trimmed)) else entry


def parse_entry(entry: str, match_accents: bool = False) -> Phrase:
    folded = fold(without_ellipsis(entry), match_accents).strip()
    phrase = folded.removeprefix("*").removesuffix("*")
    if not phrase:
        raise BlocklistError(
            "the entry holds no phrase, only spaces, hyphens, invisible characters or a *; "
            "to block an asterisk, write ***"
        )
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
    match: Match = "words"
    allowed: tuple[str, ...] = ()  # a match that lies within one of these phrases is no match
    patterns: tuple[str, ...] = ()
    kinds: tuple[Kind, ...] = ()
    protected: tuple[str, ...] = ()
    match_case: bool = False
    group: str | None = None  # of each pattern, by name or number; the rest of a match is only its context
    allowed_patterns: tuple[str, ...] = ()

    @classmethod
    def of(
        cls,
        phrases: Iterable[str] = (),
        token_ids: Iterable[int] = (),
        *,
        match: Match = "words",
        allowed: Iterable[str] = (),
        patterns: Iterable[str] = (),
        kinds: Iterable[Kind] = (),
        protected: Iterable[str] = (),
    ) -> "Blocklist":
        phrases, token_ids, kinds = _distinct(phrases), _distinct(token_ids), _distinct(kinds)
        allowed, patterns, protected = _distinct(allowed), _distinct(patterns), _distinct(protected)
        match = match if phrases or allowed else "words"
        content = [match, *(sorted(each) for each in (phrases, token_ids, allowed, patterns, kinds, protected))]
        digest = hashlib.sha256(json.dumps(content).encode()).hexdigest()
        return cls(phrases, token_ids, digest, match, allowed, patterns, kinds, protected)

    def with_terms(self, **terms: Any) -> "Blocklist":
        """The same entries, matched in another way. Sorting them again for a digest would hold up other threads."""
        if not (changed := {key: value for key, value in terms.items() if getattr(self, key) != value}):
            return self
        digest = hashlib.sha256(json.dumps([self.digest, sorted(changed.items())]).encode()).hexdigest()
        return replace(self, **changed, digest=digest)

    @property
    def version(self) -> str:
        return version_of(self.digest)

    @property
    def reference(self) -> "Blocklist":
        """The digest with no entries. It stands for the list in a call to a sampler, which keeps compiled lists."""
        return Blocklist((), (), self.digest)

    def __bool__(self) -> bool:
        return bool(self.phrases or self.token_ids or self.patterns or self.kinds or self.protected)


def _distinct(entries: Iterable[T]) -> tuple[T, ...]:
    return tuple(dict.fromkeys(entries))


def version_of(digest: str) -> str:
    """The short form that users see. Caches use the whole digest, which no request can collide with."""
    return digest[:8]


EMPTY_BLOCKLIST = Blocklist.of()
