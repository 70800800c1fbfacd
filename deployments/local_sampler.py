"""A sampler for a checkpoint, in this process."""

import asyncio

from decoding.blocklist import Blocklist
from decoding.lexicon import Lexicon
from decoding.mask import Mask
from decoding.sampler import Call, Outcome, Sampler
from model.vocabulary import Vocabulary


class LocalSampler:
    """Indexes the vocabulary at first use, since a model replica with a sampler deployment seldom needs it."""

    def __init__(self, vocabulary: Vocabulary, match_accents: bool) -> None:
        self._vocabulary, self._match_accents = vocabulary, match_accents
        self._sampler: Sampler | None = None
        self._loading = asyncio.Lock()

    async def __call__(self, call: Call) -> list[Outcome]:
        return await (await self.load())(call)

    async def mask(self, operators: Blocklist, requests: Blocklist) -> Mask:
        return await (await self.load()).mask(operators, requests)

    async def load(self) -> Sampler:
        async with self._loading:
            if self._sampler is None:
                self._sampler = Sampler(await asyncio.to_thread(self._index))
        return self._sampler

    def _index(self) -> Lexicon:
        return Lexicon(self._vocabulary.token_bytes, self._vocabulary.end_token_ids, self._match_accents)
