"""A blocklist compiled against a vocabulary: which tokens would finish a phrase after a given text."""

from collections import defaultdict
from collections.abc import Iterator
from threading import Lock

import numpy as np
from cachetools import LRUCache

from decoding.arrays import Ids
from decoding.blocklist import Blocklist, parse_entry
from decoding.matching.folding import SYLLABLE, WORD, fold, join_folded, traits_before
from decoding.matching.lexicon import Lexicon
from decoding.matching.matcher import Finishers
from decoding.matching.phrases import Opening, PhraseSet

_CACHE_ENTRY_BYTES = 400
_NO_IDS = np.empty(0, np.int32)


class CompiledList:
    def __init__(self, blocklist: Blocklist, lexicon: Lexicon) -> None:
        self._lexicon = lexicon
        self.token_ids: Ids = np.array(blocklist.token_ids, np.int32)
        self.phrases = PhraseSet(parse_entry(entry, lexicon.match_accents) for entry in blocklist.phrases)
        self._within_token = self._find_within_tokens()

        cache_bytes = 2**18 + 100 * len(self.phrases)
        self._endings: LRUCache[Opening, Ids] = LRUCache(cache_bytes, lambda ids: ids.nbytes + _CACHE_ENTRY_BYTES)
        self._lock = Lock()
        self.approximate_bytes = (
            cache_bytes
            + sum(200 + 2 * len(phrase) for phrase in self.phrases.open_ends[True])
            + sum(ids.nbytes for ids in (self.token_ids, *self._within_token))
        )

    @property
    def reach(self) -> int:
        return self.phrases.longest + 1 if self.phrases else 0

    def opening_depths(self, folded: str) -> list[int]:
        return [len(opening.text) for opening in self.phrases.openings(folded)]

    def finishers(self, folded: str, pending: bytes) -> Iterator[Finishers]:
        """Every token in which a phrase would end, were the text to stop there."""
        if not pending:
            yield Finishers(self._within_token[traits_before(folded[-1]) if folded else 0])
            for opening in self.phrases.openings(folded):
                yield Finishers(self._finish(opening), len(opening.text))
            return
        yield from self._finishers_that_continue(folded, pending)
        # Any other token leaves the character broken.
        broken = pending.decode(errors="replace")
        if self.ends_in(folded, broken):
            yield Finishers(self._lexicon.fresh_ids)
        for finishers in self.finishers(folded + broken, b""):
            yield Finishers(np.setdiff1d(finishers.ids, self._lexicon.continuing_ids, assume_unique=True))

    def ends_in(self, folded: str, added: str) -> bool:
        """Whether a phrase ends in `added`, which is not yet folded."""
        return any(True for _ in self._match_starts(folded, added, self.phrases.openings(folded)))

    def _match_starts(self, folded: str, added: str, openings: list[Opening]) -> Iterator[int]:
        text = join_folded(folded, fold(added, self._lexicon.match_accents))
        return self.phrases.match_starts(text, len(folded), openings)

    def _finishers_that_continue(self, folded: str, pending: bytes) -> Iterator[Finishers]:
        openings = self.phrases.openings(folded)
        by_depth: dict[int | None, list[int]] = defaultdict(list)
        for token in self._lexicon.continuing_ids:
            added = (pending + self._lexicon.token_bytes[token]).decode(errors="replace")
            for start in self._match_starts(folded, added, openings):
                by_depth[len(folded) - start if start <= len(folded) else None].append(token)
        for depth, ids in by_depth.items():
            yield Finishers(np.array(ids), depth)

    def _find_within_tokens(self) -> list[Ids]:
        """Tokens that hold a whole phrase, for each kind of character that can come before them."""
        lexicon = self._lexicon
        anywhere, at_edges = (
            lexicon.anywhere.find(self.phrases.endings(Opening("", at_edge), lexicon.anywhere.rests))
            for at_edge in (False, True)
        )
        at_edges = at_edges[lexicon.edges[at_edges]]
        joining_traits = lexicon.traits[at_edges] * lexicon.is_token_start[at_edges]
        return [
            np.unique(lexicon.token_at[np.concatenate((anywhere, at_edges[joining_traits & traits == 0]))])
            for traits in range((WORD | SYLLABLE) + 1)
        ]

    def _finish(self, opening: Opening) -> Ids:
        with self._lock:
            ids = self._endings.get(opening)
        if ids is None:
            tokens = self._lexicon.token_starts.rests
            endings = list(self.phrases.endings(opening, tokens))
            if opening.text.endswith(" "):  # A token's own space then folds into this one.
                endings += self.phrases.endings(opening, tokens, " ")
            ids = np.unique(self._lexicon.token_at[self._lexicon.token_starts.find(endings)]) if endings else _NO_IDS
            with self._lock:
                if self._endings.getsizeof(ids) <= self._endings.maxsize:
                    self._endings[opening] = ids
        return ids
