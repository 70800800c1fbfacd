"""One step of one spec: from its logits and its state to a decision."""

from collections.abc import Sequence

import numpy as np

from decoding.arrays import Ids, Scores
from decoding.beams import step_beams
from decoding.logprobs import Distribution
from decoding.mask import Blocked, Mask, apply_mask
from decoding.nucleus import draw, draw_key, nucleus
from decoding.penalties import penalise, untimely_end_tokens
from decoding.rewind import before_any_phrase, may_rewind, phrase_start, recheck, rewind, truncate
from decoding.spec import Options, TaskSpec
from decoding.state import Decision, Delta, Move, Row, State, Token
from decoding.text import append, before_any_stop, final_delta, release, text_of


def step(models: Sequence[Distribution], spec: TaskSpec, state: State, mask: Mask, operator_digest: str) -> Decision:
    """`models` has one for each of the state's rows, or only the prompt's, from which every choice begins."""
    list_changed = state.operator_digest != operator_digest
    state = state._replace(operator_digest=operator_digest)
    if spec.options.num_beams > 1:
        return step_beams(models, spec, state, mask, list_changed)

    rows, deltas, moves = [], [], []
    interventions, rewinds = state.interventions, state.rewinds
    for index, before in enumerate(state.rows):
        parent = index if len(models) > 1 else 0
        row, now_blocked = recheck(before, mask) if list_changed else (before, None)
        if now_blocked is None:
            row, intervened = _advance(row, models[parent], spec, mask)
        else:
            row, intervened = truncate(row, now_blocked, mask.lexicon), False
        interventions += intervened
        rewinds += row.rewinds - before.rewinds

        if row.finish_reason:
            deltas.append(final_delta(row.choice, row))
            continue
        grew = len(row.ids) > len(before.ids)
        moves.append(Move(parent, len(row.ids) - grew, row.ids[-1] if grew else None))
        if count := _count_safe_to_send(row, spec.options, mask):
            deltas.append(Delta(row.choice, row.held[:count], text_of(row.held[:count])))
            row = release(row, count, mask.lexicon)
        rows.append(row)
    return Decision(state._replace(rows=tuple(rows), interventions=interventions, rewinds=rewinds), deltas, moves)


def _advance(row: Row, model: Distribution, spec: TaskSpec, mask: Mask) -> tuple[Row, bool]:
    """The row with one more token, rewound, or ended by the blocklist; and whether its likeliest token was masked."""
    options = spec.options
    blocked = mask.blocked_after(row.tail)
    bans = [token for position, token in row.bans if position == len(row.ids)]
    intervened = blocked.holds(model.likeliest) or model.likeliest in bans

    scores = penalise(model.logits, spec, row.ids)
    untimely = untimely_end_tokens(options, mask.lexicon.end_token_ids, len(row.ids))
    avoided = [*untimely, np.array(bans)] if bans else untimely
    if (start := _probe(row, scores, blocked, avoided, options)) is not None:
        return rewind(row, start, mask.lexicon), intervened

    token = _pick(scores, blocked.everything + avoided, row, options, "draw")
    if token is None and bans:  # A ban is only a preference, and gives way sooner than end the text.
        token = _pick(scores, blocked.everything + untimely, row, options, "draw")
    if token is None:
        return row._replace(finish_reason="content_filter"), intervened
    alternatives = model.alternatives(blocked.everything + avoided, options.top_logprobs)
    logprob = 0.0 if options.top_logprobs is None else model.logprob(token)
    return append(row, Token(token, logprob, intervened, alternatives), options, mask), intervened


def _probe(row: Row, scores: Scores, blocked: Blocked, avoided: list[Ids], options: Options) -> int | None:
    """If the model would go on to finish a phrase begun in unsent text: the held token at which it began.

    The probe's own token is never emitted, so the promise does not rest on it.
    """
    if not may_rewind(row, options):
        return None
    starts = [(phrase_start(row.held, finishers.depth), finishers.ids) for finishers in blocked.finishers]
    left_in = [(start, ids) for start, ids in starts if start is not None]
    if not left_in:
        return None
    masked = blocked.token_ids + avoided + [ids for start, ids in starts if start is None]
    token = _pick(scores, masked, row, options, "probe")
    return min((start for start, ids in left_in if token in ids), default=None)


def _pick(scores: Scores, masked: list[Ids], row: Row, options: Options, purpose: str) -> int | None:
    # Masked first, so a blocked token never takes room in the nucleus.
    legal = apply_mask(scores, masked)
    if legal.max() == -np.inf:
        return None
    ids, weights = nucleus(legal, options.temperature, options.top_k, options.top_p, options.min_p)
    return draw(ids, weights, draw_key(options.seed, row.choice, len(row.ids), row.rewinds, purpose))


def _count_safe_to_send(row: Row, options: Options, mask: Mask) -> int:
    count = before_any_phrase(row, mask) if may_rewind(row, options) else len(row.held)
    return before_any_stop(row.held, count)
