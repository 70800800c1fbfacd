"""The pipeline, which runs one way: logits -> steering -> committed tokens -> the guard -> the reader.

`step` steers one position of a task and commits the tokens that no rewind can reach. `send` takes the committed tokens
through the guard, once for any number of steps.
"""

from collections.abc import Sequence

from decoding.release import release
from decoding.sampling.beams import step_beams
from decoding.sampling.logprobs import Distribution
from decoding.spec import Options, TaskSpec
from decoding.state import Decision, Ending, Move, Row, State
from decoding.steering.choose import choose
from decoding.steering.dead_ends import blocked_requirement, cause_of_a_dead_end, give_up, retreat
from decoding.steering.probes import append, go_on_probing, probe_a_choice
from decoding.steering.rewind import commit, count_to_commit, is_over, leave_to_the_guard, proven_match, recheck, rewind
from decoding.steering.steering import Steering


def step(
    models: Sequence[Distribution], spec: TaskSpec, state: State, steering: Steering, operator_digest: str
) -> Decision:
    """`models` has a distribution for each row. At the first step it has only the prompt's, which choices share."""
    options, is_first, rules_changed = spec.options, not state.operator_digest, state.operator_digest != operator_digest
    state = state._replace(operator_digest=operator_digest)
    if is_first and (hit := blocked_requirement(options, steering)):
        deltas = [release(give_up(row, hit), options, steering, is_last=True)[1] for row in state.rows]
        return Decision(state.ended(), deltas, [])
    if options.num_beams > 1:
        return step_beams(models, spec, state, steering, rules_changed)

    rows, deltas, moves, rewinds = [], [], [], state.rewinds
    for index, before in enumerate(state.rows):
        parent = index if len(models) > 1 else 0
        row = recheck(before, steering) if rules_changed else before
        if len(row.ids) == len(before.ids):
            row = _advance(row, models[parent], spec, steering)
        rewinds += row.rewinds - before.rewinds
        if is_over(row, options, steering):
            deltas.append(release(row, options, steering, is_last=True)[1])
            continue
        rows.append(row if row.ending or row.probing else commit(row, count_to_commit(row, steering)))
        moves.append(Move.to(row, parent, len(before.ids)))
    return Decision(state._replace(rows=tuple(rows), rewinds=rewinds), deltas, moves)


def send(decision: Decision, options: Options, steering: Steering) -> Decision:
    """A row ends here if the guard stops it, or if the reader's text reaches a stop string."""
    if options.num_beams > 1:  # A beam search sends what its beams agree on, in its own step.
        return decision
    rows, deltas, moves = [], list(decision.deltas), []
    for before, move in zip(decision.state.rows, decision.moves, strict=True):
        row, delta = release(before, options, steering)
        if delta.tokens or delta.finish_reason:
            deltas.append(delta)
        if not delta.finish_reason:
            rows.append(row)
            moves.append(move)
    return Decision(decision.state._replace(rows=tuple(rows)), deltas, moves)


def _advance(row: Row, model: Distribution, spec: TaskSpec, steering: Steering) -> Row:
    """The row with one more token, or rewound, or ended because every token is blocked."""
    options = spec.options
    if row.probing:
        return go_on_probing(row, model, options, steering)
    row = steering.with_sure_tokens(row, model, options)
    chosen, token, unblocked = choose(row, model, spec, steering)
    grown = probe_a_choice(row, token and token.id, unblocked, model, spec, steering)
    grown = grown or (token and append(chosen, token, options, steering))
    if not grown and steering.grammar and not row.ending:
        return retreat(chosen, cause_of_a_dead_end(row, options, steering), steering)
    if not grown:
        ending = row.ending or Ending("length", len(row.ids), len(row.text))
        return row._replace(ending=ending._replace(reason="content_filter"))
    if len(grown.ids) == len(row.ids):  # A probe was settled at once, so the same logits still serve.
        return _advance(grown, model, spec, steering)
    if grown.probing:
        return grown
    match = proven_match(grown, options, steering)
    return rewind(grown, match, steering) if match else leave_to_the_guard(grown, options, steering)
