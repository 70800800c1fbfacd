"""A blocklist compiled against a vocabulary: which tokens would finish a phrase after a given text."""

from collections.abc import Iterator
from threading import Lock

import numpy as np
from cachetools import LRUCache

from decoding.arrays import Ids
from decoding.matching.budget import check_budget
from decoding.matching.folding import SYLLABLE, WORD, fold, join_folded, traits_before
from decoding.matching.phrases import Opening
from decoding.matching.search import ListSearch
from decoding.matching.words import Words
from decoding.rules.blocklist import Blocklist
from decoding.steering.lexicon import Lexicon

_CACHE_ENTRY_BYTES = 400
_NO_IDS = np.empty(0, np.int32)


class CompiledList(ListSearch):
    """In each method, `text` is a row's text so far, and `lead` is the end of its prompt."""

    def __init__(self, blocklist: Blocklist, lexicon: Lexicon) -> None:
        super().__init__(blocklist, lexicon.match_accents)
        self._lexicon = lexicon
        self.token_ids: Ids = np.array(blocklist.token_ids, np.int32)
        if self.forms:  # A search needs only some entries as words, and a mask needs them all.
            self.words = Words(blocklist.phrases, lexicon.match_accents, undisguises=True)
        self.phrases = self.words.phrases
        self._within_token = self._find_within_tokens()

        cache_bytes = 2**18 + 100 * len(self.phrases)
        self._endings: LRUCache[Opening, Ids] = LRUCache(cache_bytes, lambda ids: ids.nbytes + _CACHE_ENTRY_BYTES)
        self._lock = Lock()
        entry_bytes = sum(300 + 3 * len(entry) for entry in blocklist.phrases + blocklist.allowed)
        self.approximate_bytes = (
            cache_bytes
            + (2 * entry_bytes + 2**21 if self.forms else entry_bytes)
            + 20 * sum(map(len, blocklist.protected))
            + sum(ids.nbytes for ids in (self.token_ids, *self._within_token))
        )

    def finishers(self, text: str, pending: bytes, lead: str) -> Iterator[Ids]:
        """The tokens of the whole vocabulary that would complete a phrase as it is written."""
        for reading in self.words.finder.readings(text, len(text), lead) if self.phrases else ():
            if reading.offsets is None and (lead + text).endswith(reading.text):
                yield from self._finishers(fold(reading.text, self._lexicon.match_accents), pending)

    def _finishers(self, folded: str, pending: bytes) -> Iterator[Ids]:
        if not pending:
            yield self._within_token[traits_before(folded[-1]) if folded else 0]
            yield from map(self._finish, self.phrases.openings(folded))
            return
        lexicon = self._lexicon
        openings = self.phrases.openings(folded)
        continuing = (
            id_ for id_ in lexicon.continuing_ids if self._ends_in(folded, openings, pending + lexicon.token_bytes[id_])
        )
        yield np.fromiter(continuing, np.int32)
        # Any other token leaves the character broken.
        if self._ends_in(folded, openings, pending):
            yield lexicon.fresh_ids
        for ids in self._finishers(folded + pending.decode(errors="replace"), b""):
            yield np.setdiff1d(ids, lexicon.continuing_ids, assume_unique=True)

    def _ends_in(self, folded: str, openings: list[Opening], added: bytes) -> bool:
        text = join_folded(folded, fold(added.decode(errors="replace"), self._lexicon.match_accents))
        return any(True for _ in self.phrases.matches(text, len(folded), openings))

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
            check_budget()
            tokens = self._lexicon.token_starts.rests
            endings = list(self.phrases.endings(opening, tokens))
            if opening.text.endswith(" "):  # A token's own space then folds into this one.
                endings += self.phrases.endings(opening, tokens, " ")
            ids = np.unique(self._lexicon.token_at[self._lexicon.token_starts.find(endings)]) if endings else _NO_IDS
            with self._lock:
                if self._endings.getsizeof(ids) <= self._endings.maxsize:
                    self._endings[opening] = ids
        return ids
