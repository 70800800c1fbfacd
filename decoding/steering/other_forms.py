"""Masks a phrase's other forms across the whole vocabulary, for a caller that cannot check a token after its draw."""

import re
from collections import defaultdict
from collections.abc import Iterator

from decoding.arrays import Flags
from decoding.matching.letters import bare, letters_of
from decoding.matching.lookalikes import without_lookalikes
from decoding.matching.phrases import Opening, PhraseSet, prefix_range
from decoding.matching.search import ListSearch
from decoding.rules.blocklist import Blocklist, Phrase, parse_entry
from decoding.steering.lexicon import Lexicon
from decoding.steering.tokens import spell

_UNFINISHED_ESCAPE = re.compile(r"\\(?:u[0-9a-fA-F]{0,3})?\Z")
_IN_AN_ESCAPE = re.compile("[0-9a-fA-Fnrtu]")


class OtherForms:
    """An index by letters picks the few tokens that could complete a phrase, and the search judges each of them."""

    def __init__(self, blocklist: Blocklist, search: ListSearch, lexicon: Lexicon) -> None:
        self._search, self._lexicon, accents = search, lexicon, lexicon.match_accents
        stems = ((bare(entry, accents), parse_entry(entry, accents)) for entry in blocklist.phrases)
        self._stems = PhraseSet(Phrase(stem, *phrase[1:]) for stem, phrase in stems if stem)
        self._texts = texts = [token.decode(errors="replace") for token in lexicon.token_bytes]
        self._by_first_words: dict[str, list[int]] = defaultdict(list)
        self._whole = []  # the tokens that hold a whole match
        for id_, text in enumerate(texts):
            letters = letters_of(without_lookalikes(text), accents)
            words = [letters.text[:end] for end, is_edge in enumerate(letters.edges) if is_edge and end]
            heads = {word.removesuffix(plural) for word in (*words, letters.text) for plural in ("", "s", "es")}
            for head in heads | ({""} if letters.gaps[0].strip() else set()):
                self._by_first_words[head].append(id_)
            has_a_stem = any(any(self._stems.ends(letters.text, at, at, edge)) for at, edge in enumerate(letters.edges))
            if has_a_stem and search.matches(text):
                self._whole.append(id_)
        self._heads = sorted(self._by_first_words)

    def finishers(self, text: str, pending: bytes, lead: str, is_masked: Flags) -> Iterator[int]:
        """Leaves out the tokens that are masked already."""
        for token in {token for token in self._candidates(text, pending, lead) if not is_masked[token]}:
            grown = text + spell(pending, self._lexicon.token_bytes[token])[0]
            if any(span.is_match for span in self._search.scan(grown, len(text), lead)):
                yield token

    def _candidates(self, text: str, pending: bytes, lead: str) -> Iterator[int]:
        yield from self._whole
        yield from self._lexicon.continuing_ids if pending else ()
        if _UNFINISHED_ESCAPE.search((lead + text)[-5:]):
            yield from (id_ for id_, each in enumerate(self._texts) if _IN_AN_ESCAPE.match(each))
        for reading in self._search.forms.finder.readings(text, len(text), lead) if self._search.forms else ():
            letters = letters_of(reading.text, self._lexicon.match_accents)
            for start in range(max(len(letters.text) - self._stems.longest, 0), len(letters.text)):
                opening = Opening(letters.text[start:], letters.edges[start])
                if opening.text in self._stems.open_ends[opening.at_edge]:  # Only marks are missing, as in `C++`.
                    yield from self._by_first_words[""]
                for ending, is_open in self._stems.endings(opening, self._heads):
                    may_go_on = is_open or letters.gaps[start].endswith(("#", "@"))
                    heads = [self._heads[at] for at in prefix_range(self._heads, ending)] if may_go_on else [ending]
                    yield from (id_ for head in heads for id_ in self._by_first_words.get(head, ()))
