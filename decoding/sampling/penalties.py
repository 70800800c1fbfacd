"""What a request does to the logits before the mask, and the end tokens that it holds off."""

from collections.abc import Sequence

import numpy as np

from decoding.arrays import Ids, Scores
from decoding.spec import Options, TaskSpec


def penalise(logits: Scores, spec: TaskSpec, output: Sequence[int]) -> Scores:
    """Repetition counts the prompt and the output; presence and frequency count only the output."""
    options = spec.options
    if not options.has_penalties:
        return logits
    logits = logits.copy()
    if options.repetition_penalty != 1:
        seen = np.array([*spec.repeatable, *output], np.int64)
        values = logits[seen]
        logits[seen] = np.where(values > 0, values / options.repetition_penalty, values * options.repetition_penalty)
    if output and (options.presence_penalty or options.frequency_penalty):
        seen, counts = np.unique(output, return_counts=True)
        logits[seen] -= options.presence_penalty + options.frequency_penalty * counts
    if options.logit_bias:
        ids, biases = zip(*options.logit_bias, strict=True)
        logits[list(ids)] += np.array(biases, np.float32)
    return logits


def untimely_end_tokens(options: Options, end_token_ids: Sequence[int], length: int) -> list[Ids]:
    if length < options.min_tokens:
        return [np.array([*end_token_ids, *options.stop_token_ids], np.int64)]
    return [np.array(end_token_ids, np.int64)] if options.ignore_eos else []
