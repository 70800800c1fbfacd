"""The wiring: HTTP -> tokenizer -> model -> sampler. `serve_config.yaml` overrides the options here."""

from collections.abc import Mapping
from typing import Any

from ray import serve

from deployments.cluster.rollout import begin_rollout
from deployments.model.replica import ModelReplica
from deployments.sampler.replica import SamplerReplica
from deployments.settings import Settings
from deployments.tokenizer.replica import TokenizerReplica

# Ray's queues know no tenants, so it passes every request on, and the replicas limit each tenant's.
OPEN_REQUESTS = 4096
SAMPLER_CALLS = 64


def build(settings: Settings) -> serve.Application:
    """The application builder that `serve_config.yaml` names."""
    return bind(settings, {})


def bind(settings: Settings, model_options: Mapping[str, Any]) -> serve.Application:
    rollout = begin_rollout(settings)
    settings = settings.model_copy(update={"revision": rollout.revision})
    common: dict[str, Any] = {
        "ray_actor_options": {"num_cpus": 0.1},
        "graceful_shutdown_timeout_s": settings.request_timeout,
        "graceful_shutdown_wait_loop_s": 0.5,
        "health_check_period_s": 5,
        "health_check_timeout_s": 20,
        "max_surge_percent": 100,
        "logging_config": {"enable_access_log": False},
    }
    sampler = serve.deployment(SamplerReplica, name="sampler", max_ongoing_requests=SAMPLER_CALLS, **common).options(
        health_check_timeout_s=10
    )
    model = serve.deployment(ModelReplica, name="model", **common).options(
        max_ongoing_requests=OPEN_REQUESTS,
        ray_actor_options={"num_cpus": 0.5, "num_gpus": int(settings.device == "cuda")},
    )
    tokenizer = serve.deployment(
        serve.ingress()(TokenizerReplica), name="tokenizer", max_ongoing_requests=OPEN_REQUESTS, **common
    )
    sampler_handle = sampler.bind(settings) if settings.sampler == "deployment" else None
    model_handle = model.options(**model_options).bind(settings, rollout, sampler_handle)
    graph: serve.Application = tokenizer.bind(settings, rollout, model_handle)
    return graph
