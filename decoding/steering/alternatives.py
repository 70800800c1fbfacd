"""The alternatives that a reply lists beside a token's log-probability. None of them completes a match."""

from collections.abc import Iterable, Sequence
from typing import NamedTuple

import numpy as np

from decoding.arrays import Masked, Scores
from decoding.guard.guard import GuardState
from decoding.sampling.logprobs import Distribution
from decoding.sampling.shortlist import Shortlist
from decoding.state import Outlet, Row
from decoding.steering.steering import Steering
from decoding.steering.tokens import spell

MOST_ROUNDS = 8  # of passing over blocked tokens, before a position gets fewer alternatives than were asked for

Alternatives = tuple[tuple[int, float], ...]


def alternatives(
    row: Row, model: Distribution, avoided: list[Masked], count: int | None, steering: Steering
) -> Alternatives:
    if not count:
        return ()
    legal = model.raw.without([*avoided, *steering.blocked_ids(row), *steering.finishers(row)])
    for _ in range(MOST_ROUNDS):
        best = legal.best(count)
        if not (blocked := [token for token in best if not steering.may_list(row, token)]):
            break
        legal = legal.without([np.array(blocked)])
    return tuple((token, model.logprob(token)) for token in best if token not in blocked)


class PromptScore(NamedTuple):
    logprob: float
    alternatives: Alternatives


class PromptScorer:
    """Scores each of a prompt's tokens after the first, as their logits come, chunk by chunk."""

    def __init__(self, prompt: Sequence[int], alternatives: int | None) -> None:
        self.scores: list[PromptScore] = []
        self._prompt, self._alternatives = prompt, alternatives
        self._row = Row()

    def read(self, start: int, logits: Iterable[Scores | Shortlist], steering: Steering) -> None:
        lexicon = steering.lexicon
        for position, row in enumerate(logits, start):
            # A prompt that was recomputed gives some positions twice.
            if position == len(self.scores) < len(self._prompt) - 1:
                added, pending = spell(self._row.pending, lexicon.token_bytes[self._prompt[position]])
                text, model = self._row.text + added, Distribution(row)
                self._row = Row(text=text, pending=pending, outlet=Outlet(guard=GuardState(source_length=len(text))))
                listed = alternatives(self._row, model, [lexicon.missing_ids], self._alternatives, steering)
                self.scores.append(PromptScore(model.logprob(self._prompt[position + 1]), listed))
