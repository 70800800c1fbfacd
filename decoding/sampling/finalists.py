"""What a beam search sends: the tokens that all of its beams share, and at the end its best beams."""

from collections.abc import Sequence

from decoding.release import release
from decoding.spec import Options
from decoding.state import HIDDEN, Decision, Delta, Move, Row, State
from decoding.steering.rewind import commit, count_to_commit
from decoding.steering.steering import Steering
from decoding.steering.tokens import token_at


def rank_of(row: Row, options: Options) -> float:
    return _normalised(row.score, row.ending.tokens if row.ending else len(row.ids), options)


def send_agreed(state: State, moves: list[Move], options: Options, steering: Steering) -> Decision:
    """Finished beams must agree too, since any of them may win."""
    rows, count = state.rows + state.finished_beams, 0
    for tokens in zip(*(row.held for row in rows), strict=False):
        if any(token.id != tokens[0].id for token in tokens):
            break
        count += 1
    # The guard is told only of the first beam's near misses, so one that the beams do not all have must wait.
    respelt = [{each.span[:2] for each in row.respelt} for row in rows]
    for start, _ in set.union(*respelt) - set.intersection(*respelt):
        count = min(count, token_at(rows[0].held, start - rows[0].committed_length))
    for row in rows:
        count = min(count, count_to_commit(row._replace(is_complete=False), steering)) if count else 0
    if not count:
        return Decision(state, [], moves)
    first, delta = release(commit(rows[0], count), options, steering)
    if delta.finish_reason:  # Every beam would be cut here, so there is only one choice.
        return Decision(state.ended(), [delta._replace(score=_shown_score(first, options))], [])
    rows = tuple(commit(row, count)._replace(outlet=first.outlet) for row in rows)
    agreed = _joined(state.agreed, delta)
    agreed = agreed if options.n > 1 else Delta(0, (), "", interventions=agreed.interventions)
    state = state._replace(rows=rows[: len(state.rows)], finished_beams=rows[len(state.rows) :], agreed=agreed)
    return Decision(state, [delta] if delta.tokens else [], moves)


def last_deltas(best: Sequence[Row], state: State, options: Options, steering: Steering) -> list[Delta]:
    """Beams that differ only in what the guard took out of them count as one choice."""
    deltas: list[Delta] = []
    was_edited: dict[str, bool] = {}  # by text
    for row in best:
        if len(deltas) == options.n:
            break
        sent, delta = release(row, options, steering, is_last=True)
        is_cut = row.ending is not None and sent.outlet.sent < row.ending.tokens
        is_edited = is_cut or any(token.id == HIDDEN for token in delta.tokens)
        if delta.text in was_edited and (is_edited or was_edited[delta.text]):
            continue
        was_edited[delta.text] = is_edited
        score = _shown_score(sent, options) if is_edited or row.outlet.is_edited else rank_of(row, options)
        delta = delta._replace(choice=len(deltas), score=score)
        # If a blocked candidate could have won, the count must not claim that nothing changed.
        best_rank = state.lost_score / options.max_tokens ** max(options.length_penalty, 0)
        could_have_won = state.lost_score >= row.score or best_rank >= rank_of(row, options)
        if could_have_won and not delta.interventions + state.agreed.interventions:
            delta = delta._replace(interventions=1)
        deltas.append(_joined(state.agreed, delta) if deltas else delta)
    return deltas


def _shown_score(row: Row, options: Options) -> float:
    """Hidden tokens are left out of a score, since a small bias on each digit would show how often it occurs."""
    return _normalised(row.outlet.score, row.outlet.sent, options)


def _normalised(score: float, tokens: int, options: Options) -> float:
    return score / float(max(tokens, 1) ** options.length_penalty)


def _joined(first: Delta, second: Delta) -> Delta:
    return second._replace(
        tokens=first.tokens + second.tokens,
        text=first.text + second.text,
        hits=first.hits + second.hits,
        interventions=first.interventions + second.interventions,
    )
