"""Faults that a user can mend. Their messages are shown as they are."""


class ModelError(ValueError):
    """A checkpoint, corpus or setting that cannot be used."""


class PromptError(ValueError):
    """A prompt or chat that this model cannot read."""
