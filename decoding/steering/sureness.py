"""Tells where the model was sure of a match. The action `auto` steers only where it was not.

A rewind gives the model's second choice, and where the model was sure of a fact, its second choice is false.
"""

import math
import re
from collections import defaultdict
from collections.abc import Sequence

from decoding.arrays import Masked
from decoding.guard.findings import Finding
from decoding.sampling.logprobs import Distribution
from decoding.spec import bits_of
from decoding.state import Row
from decoding.steering.tokens import token_at

SURE_OF_A_NAME, SURE_OF_A_COMMON_WORD = 1 / 3, 2 / 3
"""The least shares. A common word has synonyms, so its second choice is less often false than a name's."""

PROMPTS_WEIGHT = 2
"""A word that the prompt has is likely to be a fact that the model was told, so its share counts double."""

CLEAR_LEAD, LEAST_LEADING_SHARE = 1.5, 0.2
"""The likeliest token counts as a third if it is this far ahead of the next one, and has this share."""

COMPARED = 64
"""A share is of this many likeliest tokens. Every shortlist has them, so a share does not depend on shortlisting."""

_WORD, _LETTERS = re.compile(r"\S+"), re.compile(r"[^\W_]+")
_IN_PROSE = re.compile(r"(?<![^\s(\"“])[^\W_]+(?![\w@/]|\.\w)")


def sure_tokens(
    model: Distribution, unavailable: Sequence[Masked], words: Sequence[bytes], is_constrained: bool
) -> dict[int, float]:
    """The next tokens that the model may be sure of, with their shares before temperature, truncation and penalties.

    ` Apple` and `apple` are one answer, so they add up. Under a grammar's few choices, a token also adds up with its
    prefixes and extensions.
    """
    logits = model.raw.without(unavailable).best(COMPARED)
    peak, weights = next(iter(logits.values()), 0), defaultdict[bytes, float](float)
    for token, logit in logits.items():
        weights[words[token]] += math.exp(logit - peak)
    if is_constrained:
        weights.pop(b"", None)  # Whitespace between JSON's tokens is no answer.
        least = SURE_OF_A_NAME * sum(weights.values())
        shares = {word: 1.0 for word in weights if _weight_of_overlapping(word, weights) >= least}
    else:
        total, runner_up = sum(weights.values()), min(sorted(weights.values())[-2:], default=0)
        leading = max(CLEAR_LEAD * runner_up, LEAST_LEADING_SHARE * total)
        least = SURE_OF_A_NAME * total / PROMPTS_WEIGHT
        shares = {
            word: max(weight / total, SURE_OF_A_NAME * (weight >= leading))
            for word, weight in weights.items()
            if weight >= least
        }
    return {token: shares[words[token]] for token in logits if words[token] in shares}


def _weight_of_overlapping(word: bytes, weights: dict[bytes, float]) -> float:
    return sum(weight for other, weight in weights.items() if word.startswith(other) or other.startswith(word))


def first_doubt(row: Row, match: Finding, lead: str, prompt_words: int) -> int | None:
    """The first held token that begins a word of the match, and that the model was not sure of."""
    committed, start, end = row.committed_length, max(match.span.start, 0), match.span.end
    from_the_prompt = lead[match.span.start :] if match.span.start < 0 else ""
    least = SURE_OF_A_COMMON_WORD if (from_the_prompt + row.text[start:end]).islower() else SURE_OF_A_NAME
    for word in _WORD.finditer(row.text, start, end):
        if word.start() >= committed and (word.start() or not from_the_prompt[-1:].strip()):
            at, bits = token_at(row.held, word.start() - committed), bits_of(word[0])
            if row.held[at].sureness * (PROMPTS_WEIGHT if bits & prompt_words == bits else 1) < least:
                return at
    return None


def is_ordinary(row: Row, near_miss: Finding) -> bool:
    """Whether a near miss is made of real words, as `apply` is beside `Apple`, and so must not be redacted.

    A word is real if the vocabulary has it whole, or if it stands in prose in lower case while the entry is a name.
    """
    span, committed = near_miss.span, row.committed_length
    is_a_name = not (span.entry or "").islower()

    def is_real(word: re.Match[str]) -> bool:
        is_one_token = len({token_at(row.held, at - committed) for at in (word.start(), word.end() - 1)}) == 1
        return is_one_token or bool(is_a_name and word[0].islower() and _IN_PROSE.match(row.text, word.start()))

    words = [
        each for each in _LETTERS.finditer(row.text, committed) if span.start < each.end() and each.start() < span.end
    ]
    is_spaced = len(words) == len(row.text[max(span.start, 0) : span.end].split())
    return is_spaced and all(map(is_real, words))
