"""Prometheus metrics about requests."""

from typing import Any

from decoding.rules.rule import Hit
from deployments.audit.lines import AuditStatus
from deployments.tokenizer.transcript import Transcript

HIT_TAGS = ("rule", "action", "part", "tenant")
REQUEST_TAGS = ("outcome", "tenant")
SECONDS = [0.002, 0.005, 0.01, 0.02, 0.05, 0.1, 0.2, 0.5, 1, 2, 5, 10, 30, 60]


class RequestMetrics:
    def __init__(self, instruments: Any) -> None:
        """`instruments` is `ray.serve.metrics`, or has the same three classes."""
        self._first_token = instruments.Histogram("bridle_time_to_first_token_seconds", "Of streams.", SECONDS)
        self._between_tokens = instruments.Histogram("bridle_time_between_tokens_seconds", "Of streams.", SECONDS)
        self._requests = instruments.Counter("bridle_requests", "By how they ended.", REQUEST_TAGS)
        self._tokens = instruments.Counter(
            "bridle_tokens", "Of prompts, of prompts found cached, and of completions.", ("kind",)
        )
        self._interventions = instruments.Counter(
            "bridle_interventions", "Places at which a reply departs from the model's own."
        )
        self._hits = instruments.Counter("bridle_hits", "Matches that a rule acted on or reported.", HIT_TAGS)
        self._rewinds = instruments.Counter("bridle_rewinds", "Returns to where a blocked phrase began.")
        self._resumes = instruments.Counter("bridle_resumes", "Requests moved to another replica.")
        self._queued = instruments.Gauge("bridle_queued", "Requests that no model replica has taken yet.")
        self._audit_waiting = instruments.Gauge(
            "bridle_audit_waiting", "Lines that wait, since the audit log cannot be written."
        )
        self._audit_lost = instruments.Gauge("bridle_audit_lost", "Lines that the audit log's queue had no room for.")

    def queued(self, requests: int) -> None:
        self._queued.set(requests)

    def first_token(self, seconds: float) -> None:
        self._first_token.observe(seconds)

    def later_tokens(self, seconds_each: float) -> None:
        self._between_tokens.observe(seconds_each)

    def hit(self, hit: Hit, tenant: str | None) -> None:
        self._hits.inc(1, {"rule": hit.rule, "action": hit.action, "part": hit.part, "tenant": tenant or ""})

    def unauthorized(self) -> None:
        self.outcome("unauthorized", None)

    def outcome(self, outcome: str, tenant: str | None) -> None:
        self._requests.inc(1, {"outcome": outcome, "tenant": tenant or ""})

    def tokens(self, **kinds: int) -> None:
        for kind, count in kinds.items():
            _count(self._tokens, count, kind=kind)

    def audit(self, status: AuditStatus) -> None:
        self._audit_waiting.set(status.waiting)
        self._audit_lost.set(status.lost)

    def resumed(self) -> None:
        self._resumes.inc()

    def ended(self, transcript: Transcript, outcome: str) -> None:
        self.outcome(outcome, transcript.job.tenant)
        if transcript.choices:
            self.tokens(prompt=transcript.prompt_tokens, cached=transcript.cached_tokens)
            self.tokens(completion=transcript.completion_tokens)
            _count(self._interventions, transcript.interventions)
            _count(self._rewinds, transcript.rewinds)


def _count(counter: Any, amount: int, **tags: str) -> None:
    if amount > 0:  # Ray refuses zero.
        counter.inc(amount, tags)
