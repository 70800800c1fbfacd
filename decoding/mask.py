"""The one mask. Greedy, sampling, beams and the alternatives in log-probabilities all get their logits here."""

from collections.abc import Iterable, Iterator, Sequence
from typing import NamedTuple

import numpy as np

from decoding.arrays import Ids, Scores
from decoding.matching.folding import join_folded
from decoding.matching.lexicon import Lexicon
from decoding.matching.matcher import Finishers, Matcher
from decoding.matching.tail import Tail


def apply_mask(logits: Scores, masked: Iterable[Ids]) -> Scores:
    legal = logits.copy()
    for ids in masked:
        legal[ids] = -np.inf
    return legal


class Blocked(NamedTuple):
    """What may not come next in one row."""

    token_ids: list[Ids]
    finishers: list[Finishers]

    @property
    def everything(self) -> list[Ids]:
        return self.token_ids + [finishers.ids for finishers in self.finishers]

    def holds(self, token: int) -> bool:
        return any(token in ids for ids in self.everything)


class Mask:
    """One request's lists, the operator's and its own, read against its text."""

    def __init__(self, lexicon: Lexicon, lists: Sequence[Matcher], lead: str = "") -> None:
        self.lexicon = lexicon
        self._token_ids = [ids for ids in (lexicon.missing_ids, *(list_.token_ids for list_ in lists)) if len(ids)]
        self._phrase_lists = [list_ for list_ in lists if list_.reach]
        self._lead = lead
        self._last: tuple[Tail, Blocked] | None = None

    @property
    def has_phrases(self) -> bool:
        return bool(self._phrase_lists)

    def blocked_after(self, tail: Tail) -> Blocked:
        if self._last and self._last[0] is tail:  # A shortlist's check has just asked.
            return self._last[1]
        finishers = [
            finishers
            for list_, folded in self._readings(tail)
            for finishers in list_.finishers(folded, tail.pending)
            if len(finishers.ids)
        ]
        self._last = tail, Blocked(self._token_ids, finishers)
        return self._last[1]

    def opening_depths(self, tail: Tail) -> set[int]:
        """How far back each phrase that more text could finish would have begun."""
        return {depth for list_, folded in self._readings(tail) for depth in list_.opening_depths(folded)}

    def phrase_ends_in(self, tail: Tail, text: str) -> bool:
        return any(list_.ends_in(folded, text) for list_, folded in self._readings(tail))

    def _readings(self, tail: Tail) -> Iterator[tuple[Matcher, str]]:
        """The output is read alone, and after the prompt for as long as that can differ."""
        for list_ in self._phrase_lists:
            reach = list_.reach
            yield list_, tail.folded[-reach:]
            if self._lead and len(tail.folded) < reach:
                yield list_, join_folded(self._lead, tail.folded)[-reach:]
