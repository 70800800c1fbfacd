"""Stands in for `ray.serve.metrics` where there is no Ray. The series keep their names, for the dashboard."""

from collections.abc import Mapping, Sequence
from typing import Any

import prometheus_client


class Instruments:
    def __init__(self) -> None:
        self.registry = prometheus_client.CollectorRegistry()

    def Counter(self, name: str, description: str, tags: Sequence[str] = ()) -> "_Series":
        return _Series(prometheus_client.Counter(name, description, tags, "ray", registry=self.registry))

    def Gauge(self, name: str, description: str, tags: Sequence[str] = ()) -> "_Series":
        return _Series(prometheus_client.Gauge(name, description, tags, "ray", registry=self.registry))

    def Histogram(self, name: str, description: str, buckets: Sequence[float]) -> prometheus_client.Histogram:
        return prometheus_client.Histogram(name, description, namespace="ray", registry=self.registry, buckets=buckets)


class _Series:
    def __init__(self, metric: Any) -> None:
        self._metric = metric

    def inc(self, amount: float = 1, tags: Mapping[str, str] | None = None) -> None:
        self._tagged(tags).inc(amount)

    def set(self, value: float, tags: Mapping[str, str] | None = None) -> None:
        self._tagged(tags).set(value)

    def _tagged(self, tags: Mapping[str, str] | None) -> Any:
        return self._metric.labels(**tags) if tags else self._metric
