"""Every setting that decides what a training run produces."""

import math
from dataclasses import dataclass, fields

from model.errors import ModelError

WARM_UP_STEPS = 10
FINAL_RATE_SHARE = 0.02


@dataclass(frozen=True)
class Recipe:
    layers: int = 4
    heads: int = 4
    width: int = 128
    context: int = 256
    steps: int = 800
    minutes: float | None = None  # where given, the clock drives the schedule and `steps` is unused
    batch_characters: int = 2048
    learning_rate: float = 0.01
    weight_decay: float = 0.1
    seed: int = 0

    def __post_init__(self) -> None:
        for name in (field.name for field in fields(self)):
            value, may_be_zero = getattr(self, name), name in ("seed", "weight_decay")
            if value is not None and not (0 < value < 2**63 or (may_be_zero and value == 0)):
                lowest = "0 or more" if may_be_zero else "above 0"
                raise ModelError(f"{flag_of(name)} must be {lowest} and below 2**63, not {value}")
        # Rotary embeddings turn a head's values in pairs.
        if self.width % (2 * self.heads):
            raise ModelError(f"--width ({self.width}) must be a multiple of twice --heads ({self.heads})")

    @property
    def mlp_width(self) -> int:
        return 32 * math.ceil(self.width * 8 / 3 / 32)

    @property
    def batch_windows(self) -> int:
        return max(1, self.batch_characters // self.context)

    def least_memory(self, vocab_size: int) -> int:
        """A lower bound in bytes: the weights, the momenta, and the activations kept for the backward pass."""
        weights = self.width * (self.layers * (4 * self.width + 3 * self.mlp_width) + 2 * vocab_size)
        kept_per_character = self.layers * (10 * self.width + 4 * self.mlp_width) + 2 * vocab_size
        return 4 * (2 * weights + max(weights, self.batch_windows * self.context * kept_per_character))

    def progress(self, step: int, seconds: float) -> float:
        """The fraction of the schedule that is done, from 0 to 1."""
        return min(1.0, step / self.steps if self.minutes is None else seconds / (60 * self.minutes))

    def rate_share(self, step: int, progress: float) -> float:
        """The learning rate as a fraction of its peak: a short warm-up, then a linear decay."""
        return min(1.0, (step + 1) / WARM_UP_STEPS) * (1 - (1 - FINAL_RATE_SHARE) * progress)

    def window_length(self, progress: float, passes: float) -> int:
        """Short windows come first: they are cheaper, and early in training the model cannot use distant text."""
        # A small text overfits after a few passes, so the windows must reach the full context by then.
        pieces = 4 if progress < 0.3 and passes < 3 else 2 if progress < 0.6 and passes < 6 else 1
        return max(1, self.context // pieces)


def flag_of(setting: str) -> str:
    return "--" + setting.replace("_", "-")
