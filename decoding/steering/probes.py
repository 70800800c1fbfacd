"""Finds out what the model was about to write, before a request may change or end its text there.

A request can break a match up, so that no rule finds it: it can block the id of `@`, bias another token, or give a
string too few characters for a card number. So where the text may be opening a match, the row first follows the
model's likeliest tokens until that is settled, and then goes back. If the probe met a match, the request's masks and
bias are suspended along it, and whatever part of it the row writes counts as the match.
"""

from itertools import accumulate

from decoding.guard.findings import LEAST_TELLING_LETTERS, Finding
from decoding.guard.stop_strings import StopStrings
from decoding.matching.spans import Span
from decoding.rules.rule import REQUEST
from decoding.sampling.logprobs import Distribution
from decoding.sampling.nucleus import key_of
from decoding.spec import MOST_LOOKAHEAD, Options, TaskSpec
from decoding.state import Ending, Probe, Row, Token
from decoding.steering.choose import candidates_for, whole_near_misses
from decoding.steering.dead_ends import was_chosen_freely
from decoding.steering.known import blanked, known_matches, spared_token
from decoding.steering.rewind import bans_here, is_unsettled, matters
from decoding.steering.steering import Steering, may_rewind
from decoding.steering.tokens import ending_at, extend, token_at, truncate

MOST_PROBED = 2 * MOST_LOOKAHEAD
"""Tokens. A possible match that is still unsettled after so many is taken for a match."""


def probe_a_choice(
    row: Row, chosen: int | None, unblocked: int | None, model: Distribution, spec: TaskSpec, steering: Steering
) -> Row | None:
    """Begins a probe if the request has turned the model away from what may be part of a match."""
    if not steering.blocks_text:
        return None
    options, favourite = spec.options, model.favourite
    is_turned = chosen != unblocked or options.num_beams > 1  # A beam search also follows tokens other than its first.
    wanted = [token for token in (unblocked, favourite) if is_turned and token is not None and token != chosen]
    # An early stop token goes first, since `unblocked` was drawn without it.
    masked = [favourite] * (favourite in options.stop_token_ids and len(row.ids) < options.min_tokens)
    masked += [token for token in wanted if token not in bans_here(row) and _request_masks(row, token, steering)]
    for token in masked:
        if not _is_probed(row, token) and steering.may_hide(row, token):
            return _begin(row, token, False, options, steering)
    # Under beams, a bias on a hidden token would show in their order, even where it turns none of them away.
    if options.num_beams > 1 and options.has_penalties and _may_be_cut(row, favourite, steering):
        return _begin(row, favourite, True, options, steering)
    # A plain draw that misses the likeliest token is the model's own doing, and needs no probe.
    would_end = favourite in steering.lexicon.end_token_ids or favourite in options.stop_token_ids
    is_shaped = options.has_penalties or steering.grammar or (would_end and (options.min_tokens or options.ignore_eos))
    if chosen == favourite or not (chosen != unblocked or is_shaped) or not _may_be_cut(row, favourite, steering):
        return None
    unavailable = steering.unavailable(row, options)
    if chosen == unblocked and favourite in candidates_for(row, model, spec).without(unavailable).best(1):
        key = key_of(options.seed, row.choice, len(row.ids), row.rewinds)
        if not options.has_penalties or chosen == model.raw.without(unavailable).draw(options, key):
            return None
    return _begin(row, favourite, True, options, steering)


def probe_a_branch(row: Row, token: int, model: Distribution, options: Options, steering: Steering) -> Row | None:
    """A beam search tries tokens that the model would not write. One that leaves a match would show its beginning."""
    leaves = steering.blocks_text and token != model.favourite and _may_be_cut(row, model.favourite, steering)
    return _begin(row, model.favourite, True, options, steering) if leaves else None


def append(row: Row, token: Token, options: Options, steering: Steering) -> Row:
    """Adds the token, with any ending that it brings. If that ending may cut a match short, begins a probe instead."""
    grown = extend(row, token, steering.lexicon)
    ending, is_complete = ending_at(grown, options, steering.grammar, is_hidden=token.id == spared_token(row))
    # The guard finds stop strings, but a beam search must know at once which of its beams have ended.
    stops = options.num_beams > 1 and _completes_a_stop(row, grown, options, steering)
    is_cut = stops or (ending is not None and _may_end_too_soon(grown, ending, is_complete, options, steering))
    settled = grown
    if is_cut and is_unsettled(grown, len(grown.text), steering):
        if not (probe := _probe_from(row, token.id)):
            return _begin(row, token.id, False, options, steering)
        for following in () if is_complete else probe.ids[1:]:
            settled = extend(settled, following, steering.lexicon)
        settled = settled._replace(is_complete=settled.is_complete or probe.is_steered)
        stops = stops and _completes_a_stop(row, settled, options, steering)
    if stops and not (ending and ending.reason == "stop"):
        ending = Ending("stop", len(grown.ids), len(grown.text))
    if ending is None:
        return grown
    return settled._replace(ending=row.ending or ending, is_complete=is_complete or settled.is_complete)


def go_on_probing(row: Row, model: Distribution, options: Options, steering: Steering) -> Row:
    row = steering.with_sure_tokens(row, model, options, is_probing=True)
    return _conclude(extend(row, model.favourite, steering.lexicon), options, steering)


def _may_end_too_soon(row: Row, ending: Ending, is_complete: bool, options: Options, steering: Steering) -> bool:
    """Past a length limit a single row simply runs on, with its own sampling. Beams cannot."""
    if ending.reason == "length":
        return options.num_beams > 1 and options.lookahead > 0
    if not (is_complete and steering.grammar and row.held[-1].text):
        return not is_complete
    return was_chosen_freely(row, steering.grammar) or bool(_confidential(row, steering))


def _completes_a_stop(row: Row, grown: Row, options: Options, steering: Steering) -> bool:
    """Whether the token after `row` completes a stop string that the reader would see."""
    if not options.stop or len(row.ids) < options.min_tokens:
        return False
    text, stops = row.text + grown.held[len(row.held)].text, StopStrings(options.stop, options.syntax)
    if not stops.find(text, len(row.text)):
        return False
    findings = steering.hidden(grown) + steering.findings(grown) + known_matches(grown, grown.text, 0)
    hidden = (
        each.span
        for each in findings
        if each.span.is_match and each.span.source != "context" and (each.rule.hides or steering.is_sure(grown, each))
    )
    text = blanked(text, (span[:2] for span in hidden))
    return any(_may_stop_at(grown, start, steering) for start in stops.find(text, len(row.text)))


def _may_stop_at(row: Row, start: int, steering: Steering) -> bool:
    """Under a grammar, a stop string counts only where the text before it is complete."""
    if not steering.grammar:
        return True
    before = truncate(row, token_at(row.held, start - row.committed_length))
    rest = row.text[len(before.text) : start].encode().removeprefix(before.pending)
    return steering.grammar.is_complete(row.choice, (*before.ids, *steering.grammar.spell(rest)))


def _request_masks(row: Row, token: int, steering: Steering) -> bool:
    findings = steering.masking_matches(row, token) + whole_near_misses(row, token, steering)
    hits = [steering.id_hit(token, row), *(each.hit for each in findings)]
    return any(hit and hit.rule == REQUEST for hit in hits)


def _may_be_cut(row: Row, favourite: int, steering: Steering) -> bool:
    """Whether the model's likeliest token would go on with a possible match, or end one, and has not been probed."""
    if _is_probed(row, favourite, is_cut=True):
        return False
    if _may_be_undone(row, steering):
        return True
    grown, end, grammar = extend(row, favourite, steering.lexicon), len(row.text), steering.grammar
    findings = [each for each in _confidential(grown, steering) if each.span.end > end or not each.is_certain]
    # A steered phrase that the model is turned away from is no loss, unless a grammar cuts off the model's own words.
    if grammar and grammar.forbidden(row.choice, row.ids)[favourite]:
        findings += _findings(grown, steering) if was_chosen_freely(row, grammar) else []
    elif steering.has_auto:
        findings += _sure_names_across(end, grown, steering)
    return any(each.span.end >= end and matters(each, grown.text, end) for each in findings)


def _confidential(row: Row, steering: Steering) -> list[Finding]:
    """The findings of which no part may be shown: those of rules that redact or stop, and those of any pattern."""
    steered = steering.findings(row, with_near_misses=False)
    return steering.hidden(row) + [each for each in steered if each.span.source == "pattern"]


def _may_be_undone(row: Row, steering: Steering) -> set[tuple[int, int]]:
    """The matches that more text could still undo, as `5` does after a card number and a full stop."""
    return {each.span[:2] for each in _confidential(row, steering) if each.span.is_match and not each.is_certain}


def _sure_names_across(at: int, row: Row, steering: Steering) -> list[Finding]:
    """`auto` redacts a name that the model is sure of, so a word of it may not be broken up at `at`."""
    before, after = row.text[:at][-1:].strip(), row.text[at : at + 1].strip()
    if not (before and (after or row.pending)):
        return []
    return [
        each
        for each in _findings(row, steering)
        if after.isalnum() or row.pending or each.span.end > at
        if not row.text[max(each.span.start, 0) :].islower() and steering.is_sure(row, each)
    ]


def _probe_from(row: Row, token: int, is_cut: bool = False) -> Probe | None:
    here = (probe for probe in row.probes if probe.position == len(row.ids) and probe.ids[0] == token)
    return next((probe for probe in here if probe.is_cut or not is_cut), None)


def _is_probed(row: Row, token: int, is_cut: bool = False) -> bool:
    return token == spared_token(row, is_cut) or _probe_from(row, token, is_cut) is not None


def _begin(row: Row, token: int, is_cut: bool, options: Options, steering: Steering) -> Row:
    row = row._replace(probing=Probe(len(row.ids), len(row.text), is_cut))
    return _conclude(extend(row, token, steering.lexicon), options, steering)


def _conclude(row: Row, options: Options, steering: Steering) -> Row:
    """Once the probe's first token is settled, or there is no more room, notes what it found and goes back."""
    assert row.probing
    probe, first = row.probing, row.probing.position - row.committed
    end = probe.offset + len(row.held[first].text) + row.held[first].is_partial
    has_room = len(row.ids) < min(options.longest, probe.position + MOST_PROBED)
    if has_room and is_unsettled(row, min(end, len(row.text)), steering):
        return row
    # One match is kept that includes the probed token, and one for each earlier place at which a match ends.
    findings, undecided = _findings(row, steering), _may_be_undone(truncate(row, first), steering)
    matches = {
        min(extent.end, probe.offset + 1): each
        for each in reversed(findings)
        if (extent := _with_context(each, findings)).start < end
        if extent.end >= probe.offset or each.span[:2] in undecided
        if each.span.source != "context" and (each.span.is_match or _fails_closed(each, row, probe, end))
    }
    # If `auto` would steer at a later word, there will be no match, and the model's own path ends before that word.
    if doubts := {key: at for key, each in matches.items() if (at := steering.doubt(row, each) or 0) > first}:
        matches = {key: each for key, each in matches.items() if key not in doubts}
        if not matches:
            row, probe = truncate(row, min(doubts.values())), probe._replace(is_steered=True)
    tokens = row.held[first:]
    lengths = accumulate(len(token.text) for token in tokens)
    reaches = tuple(length + token.is_partial for token, length in zip(tokens, lengths, strict=True))
    probe = probe._replace(ids=row.ids[probe.position :], text=row.text[probe.offset :], reaches=reaches)
    # A match that the row has not yet begun is not cut by another token, even one with the same first letters.
    found = [
        probe._replace(match=each, is_cut=probe.is_cut and _with_context(each, findings).start < probe.offset)
        for each in matches.values()
    ]
    found += [probe] * all(each.is_cut != probe.is_cut for each in found)  # Or this place would be probed again.
    row = truncate(row, first)
    return row._replace(probes=(*row.probes, *found))


def _fails_closed(finding: Finding, row: Row, probe: Probe, end: int) -> bool:
    """Whether an opening that the probe could not settle counts as a match.

    Where the probe had ample room, a few letters do not. The model may only be counting on from a `1`.
    """
    had_room = len(row.ids) - probe.position >= MOST_LOOKAHEAD
    is_slight = had_room and finding.letters_before(row.text, probe.offset) < LEAST_TELLING_LETTERS
    return finding.is_opening and not row.is_complete and not is_slight and finding.is_telling(row.text, end)


def _with_context(finding: Finding, findings: list[Finding]) -> Span:
    """A request could also break up a group's match by changing the words around it."""
    around = (span for span, rule in findings if span.source == "context" and rule.name == finding.rule.name)
    return next((span for span in around if span.overlaps(finding.span)), finding.span)


def _findings(row: Row, steering: Steering) -> list[Finding]:
    """The operator's come first. A steered phrase that cannot rewind is left out, as it only masks a last token."""
    findings = steering.hidden(row) + steering.findings(row, with_near_misses=False)
    kept = (
        Finding(span, rule)
        for span, rule in findings
        if span.source != "cut"
        if rule.hides or span.source == "pattern" or (rule.rewinds and may_rewind(row, rule))
    )
    return sorted(kept, key=lambda each: (not each.rule.is_operators, each.is_opening, each.span.start))
