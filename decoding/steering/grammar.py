"""Which tokens a grammar allows. llguidance's matchers cannot be pickled, so they are a cache and never state."""

from collections.abc import Collection, Hashable, Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass
from threading import Lock

import numpy as np
from cachetools import LRUCache
from llguidance import LLMatcher, LLTokenizer, TokenizerWrapper

from decoding.arrays import Flags
from decoding.spec import TaskSpec

GRAMMARS_KEPT = 64
CURSORS_KEPT = 256
SHARE_IN_FREE_TEXT = 0.25
"""Where a grammar allows less of the vocabulary than this, it may be leading to a dead end."""


class GrammarError(Exception):
    """llguidance gave up. It never raises, and its error would otherwise look like a normal end."""


class _Tokens:
    """The model's tokens, then one for each byte, to spell any text, and last an end token of llguidance's own."""

    bos_token_id = None

    def __init__(self, token_bytes: Sequence[bytes | None]) -> None:
        self.size = len(token_bytes)
        # A leading 0xFF marks a special token.
        self.tokens = [token or b"\xff<[%d]>" % id_ for id_, token in enumerate(token_bytes)]
        self.tokens += [*(bytes([byte]) for byte in range(256)), b"\xff<end>"]
        self.eos_token_id = len(self.tokens) - 1

    def __call__(self, text: bytes) -> list[int]:
        return [self.size + byte for byte in text]


@dataclass
class _Cursor:
    matcher: LLMatcher
    origin: LLMatcher  # that it is a copy of
    ids: Sequence[int] = ()  # that it has consumed
    allowed: Flags | None = None  # after them


class Grammars:
    """One vocabulary's compiled grammars, and the matchers that are following rows."""

    def __init__(self, token_bytes: Sequence[bytes | None], end_token_ids: Collection[int]) -> None:
        self.spell, self.end_token_ids = _Tokens(token_bytes), end_token_ids
        self.special_ids = np.flatnonzero([not token for token in token_bytes])
        self._tokenizer = LLTokenizer(TokenizerWrapper(self.spell))
        self._compiled: LRUCache[str, LLMatcher] = LRUCache(GRAMMARS_KEPT)
        self._cursors: LRUCache[Hashable, _Cursor] = LRUCache(CURSORS_KEPT)
        self._lock = Lock()

    def __contains__(self, source: str) -> bool:
        return source in self._compiled

    def compile(self, source: str) -> LLMatcher:
        with self._lock:
            matcher = self._compiled.get(source)
        if matcher is None:
            matcher = LLMatcher(self._tokenizer, source, log_level=0)
            with self._lock:
                self._compiled[source] = matcher
        return matcher

    @contextmanager
    def cursor(self, source: str, key: Hashable, ids: Sequence[int]) -> Iterator[_Cursor]:
        """A matcher that has consumed as many of `ids` as it can. The same key finds one that is nearly there."""
        with self._lock:
            cursor = self._cursors.pop((source, key), None)
        cursor = self._moved(cursor, source, ids)
        # All matchers of a grammar share one lexer, which fails for good when its budget is spent. Others may have
        # spent it, so this row gets a second try on a new one.
        if cursor.matcher.is_error():
            self._forget(source, cursor)
            cursor = self._moved(None, source, ids)
        yield cursor
        if cursor.matcher.is_error():
            self._forget(source, cursor)
            raise GrammarError
        with self._lock:
            self._cursors[source, key] = cursor

    def _moved(self, cursor: _Cursor | None, source: str, ids: Sequence[int]) -> _Cursor:
        shared = _shared_length(cursor.ids, ids) if cursor else 0
        if not cursor or (shared < len(cursor.ids) and not cursor.matcher.rollback(len(cursor.ids) - shared)):
            compiled = self.compile(source)
            with self._lock:
                cursor, shared = _Cursor(compiled.deep_copy(), compiled), 0
        if not shared == len(ids) == len(cursor.ids):
            taken = cursor.matcher.try_consume_tokens(list(ids[shared:])) if shared < len(ids) else 0
            cursor.ids, cursor.allowed = ids[: shared + taken], None
            if len(cursor.ids) < len(ids):
                cursor.matcher.compute_bitmask()  # A failed lexer refuses every token, and says why only here.
        return cursor

    def _forget(self, source: str, cursor: _Cursor) -> None:
        with self._lock:
            if self._compiled.get(source) is cursor.origin:
                del self._compiled[source]


class Grammar:
    """One task's grammar. In each method, `key` names the row, so that its matcher need not start over."""

    def __init__(self, grammars: Grammars, source: str, spec: TaskSpec) -> None:
        self._grammars, self._source, self._task = grammars, source, (spec.options.seed, spec.prompt_hash)
        self._enders = [*grammars.end_token_ids, *spec.options.stop_token_ids]
        self._size = grammars.spell.size
        self.spell = grammars.spell

    def allowed(self, key: Hashable, ids: Sequence[int]) -> Flags:
        """For each of the model's tokens, whether it may come next. End tokens may not: ask `is_complete`."""
        return self._allowed(key, ids)[: self._size]

    def forbidden(self, key: Hashable, ids: Sequence[int]) -> Flags:
        """The grammar's part of the mask. End tokens and stop tokens may come once the text is complete."""
        forbidden = ~self.allowed(key, ids)
        if self.is_complete(key, ids):
            forbidden[self._enders] = False
        return forbidden

    def is_constrained(self, key: Hashable, ids: Sequence[int]) -> bool:
        return bool(np.count_nonzero(self.allowed(key, ids)) < SHARE_IN_FREE_TEXT * self._size)

    def ways_on(self, key: Hashable, ids: Sequence[int]) -> set[int]:
        """The single bytes (as `spell` gives them) and special tokens that may come next, and the end if it may."""
        allowed, specials = self._allowed(key, ids), self._grammars.special_ids
        return {*(np.flatnonzero(allowed[self._size :]) + self._size).tolist(), *specials[allowed[specials]].tolist()}

    def fits(self, key: Hashable, ids: Sequence[int]) -> bool:
        """Whether they begin a valid text."""
        with self._grammars.cursor(self._source, (self._task, key), ids) as cursor:
            return len(cursor.ids) == len(ids)

    def is_complete(self, key: Hashable, ids: Sequence[int]) -> bool:
        with self._grammars.cursor(self._source, (self._task, key), ids) as cursor:
            return len(cursor.ids) == len(ids) and cursor.matcher.is_accepting()

    def is_finished(self, key: Hashable, ids: Sequence[int]) -> bool:
        """Complete, with nothing that could follow."""
        return self.is_complete(key, ids) and not self.allowed(key, ids).any()

    def _allowed(self, key: Hashable, ids: Sequence[int]) -> Flags:
        with self._grammars.cursor(self._source, (self._task, key), ids) as cursor:
            if len(cursor.ids) < len(ids):
                raise GrammarError
            if cursor.allowed is None:
                bits = np.frombuffer(cursor.matcher.compute_bitmask(), np.uint8)
                cursor.allowed = np.unpackbits(bits, count=len(self.spell.tokens), bitorder="little").view(bool)
            return cursor.allowed


def _shared_length(first: Sequence[int], second: Sequence[int]) -> int:
    length = min(len(first), len(second))
    if first[:length] == second[:length]:
        return length
    return next((at for at in range(length) if first[at] != second[at]), length)
