"""Prometheus metrics about the policy in force."""

from typing import Any


class PolicyMetrics:
    def __init__(self, instruments: Any) -> None:
        """`instruments` is `ray.serve.metrics`, or has the same classes."""
        self._version = instruments.Gauge("bridle_blocklist_version", "1 for the version in force.", ("version",))
        self._error = instruments.Gauge("bridle_blocklist_load_error", "1 while a source of the list cannot be loaded.")
        self._reported: str | None = None

    def report(self, version: str, error: str | None) -> None:
        self._error.set(int(error is not None))
        if self._reported not in (None, version):
            self._version.set(0, {"version": self._reported})
        self._version.set(1, {"version": version})
        self._reported = version
