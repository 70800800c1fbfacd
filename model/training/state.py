"""What `--resume` needs to go on exactly as if the run had never stopped."""

import io
from dataclasses import asdict, dataclass
from pathlib import Path
from typing import Any

import torch

from model.errors import ModelError
from model.networks.architecture import FORMAT_VERSION
from model.training.recipe import Recipe


@dataclass(frozen=True)
class Check:
    """The losses at one of the moments when a run validates and saves."""

    step: int
    seconds: float
    training_loss: float  # the mean since the check before
    validation_loss: float


@dataclass(frozen=True)
class SavedState:
    recipe: Recipe
    corpus_digest: str
    checks: list[Check]
    learner: dict[str, Any]

    def to_bytes(self) -> bytes:
        content = {
            "format_version": FORMAT_VERSION,
            "recipe": asdict(self.recipe),
            "corpus_digest": self.corpus_digest,
            "checks": [asdict(check) for check in self.checks],
            "learner": self.learner,
        }
        buffer = io.BytesIO()
        torch.save(content, buffer)
        return buffer.getvalue()


def read_state(path: Path) -> SavedState:
    try:
        content = torch.load(path, map_location="cpu", weights_only=True)
        version = content["format_version"]
        if version == FORMAT_VERSION:
            checks = [Check(**check) for check in content["checks"]]
            return SavedState(Recipe(**content["recipe"]), content["corpus_digest"], checks, content["learner"])
    except Exception:  # a damaged pickle can raise nearly anything
        raise ModelError(
            f"{path} is damaged, so this run cannot be resumed; the model beside it is untouched"
        ) from None
    raise ModelError(
        f"{path} has format version {version!r}, and this release of Bridle reads version {FORMAT_VERSION}; "
        "upgrade Bridle"
    )


def best_of(checks: list[Check]) -> Check:
    return min(checks, key=lambda check: check.validation_loss)
