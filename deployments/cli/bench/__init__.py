"""`bridle bench`: load-tests OpenAI-compatible servers and compares them."""

from deployments.cli.bench.command import add_arguments, run

__all__ = ["add_arguments", "run"]
