"""A vocabulary, indexed by its tokens' folded text."""

from collections.abc import Iterable, Sequence
from itertools import accumulate

import numpy as np

from decoding.arrays import Ids
from decoding.matching.folding import fold, traits_after, traits_before
from decoding.matching.phrases import prefix_range


def continues_a_character(token: bytes) -> bool:
    return b"\x80" <= token[:1] <= b"\xbf"


class Places:
    """Places in the tokens' texts, sorted by what follows each within its token."""

    def __init__(self, rests: list[str], places: list[int], edges: np.typing.NDArray[np.bool_]) -> None:
        order = sorted(range(len(rests)), key=rests.__getitem__)
        self.rests = [rests[index] for index in order]
        self._places = np.array(places, np.int32)[order]
        self._edges = edges

    def find(self, phrases: Iterable[tuple[str, bool]]) -> Ids:
        """Where any of these (text, open end) begins, if its end is open or at a word edge."""
        hits = [
            (found.start, len(found), len(text), open_end)
            for text, open_end in phrases
            if (found := prefix_range(self.rests, text))
        ]
        firsts, counts, lengths, open_ends = np.array(hits, np.int64).reshape(-1, 4).T
        within = np.arange(counts.sum()) - np.repeat(counts.cumsum() - counts, counts)
        places: Ids = self._places[np.repeat(firsts, counts) + within]
        ends_well = np.repeat(open_ends, counts).astype(bool) | self._edges[places + np.repeat(lengths, counts)]
        return places.compress(ends_well)


class Lexicon:
    """The tokens' folded texts are joined, with a space after each. The arrays here are indexed by place in that."""

    def __init__(
        self, token_bytes: Sequence[bytes | None], end_token_ids: Sequence[int], match_accents: bool = False
    ) -> None:
        self.token_bytes = [token or b"" for token in token_bytes]
        self.words = [token.strip().lower() for token in self.token_bytes]  # ` Apple` and `apple` are one word.
        self.end_token_ids = tuple(end_token_ids)
        self.match_accents = match_accents
        self.missing_ids: Ids = np.flatnonzero([token is None for token in token_bytes])
        self.continuing_ids = [id_ for id_, token in enumerate(self.token_bytes) if continues_a_character(token)]
        self.fresh_ids = np.delete(np.arange(len(token_bytes)), self.continuing_ids)

        texts = [fold(token.decode(errors="replace"), match_accents) for token in self.token_bytes]
        starts = [0, *accumulate(len(text) + 1 for text in texts)][:-1]
        joined = "".join(text + " " for text in texts)
        before = np.fromiter(map(traits_before, joined), np.uint8, len(joined))
        self.traits = np.fromiter(map(traits_after, joined), np.uint8, len(joined))
        self.edges = np.roll(before, 1) & self.traits == 0
        self.token_at = np.repeat(np.arange(len(texts), dtype=np.int32), [len(text) + 1 for text in texts])
        self.is_token_start = np.zeros(len(joined), bool)
        self.is_token_start[starts] = True

        self.token_starts = Places(texts, starts, self.edges)
        # No phrase begins with a space.
        inner = [(id_, at) for id_, text in enumerate(texts) for at, letter in enumerate(text) if letter != " "]
        rests, places = [texts[id_][at:] for id_, at in inner], [starts[id_] + at for id_, at in inner]
        self.anywhere = Places(rests, places, self.edges)
