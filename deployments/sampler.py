"""The `sampler` deployment: masks, then draws or extends beams, for a whole step at a time."""

from decoding.sampler import Call, Outcome
from deployments.local_sampler import LocalSampler
from deployments.process import prepare_replica
from deployments.settings import Settings
from model.checkpoint import Checkpoint
from model.vocabulary import Vocabulary


class SamplerReplica:
    async def __init__(self, settings: Settings) -> None:  # type: ignore[misc]  # Ray awaits it.
        vocabulary = Vocabulary(Checkpoint(settings.model, settings.revision))
        self._sampler = await LocalSampler(vocabulary, settings.match_accents).load()
        prepare_replica()

    async def __call__(self, call: Call) -> list[Outcome]:
        return await self._sampler(call)
