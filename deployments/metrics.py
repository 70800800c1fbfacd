"""Prometheus metrics, through Ray's own. Ray exports each under its name with `ray_` before it."""

from dataclasses import fields, replace

from ray.serve.metrics import Counter, Gauge, Histogram

from deployments.engine import Totals
from deployments.status import ReplicaStatus
from deployments.transcript import Transcript

SECONDS = [0.002, 0.005, 0.01, 0.02, 0.05, 0.1, 0.2, 0.5, 1, 2, 5, 10, 30, 60]


class RequestMetrics:
    def __init__(self) -> None:
        self._first_token = Histogram("bridle_time_to_first_token_seconds", "Of streams.", SECONDS)
        self._between_tokens = Histogram("bridle_time_between_tokens_seconds", "Of streams.", SECONDS)
        self._requests = Counter("bridle_requests", "By how they ended.", ("outcome",))
        self._tokens = Counter("bridle_tokens", "Of prompts, of prompts found cached, and of completions.", ("kind",))
        self._interventions = Counter("bridle_interventions", "Steps at which the likeliest token was masked.")
        self._rewinds = Counter("bridle_rewinds", "Returns to where a blocked phrase began.")
        self._resumes = Counter("bridle_resumes", "Requests moved to another replica.")

    def first_token(self, seconds: float) -> None:
        self._first_token.observe(seconds)

    def later_tokens(self, seconds_each: float) -> None:
        self._between_tokens.observe(seconds_each)

    def resumed(self) -> None:
        self._resumes.inc()

    def ended(self, transcript: Transcript, outcome: str) -> None:
        self._requests.inc(1, {"outcome": outcome})
        if transcript.choices:
            _add(self._tokens, transcript.prompt_tokens, kind="prompt")
            _add(self._tokens, transcript.cached_tokens, kind="cached")
            _add(self._tokens, transcript.completion_tokens, kind="completion")
            _add(self._interventions, transcript.interventions)
            _add(self._rewinds, transcript.rewinds)


class ReplicaMetrics:
    def __init__(self) -> None:
        self._totals = {
            "steps": Counter("bridle_steps", "Steps of the model."),
            "rows": Counter("bridle_batch_rows", "Rows in those steps; over the steps, the mean batch size."),
            "model_seconds": Counter("bridle_model_seconds", "Spent in the network."),
            "sampler_seconds": Counter("bridle_sampler_seconds", "Spent waiting for the sampler."),
        }
        self._running = Gauge("bridle_running", "Prompts in the batch.")
        self._waiting = Gauge("bridle_waiting", "Prompts that wait in the replica for a row or for pages.")
        self._kv_use = Gauge("bridle_kv_cache_use", "The share of the KV cache's pages that requests hold.")
        self._version = Gauge("bridle_blocklist_version", "1 for the version in force.", ("version",))
        self._load_error = Gauge("bridle_blocklist_load_error", "1 while a source of the list cannot be loaded.")
        self._reported = Totals()
        self._reported_version: str | None = None

    def report(self, status: ReplicaStatus, totals: Totals) -> None:
        for field in fields(totals):
            _add(self._totals[field.name], getattr(totals, field.name) - getattr(self._reported, field.name))
        self._running.set(status.running)
        self._waiting.set(status.waiting)
        self._kv_use.set(1 - status.free_pages / status.pages)
        self._load_error.set(int(status.blocklist.error is not None))
        if self._reported_version not in (None, status.blocklist.version):
            self._version.set(0, {"version": str(self._reported_version)})
        self._version.set(1, {"version": status.blocklist.version})
        self._reported, self._reported_version = replace(totals), status.blocklist.version


def _add(counter: Counter, amount: float, **tags: str) -> None:
    if amount > 0:  # Ray refuses zero.
        counter.inc(amount, tags)
