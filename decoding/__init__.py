"""Logits and explicit state in, decisions out. Start reading at `step.py`."""

from decoding.processor import BlocklistProcessor
from decoding.safe_sample import safe_nucleus_sample

__all__ = ["BlocklistProcessor", "safe_nucleus_sample"]
