"""Logits and explicit state in, decisions out. Start reading at `step.py`."""

from importlib import import_module
from typing import TYPE_CHECKING

if TYPE_CHECKING:
    from decoding.guard.public import Guard
    from decoding.sampling.safe_sample import safe_nucleus_sample
    from decoding.steering.processor import BlocklistProcessor

__all__ = ["BlocklistProcessor", "Guard", "safe_nucleus_sample"]

_MODULES = {
    "BlocklistProcessor": "steering.processor",
    "Guard": "guard.public",
    "safe_nucleus_sample": "sampling.safe_sample",
}


def __getattr__(name: str) -> object:
    """Imported at first use, so that a program which only guards text loads no sampler."""
    if name not in _MODULES:
        raise AttributeError(name)
    return getattr(import_module(f"decoding.{_MODULES[name]}"), name)
