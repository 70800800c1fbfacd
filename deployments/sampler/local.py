"""A sampler for a checkpoint, in this process."""

import asyncio
from collections.abc import Sequence

from decoding.rules.rule import Rule
from decoding.steering.lexicon import Lexicon
from decoding.steering.steering import Steering
from deployments.messages import Call, Outcome
from deployments.sampler.service import SamplerService
from model.vocabulary import Vocabulary


class LocalSampler:
    """Indexes the vocabulary at first use, since a model replica with a sampler deployment seldom needs it."""

    def __init__(self, vocabulary: Vocabulary, match_accents: bool) -> None:
        self._vocabulary, self._match_accents = vocabulary, match_accents
        self._sampler: SamplerService | None = None
        self._loading = asyncio.Lock()

    async def __call__(self, call: Call) -> list[Outcome]:
        return await (await self.load())(call)

    async def steering(self, rules: Sequence[Rule], call: Call) -> Steering:
        return await (await self.load()).steering(rules, call)

    async def load(self) -> SamplerService:
        async with self._loading:
            if self._sampler is None:
                self._sampler = await asyncio.to_thread(self._index)
        return self._sampler

    def _index(self) -> SamplerService:
        return SamplerService(
            Lexicon(self._vocabulary.token_bytes, self._vocabulary.end_token_ids, self._match_accents)
        )
