"""The `sampler` deployment: masks, then draws or extends beams, for a whole step at a time."""

from deployments.cluster.fingerprint import Envelope, MismatchError, fingerprint_of, unseal
from deployments.cluster.process import prepare_replica
from deployments.messages import Outcome
from deployments.sampler.local import LocalSampler
from deployments.settings import Settings
from model.vocabulary import Vocabulary


class SamplerReplica:
    async def __init__(self, settings: Settings) -> None:  # type: ignore[misc]  # Ray awaits it.
        vocabulary = Vocabulary(settings.checkpoint())
        self._sampler = await LocalSampler(vocabulary, settings.match_accents).load()
        self._fingerprint = fingerprint_of(vocabulary, settings.match_accents)
        prepare_replica()

    async def __call__(self, envelope: Envelope) -> list[Outcome] | None:
        """Returns None to a caller with another fingerprint."""
        try:
            call = unseal(envelope, self._fingerprint)
        except MismatchError:
            return None
        return await self._sampler(call)
