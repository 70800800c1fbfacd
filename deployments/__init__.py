"""The Ray Serve graph, its HTTP routes and the command line."""

from importlib import import_module

__all__ = ["LocalModel"]  # See below.


def __getattr__(name: str) -> object:
    """Imported at first use, so that a replica or a command loads only what it needs."""
    if name not in __all__:
        raise AttributeError(name)
    return getattr(import_module("deployments.local"), name)
