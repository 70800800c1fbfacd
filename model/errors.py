"""Errors that a user can fix. Their messages are shown to the user unchanged."""

import shlex
from collections.abc import Iterator
from contextlib import contextmanager


class ModelError(ValueError):
    """A checkpoint, corpus or setting that cannot be used."""


class UnsupportedModelError(ModelError):
    """A model that Bridle's own engine cannot run, and another engine may."""


@contextmanager
def suggesting_upstream(model: str) -> Iterator[None]:
    try:
        yield
    except UnsupportedModelError as error:
        command = f"bridle serve {shlex.quote(model)} --upstream URL"
        raise ModelError(f"{error}; run it in vLLM or llama-server, and steer that with `{command}`") from None


class PromptError(ValueError):
    """A prompt or chat that this model cannot read."""
