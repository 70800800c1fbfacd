"""Logits and explicit state in, decisions out. Start reading at `step.py`."""

from decoding.safe_sample import safe_nucleus_sample

__all__ = ["safe_nucleus_sample"]
