"""One step of one task: from its logits and its state to a decision."""

from collections.abc import Sequence

from decoding.gate import is_shut, release, release_last
from decoding.mask import Mask
from decoding.sampling.beams import step_beams
from decoding.sampling.logprobs import Distribution
from decoding.spec import TaskSpec
from decoding.state import Decision, Ending, Move, Row, State
from decoding.steering.choose import cause_of_a_dead_end, choose
from decoding.steering.dead_ends import retreat
from decoding.steering.rewind import count_to_send, is_over, proven_match, recheck, rewind
from decoding.text import append


def step(models: Sequence[Distribution], spec: TaskSpec, state: State, mask: Mask, operator_digest: str) -> Decision:
    """`models` has one for each of the state's rows, or only the prompt's, from which every choice begins."""
    rules_changed = state.operator_digest != operator_digest
    state = state._replace(operator_digest=operator_digest)
    if spec.options.num_beams > 1:
        return step_beams(models, spec, state, mask, rules_changed)

    rows, deltas, moves, rewinds = [], [], [], state.rewinds
    for index, before in enumerate(state.rows):
        parent = index if len(models) > 1 else 0
        row = recheck(before, mask) if rules_changed else before
        if row.ids == before.ids:
            row = _advance(row, models[parent], spec, mask)
        rewinds += row.rewinds - before.rewinds

        if not row.ending and is_shut(row, mask):
            row = row._replace(ending=Ending("content_filter", len(row.ids)))
        if is_over(row, spec.options, mask):
            deltas.append(release_last(row, mask))
            continue
        row, delta = release(row, count_to_send(row, mask), mask)
        if delta.tokens:
            deltas.append(delta)
        grew = len(row.ids) > len(before.ids)
        moves.append(Move(parent, len(row.ids) - grew, row.ids[-1] if grew else None))
        rows.append(row)
    return Decision(state._replace(rows=tuple(rows), rewinds=rewinds), deltas, moves)


def _advance(row: Row, model: Distribution, spec: TaskSpec, mask: Mask) -> Row:
    """The row with one more token, or rewound, or ended because every token is blocked."""
    row, token = choose(row, model, spec, mask)
    if token is None and mask.grammar and not row.ending:
        return retreat(row, cause_of_a_dead_end(row, spec.options, mask), mask)
    if token is None:
        return row._replace(ending=Ending("content_filter", row.ending.tokens if row.ending else len(row.ids)))
    row = append(row, token, spec.options, mask)
    match = proven_match(row, spec.options, mask)
    return rewind(row, match, mask) if match else row
