"""Rotary position embeddings and their scalings."""

import math

import torch
from torch import Tensor

from model.networks.architecture import Rope


class Rotary:
    def __init__(self, rope: Rope, head_size: int) -> None:
        exponents = torch.arange(0, head_size, 2, dtype=torch.float32, device="cpu") / head_size
        self.frequencies = _scale(1.0 / rope.theta**exponents, rope)
        self.gain = _yarn_gain(rope) if rope.kind == "yarn" else 1.0
        self.dynamic_factor = rope.settings["factor"] if rope.kind == "dynamic" else 0.0
        self.trained_length = rope.trained_length

    def at(self, positions: Tensor, dtype: torch.dtype) -> tuple[Tensor, Tensor]:
        """Cosines and signed sines, [..., tokens, 1, head size], for `rotate`."""
        self.frequencies = self.frequencies.to(positions.device)
        positions = positions[..., None, None]
        angles = positions * (self._dynamic_frequencies(positions) if self.dynamic_factor else self.frequencies)
        cos, sin = angles.cos() * self.gain, angles.sin() * self.gain
        return torch.cat((cos, cos), -1).to(dtype), torch.cat((-sin, sin), -1).to(dtype)

    def _dynamic_frequencies(self, positions: Tensor) -> Tensor:
        """Each token has the frequencies of a text that ends with it, so its cached keys suit any longer text."""
        stretch = 1 + self.dynamic_factor * (positions + 1 - self.trained_length).clamp(min=0) / self.trained_length
        return self.frequencies * stretch ** torch.linspace(0, -1, len(self.frequencies), device=positions.device)


def rotate(heads: Tensor, cos: Tensor, sin: Tensor) -> Tensor:
    return torch.addcmul(heads * cos, heads.roll(heads.shape[-1] // 2, -1), sin)


def _scale(frequencies: Tensor, rope: Rope) -> Tensor:
    if rope.kind in ("default", "dynamic"):
        return frequencies
    stretched = frequencies / rope.settings["factor"]
    if rope.kind == "linear":
        return stretched
    kept = _llama3_kept_share(frequencies, rope) if rope.kind == "llama3" else _yarn_kept_share(len(frequencies), rope)
    return torch.lerp(stretched, frequencies, kept.clamp(0, 1))


def _llama3_kept_share(frequencies: Tensor, rope: Rope) -> Tensor:
    turns = frequencies * rope.trained_length / math.tau
    low, high = rope.settings["low_freq_factor"], rope.settings["high_freq_factor"]
    return (turns - low) / (high - low)


def _yarn_kept_share(pairs: int, rope: Rope) -> Tensor:
    def pair_that_turns(turns: float) -> float:
        return pairs * math.log(rope.trained_length / (turns * math.tau), rope.theta)

    first = pair_that_turns(rope.settings.get("beta_fast") or 32)
    last = pair_that_turns(rope.settings.get("beta_slow") or 1)
    if rope.settings.get("truncate", True):
        first, last = math.floor(first), math.ceil(last)
    first, last = max(first, 0), min(last, 2 * pairs - 1)
    return 1 - (torch.arange(pairs, device="cpu") - first) / (last - first or 0.001)


def _yarn_gain(rope: Rope) -> float:
    settings = rope.settings
    if "attention_factor" in settings:
        return settings["attention_factor"]
    growth = 0.1 * math.log(max(settings["factor"], 1))
    if settings.get("mscale") and settings.get("mscale_all_dim"):
        return (1 + growth * settings["mscale"]) / (1 + growth * settings["mscale_all_dim"])
    return 1 + growth
