"""Errors that a user can fix. Their messages are shown to the user unchanged."""


class ModelError(ValueError):
    """A checkpoint, corpus or setting that cannot be used."""


class PromptError(ValueError):
    """A prompt or chat that this model cannot read."""
