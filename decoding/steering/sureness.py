"""Tells where the model was sure of a match. The action `auto` steers only where it was not.

A rewind gives the model's second choice, and where the model was sure of a fact, its second choice is false.
"""

import math
import re
from collections.abc import Sequence

from decoding.arrays import Masked
from decoding.guard.findings import Finding
from decoding.sampling.logprobs import Distribution
from decoding.spec import TaskSpec, bit_of
from decoding.state import Row
from decoding.steering.tokens import token_at

SURE_OF_A_NAME, SURE_OF_A_COMMON_WORD = 1 / 3, 2 / 3
"""The least shares. A common word has synonyms, so its second choice is less often false than a name's."""

PROMPTS_WEIGHT = 2
"""A word that the prompt has is likely to be a fact that the model was told, so its share counts double."""

COMPARED = 64
"""A share is of this many likeliest tokens. Every shortlist has them, so a share does not depend on shortlisting."""

_WORD = re.compile(r"\S+")


def sure_tokens(
    model: Distribution, spec: TaskSpec, unavailable: Sequence[Masked], spellings: Sequence[bytes], is_constrained: bool
) -> dict[int, float]:
    """The next tokens that the model may be sure of, with their shares before temperature, truncation and penalties.

    ` Apple` and `apple` are one answer, so they add up. Among a grammar's few choices, so do `Pay` and `P`.
    """
    logits = model.raw.without(unavailable).best(COMPARED)
    peak, words = max(logits.values(), default=0), {token: spellings[token].strip().lower() for token in logits}
    weights = dict.fromkeys(words.values(), 0.0)
    for token, logit in logits.items():
        weights[words[token]] += math.exp(logit - peak)
    if is_constrained:
        weights.pop(b"", None)  # Whitespace between JSON's tokens is no answer.
        least = SURE_OF_A_NAME * sum(weights.values())
        shares = {word: 1.0 for word in weights if _weight_of_overlapping(word, weights) >= least}
    else:
        total = sum(weights.values())
        shares = {
            word: weight / total * (PROMPTS_WEIGHT if spec.prompt_words & bit_of(word) else 1)
            for word, weight in weights.items()
            if PROMPTS_WEIGHT * weight >= SURE_OF_A_NAME * total
        }
    return {token: shares[word] for token, word in words.items() if shares.get(word, 0) >= SURE_OF_A_NAME}


def _weight_of_overlapping(word: bytes, weights: dict[bytes, float]) -> float:
    return sum(weight for other, weight in weights.items() if word.startswith(other) or other.startswith(word))


def first_doubt(row: Row, match: Finding) -> int | None:
    """The first held token that begins a word of the match, and that the model was not sure of."""
    committed, start, end = row.committed_length, max(match.span.start, 0), match.span.end
    least = SURE_OF_A_COMMON_WORD if row.text[start:end].islower() else SURE_OF_A_NAME
    for word in _WORD.finditer(row.text, start, end):
        at = token_at(row.held, word.start() - committed)
        if word.start() >= committed and row.held[at].sureness < least:
            return at
    return None


def is_sure(row: Row, match: Finding) -> bool:
    """Whether `auto` leaves this match to the guard, which redacts it."""
    return match.rule.action == "auto" and first_doubt(row, match) is None


def is_one_token(row: Row, match: Finding) -> bool:
    """A word that the vocabulary has whole is a real word, as `apply` is beside `Apple`, and no misspelling."""
    start, end = match.span[:2]
    while start and row.text[start - 1].isalpha():
        start -= 1
    while row.text[end : end + 1].isalpha():
        end += 1
    return len({token_at(row.held, at - row.committed_length) for at in (start, end - 1)}) == 1
