"""Logits and explicit state in, decisions out. Start reading at `step.py`."""

from decoding.sampling.safe_sample import safe_nucleus_sample
from decoding.steering.processor import BlocklistProcessor

__all__ = ["BlocklistProcessor", "safe_nucleus_sample"]
