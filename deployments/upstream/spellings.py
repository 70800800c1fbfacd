"""The model's vocabulary, as far as an engine's must agree with it."""

import asyncio
import random
from collections.abc import Awaitable, Callable, Iterator, Sequence
from functools import cached_property
from itertools import islice

from decoding.steering.tokens import spell
from deployments.observations import Tokens
from model.vocabulary import Vocabulary

TOKENS_IN_A_REQUEST, TOKENS_IN_A_SAMPLE = 2048, 32
MOST_UNSPELT_SHARE = 0.05
"""An engine spells nothing for a token that it takes to be unused. Some vocabularies have thousands."""

MOST_WAYS = 16
SEPARATORS = (b"\x1f", b"\x1e", b"\x01", b"|", b"\n")

Detokenize = Callable[[Sequence[int]], Awaitable[str]]


class Spellings:
    def __init__(self, vocabulary: Vocabulary) -> None:
        self.size, self._bytes = vocabulary.size, [each or b"" for each in vocabulary.token_bytes]
        self.needed_size = max(token for token, each in enumerate(vocabulary.token_bytes) if each is not None) + 1
        added = vocabulary.tokenizer.get_added_tokens_decoder()
        self._names = {token: each.content for token, each in added.items() if token < self.size}
        self._ids = {each: token for token, each in enumerate(self._bytes) if each and token not in added}
        self.letter = self._ids.get(b"a", next(token for each, token in self._ids.items() if each.isascii()))
        self._separator = next((self._ids[each] for each in SEPARATORS if each in self._ids), self.letter)

    def end_inside_a_character(self, tokens: Sequence[int]) -> bool:
        return bool(spell(b"", b"".join(self._bytes[token] for token in tokens))[1])

    def ways_before(self, last: Sequence[int], text: str, count: int) -> list[Tokens]:
        """The ways in which `count` tokens, each ending inside a character, spell `text` with the `last` ones."""
        data, end = text.encode(), b"".join(self._bytes[token] for token in last)
        if count <= 0 or data == end:  # While an engine speculates, its count can run ahead of its tokens.
            return [()]

        def ways(start: int, count: int) -> Iterator[Tokens]:
            if not count and start == len(data) - len(end):
                yield ()
            for stop in range(start + 1, len(data) - len(end) + 1) if count > 0 else ():
                if data[start:stop] in self._ids and spell(b"", data[:stop])[1]:
                    yield from ((self._ids[data[start:stop]], *rest) for rest in ways(stop, count - 1))

        return list(islice(ways(0, count), MOST_WAYS)) if data.endswith(end) else []

    async def difference(self, detokenize: Detokenize, is_thorough: bool) -> str | None:
        """How an engine's vocabulary differs from this one, going by all tokens or by a few at random."""
        texts = await asyncio.to_thread(lambda: self._texts) if is_thorough else self._texts
        tokens = self._compared if is_thorough else random.choices(self._compared, k=TOKENS_IN_A_SAMPLE)
        separator, unspelt = self._bytes[self._separator].decode(), 0
        for start in range(0, len(tokens), TOKENS_IN_A_REQUEST):
            some = tokens[start : start + TOKENS_IN_A_REQUEST]
            # The separators also keep a decoder from trimming the space before a token.
            spelt = await detokenize([each for token in some for each in (self._separator, token)] + [self._separator])
            if len(pieces := spelt.split(separator)[1:-1]) != len(some):
                return f"it spells the tokens from {some[0]} on in another way"
            for token, piece in zip(some, pieces, strict=True):
                if piece and piece != texts[token] and not self._differs_in_spaces_only(token, piece):
                    return f"its token {token} is {piece!r:.50}, and the model's is {texts[token]!r:.50}"
                unspelt += not piece and token not in self._names
        return f"it lacks {unspelt} tokens" if is_thorough and unspelt > MOST_UNSPELT_SHARE * len(tokens) else None

    @cached_property
    def _texts(self) -> dict[int, str]:
        """Engines answer in text, so a token that is part of a character cannot be compared."""
        texts = {token: each.decode(errors="replace") for token, each in enumerate(self._bytes) if each} | self._names
        separator = self._bytes[self._separator].decode()
        return {token: text for token, text in texts.items() if "\ufffd" not in text and separator not in text}

    @cached_property
    def _compared(self) -> list[int]:
        return sorted(self._texts)

    def _differs_in_spaces_only(self, token: int, piece: str) -> bool:
        """Decoders disagree about the spaces in an added token, and some drop those before punctuation."""
        text = self._texts[token]
        may_differ = token in self._names or any(mark in text for mark in ".,?!'")
        return may_differ and len({each.replace("▁", "").replace(" ", "") for each in (text, piece)}) == 1
