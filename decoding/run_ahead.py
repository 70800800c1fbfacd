"""Deciding several steps in one call. The draw is a pure function, so the model's replica can guess each token."""

from collections.abc import Sequence

from decoding.gate import release
from decoding.mask import Mask, Masked, spell
from decoding.sampling.candidates import TooShortError
from decoding.sampling.logprobs import Distribution
from decoding.spec import TaskSpec
from decoding.state import Decision, Move, State
from decoding.steering.choose import choose, key_of
from decoding.steering.rewind import count_to_send, may_rewind
from decoding.text import append


def guess(
    model: Distribution, spec: TaskSpec, output: Sequence[int], rewinds: int, unavailable: Sequence[Masked]
) -> int | None:
    """The token that the sampler will choose, unless a rule steps in."""
    available = model.candidates(spec, output).without(unavailable)
    return available.draw(spec.options, key_of(spec.options, 0, len(output), rewinds))


def skim(
    models: Sequence[Distribution], guesses: Sequence[int], spec: TaskSpec, state: State, mask: Mask
) -> tuple[int, Decision | None]:
    """Decides the first steps with one search of their text, as long as nothing happens in them.

    Returns how many it decided. The result is that of `step` on each in turn, which is left for the rest.
    """
    row, options = state.rows[0], spec.options
    # In these cases a word that begins with an entry matters even if it turns out innocent.
    is_delicate = mask.masks_at_once or options.top_logprobs or row.stepped_in or not may_rewind(row)
    if len(guesses) < 2 or is_delicate or row.ending or not row.text.startswith(row.shown):
        return 0, None
    text = row.text + spell(row.pending, b"".join(mask.lexicon.token_bytes[token] for token in guesses))[0]
    if not all(finding.is_opening for finding in mask.judge(text, row.sent_length)):
        return 0, None

    count, mask.clean_text = 0, text
    try:
        for model, guessed in zip(models, guesses, strict=False):
            chosen, token = choose(row, model, spec, mask)
            if token is None or token.id != guessed or token.intervened or chosen.stepped_in:
                break
            if (grown := append(row, token, options, mask)).ending:
                break
            row, count = grown, count + 1
    except TooShortError:
        pass
    finally:
        mask.clean_text = ""
    if not count:
        return 0, None
    row, delta = release(row, count_to_send(row, mask), mask)
    moves = [Move(0, len(row.ids) - 1, row.ids[-1])]
    return count, Decision(state._replace(rows=(row,)), [delta] if delta.tokens else [], moves)
