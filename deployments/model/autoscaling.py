"""Scales the model on rows, since a request with 16 choices is as much work as 16 requests."""

from collections.abc import Iterable
from typing import Any

from ray.serve.config import AutoscalingContext

EXTRA_ROWS = "extra_rows"


def autoscaling_stats(rows_by_job: Iterable[int], max_rows: int) -> dict[str, float]:
    """Ray counts each request once. A request stays on one replica, so it never counts for more than one batch."""
    return {EXTRA_ROWS: sum(min(rows, max_rows) - 1 for rows in rows_by_job)}


def by_rows(context: AutoscalingContext) -> tuple[float, dict[str, Any]]:
    """The policy that `serve_config.yaml` names. Ray applies the bounds and the delays to its result."""
    if not context.current_num_replicas or context.config is None:
        return context.target_num_replicas, {}
    extra_rows = sum((context.aggregated_metrics or {}).get(EXTRA_ROWS, {}).values())
    return (context.total_num_requests + extra_rows) / context.config.get_target_ongoing_requests(), {}
