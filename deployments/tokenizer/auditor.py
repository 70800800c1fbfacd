"""Writes a request's hits to the audit log: as they come, or with `--audit-context` once the text around them has."""

from collections.abc import Iterable, Iterator, Sequence
from contextlib import suppress

from decoding.matching.patterns import SlowPatternError
from decoding.matching.spans import PART_NAMES
from decoding.rules.rule import Hit, Rule
from deployments.audit.hits import AuditLog, Contexts, Origin
from deployments.policy.text_policy import TextPolicy
from deployments.settings import PolicySettings
from deployments.tokenizer.chat.parser import Parser
from deployments.tokenizer.transcript import Transcript


class Auditor:
    def __init__(self, settings: PolicySettings, rules: TextPolicy) -> None:
        self.log, self.waits, self._rules = AuditLog(settings.audit_log), settings.audit_context, rules

    def note(self, transcript: Transcript, hit: Hit) -> None:
        if not self.waits:
            self.log.write(_origin(transcript), hit)

    def finish(self, transcript: Transcript) -> None:
        """It searches the text again, so call it on a thread."""
        if not self.waits:
            return
        job = transcript.job
        rules = [*self._rules.policy.rules_for(job.tenant, job.system, PART_NAMES), *job.rules.rules]
        self.write_in_context(_origin(transcript), _with_their_texts(transcript), rules)

    def write_in_context(self, origin: Origin, hits: Iterable[tuple[Hit, str]], rules: Sequence[Rule]) -> None:
        """Each hit comes with the text that its reader got."""
        contexts = Contexts(rules, self._rules.searches)
        for hit, text in hits:
            context = None
            with suppress(SlowPatternError):
                context = contexts.around(hit, text)
            self.log.write(origin, hit, context)


def _origin(transcript: Transcript) -> Origin:
    tenant, places = transcript.job.tenant, transcript.screened.places
    return Origin(transcript.request_id, transcript.reply_id, tenant, transcript.list_version, places)


def _with_their_texts(transcript: Transcript) -> Iterator[tuple[Hit, str]]:
    yield from ((each.hit, each.text) for each in transcript.screened.hits)
    for choice in (choice for choice in transcript.choices.values() if choice.hits):
        parser = Parser(transcript)
        parser.feed(choice.whole)
        for hit, (part, at) in zip(choice.hits, parser.locate(hit.at for hit in choice.hits), strict=True):
            yield hit._replace(at=at), part.text if part else ""
