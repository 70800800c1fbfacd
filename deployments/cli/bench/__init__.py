"""Loads OpenAI-style servers and compares them: `bridle bench`."""

from deployments.cli.bench.command import add_arguments, run

__all__ = ["add_arguments", "run"]
