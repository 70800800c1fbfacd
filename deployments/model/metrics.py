"""Prometheus metrics about one model replica."""

from dataclasses import fields, replace

from ray.serve import metrics as instruments
from ray.serve.metrics import Counter, Gauge

from deployments.cluster.process import count
from deployments.cluster.status import ReplicaStatus, UpstreamStatus
from deployments.model.engine.loop import Totals
from deployments.policy.metrics import PolicyMetrics


class ReplicaMetrics:
    def __init__(self) -> None:
        self._totals = {
            "steps": Counter("bridle_steps", "Steps of the model."),
            "rows": Counter("bridle_batch_rows", "Rows in those steps; over the steps, the mean batch size."),
            "model_seconds": Counter("bridle_model_seconds", "Spent in the network."),
            "sampler_seconds": Counter("bridle_sampler_seconds", "Spent in calls to the sampler."),
            "guessed": Counter("bridle_guessed_tokens", "Tokens that the model replica guessed, to run ahead."),
            "guessed_right": Counter("bridle_guessed_tokens_accepted", "Those that the sampler then chose."),
            "drafted": Counter("bridle_drafted_tokens", "Tokens that were copied, or drafted by the draft model."),
            "drafted_right": Counter("bridle_drafted_tokens_accepted", "Those that the model bore out."),
        }
        self._running = Gauge("bridle_running", "Prompts in the batch.")
        self._waiting = Gauge("bridle_waiting", "Prompts that wait in the replica for a row or for pages.")
        self._kv_use = Gauge("bridle_kv_cache_use", "The share of the KV cache's pages that requests hold.")
        self._policy = PolicyMetrics(instruments)
        self._upstream_up = Gauge("bridle_upstream_up", "1 while an upstream engine can be used.", ("url",))
        self._upstream_totals = {
            "requests": Counter("bridle_upstream_requests", "Requests for tokens sent to an engine.", ("url",)),
            "tokens": Counter("bridle_upstream_tokens", "Tokens that came back, kept or thrown away.", ("url",)),
        }
        self._reported = Totals()
        self._reported_upstreams: dict[str, UpstreamStatus] = {}

    def report(self, status: ReplicaStatus, totals: Totals) -> None:
        for field in fields(totals):
            count(self._totals[field.name], getattr(totals, field.name) - getattr(self._reported, field.name))
        self._running.set(status.running)
        self._waiting.set(status.waiting)
        if status.pages:
            self._kv_use.set(1 - status.free_pages / status.pages)
        for upstream in status.upstreams:
            self._upstream_up.set(int(upstream.error is None), {"url": upstream.url})
            for name, counter in self._upstream_totals.items():
                before = getattr(self._reported_upstreams.get(upstream.url), name, 0)
                count(counter, getattr(upstream, name) - before, url=upstream.url)
            self._reported_upstreams[upstream.url] = upstream
        self._policy.report(status.blocklist.version, status.blocklist.error)
        self._reported = replace(totals)
