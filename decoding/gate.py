"""The one gate. All text leaves through this file, which sends nothing blocked or unsettled, whatever chose it."""

from collections.abc import Iterable, Sequence

from decoding.editing import edit, without_dropped
from decoding.mask import Finding, Mask, settled
from decoding.matching.patterns import LOOK_BACK
from decoding.rules.rule import Hit
from decoding.state import HIDDEN, Delta, Row, Token
from decoding.text import kept_length, text_of, token_at

LEAST_TELLING_LETTERS = 4
"""A reply may end this far into a phrase only if the model would not have completed the phrase."""


def release(row: Row, count: int, mask: Mask) -> tuple[Row, Delta]:
    """Sends up to `count` held tokens."""
    edited = edit(row, mask.judge(row.text, row.sent_length))
    count = releasable(row, count, mask)
    tokens = edited.tokens[:count]
    sent = row._replace(held=row.held[count:], shown=row.shown + text_of(tokens), marks=_marks(row, tokens, mask))
    return sent, _delta(row, tokens, edited.hits)


def releasable(row: Row, count: int, mask: Mask) -> int:
    """The most held tokens, up to `count`, that are settled and that leave the reader's text clean."""
    count = min(count, next((at for at, token in enumerate(row.held) if mask.id_hit(token.id)), count))
    if not count or not mask.reads_text:
        return count
    since = row.sent_length
    findings = mask.judge(row.text, since) + mask.unfinished_character(row)
    tokens = edit(row, findings).tokens
    # A replacement and the text beside it could form a new match, so the reader's text is judged as well.
    seen = _seen(row, text_of(tokens), mask)
    count = min(count, _before_any(findings, row.held, since), _before_any(seen, tokens, len(row.shown), True))
    while count and (
        _splits(findings, row, count)
        or _first_match(row, text_of(tokens[:count]), mask)
        or not _keeps_to_grammar(row, tokens[:count], mask)
    ):
        count -= 1
    return count


def is_shut(row: Row, mask: Mask) -> bool:
    """Whether nothing more can ever pass: a `stop` rule has matched, or the reader's text would break a rule."""
    edited = edit(row, mask.judge(row.text, row.sent_length))
    is_blocked = any(each.is_certain for each in _seen(row, text_of(edited.tokens), mask))
    is_blocked = is_blocked or not _keeps_to_grammar(row, edited.tokens, mask)
    return edited.stops or is_blocked or any(mask.id_hit(token.id) for token in row.held)


def release_last(row: Row, mask: Mask) -> Delta:
    """Sends the rest of a row that has an ending, less whatever is blocked or cannot be settled."""
    assert row.ending
    since, reason = row.sent_length, row.ending.reason
    findings = mask.judge(row.text, since, has_ended=True)
    ends = [len(row.text) if row.ending.characters is None else row.ending.characters, kept_length(row)]
    doubts = [each.span.start for each in unsettled_at_end(row, mask.judge(row.text, since)) if each.is_opening]
    dropped = min((at for start in doubts if (at := _first_shown(start, findings)) < kept_length(row)), default=None)
    edited = edit(row, findings, min(ends) if dropped is None else min(*ends, dropped))
    tokens, hits = edited.tokens[: row.ending.tokens - row.sent], edited.hits
    if dropped is not None:
        tokens = without_dropped(tokens, row, dropped)
    if edited.stops:
        reason = "content_filter"
    if (first := next((at for at, token in enumerate(row.held) if mask.id_hit(token.id)), len(tokens))) < len(tokens):
        tokens, reason = tokens[:first], "content_filter"

    while tokens and not _keeps_to_grammar(row, tokens, mask):
        tokens, reason = tokens[:-1], "content_filter"

    is_whole = dropped is None and row.ending.characters is None and reason == row.ending.reason
    after = row.held[row.ending.tokens - row.sent :]
    broken = (after[0].pending_before if after else row.pending).decode(errors="replace") if is_whole else ""
    is_cut = dropped is not None
    while match := _first_match(row, text_of(tokens) + broken, mask):
        # Half of ` catalog` is ` cat`, so a match can also come from the ending itself.
        if match.span.end < len(row.shown) + len(text_of(tokens)) or (
            row.is_complete and len(row.ids) == row.ending.tokens
        ):
            reason = "content_filter"
        tokens, broken, is_cut = tokens[: token_at(tokens, match.span.start - len(row.shown))], "", True
    if reason == "stop" and not _keeps_to_grammar(row, tokens, mask, is_whole=True, was_cut=is_cut):
        reason = "content_filter"
    delta = _delta(
        row, tokens, hits + ([(0, row.ending.hit._replace(at=len(row.shown)))] if row.ending.hit else []), True
    )
    is_cut |= reason == "content_filter" and not edited.stops
    return delta._replace(text=delta.text + broken, finish_reason=reason, interventions=delta.interventions + is_cut)


def unsettled_at_end(row: Row, findings: Iterable[Finding]) -> list[Finding]:
    """What the row would have to run on to settle, before its reply can end."""
    end = kept_length(row)

    def matters(finding: Finding) -> bool:
        if finding.is_certain or finding.rule.action == "report" or finding.span.start >= end:
            return False
        if not finding.is_opening or finding.span.source == "pattern":
            return True
        letters = sum(map(str.isalnum, row.text[max(finding.span.start, 0) : end]))
        return finding.rule.action != "mask" and letters >= LEAST_TELLING_LETTERS

    return [] if row.is_complete else list(filter(matters, findings))


def _before_any(findings: Iterable[Finding], tokens: Sequence[Token], since: int, is_final_text: bool = False) -> int:
    """How many tokens come before all that the gate must wait for. A steering rule's openings are not its concern."""
    waiting = (
        each
        for each in findings
        if (not each.rule.steers or each.span.source == "pattern" if each.is_opening else True)
        and (is_final_text or not each.is_certain or each.rule.action not in ("redact", "report"))
    )
    return min((token_at(tokens, each.span.start - since) for each in waiting), default=len(tokens))


def _splits(findings: Iterable[Finding], row: Row, count: int) -> bool:
    """Whether a match has tokens on both sides of the first `count`."""
    since = row.sent_length
    end = since + len(text_of(row.held[:count]))
    return any(token_at(row.held, span.start - since) < count and end < span.end for span, _ in settled(findings))


def _first_match(row: Row, added: str, mask: Mask) -> Finding | None:
    """What the reader would see of the rules if the reply ended after `added`."""
    return min(_seen(row, added, mask, has_ended=True) if added else [], key=lambda each: each.span.start, default=None)


def _seen(row: Row, added: str, mask: Mask, has_ended: bool = False) -> list[Finding]:
    """The findings in the reader's text, which a replacement can make different from the model's."""
    text, since = row.shown + added, len(row.shown)
    earlier = max(since - LOOK_BACK, 0)
    if row.text.startswith(text[earlier:], max(row.sent_length - LOOK_BACK, 0)):
        return [each for each in mask.judge(text, since, has_ended) if each.rule.action != "report"]
    # Text that could begin no match in the model's words may begin one beside a replacement.
    return [
        Finding(span, rule)
        for span, rule in mask.judge(text, earlier, has_ended)
        if span.end > since and rule.action != "report"
        if not (span.source == "pattern" and span.is_match and mask.is_operators_own(text, span))
    ]


def _keeps_to_grammar(
    row: Row, tokens: Sequence[Token], mask: Mask, is_whole: bool = False, was_cut: bool = False
) -> bool:
    """The model's own text always does, but a replacement or a cut can break it."""
    text = row.shown + text_of(tokens)
    if not mask.grammar or (row.text.startswith(text) and not was_cut and all(each.id != HIDDEN for each in tokens)):
        return True
    ids, done = list[int](), 0
    for at, special in _marks(row, tokens, mask):
        ids, done = [*ids, *mask.grammar.spell(text[done:at].encode()), special], at
    ids += mask.grammar.spell(text[done:].encode())
    return (mask.grammar.is_complete if is_whole else mask.grammar.fits)(("shown", row.choice), ids)


def _marks(row: Row, tokens: Sequence[Token], mask: Mask) -> tuple[tuple[int, int], ...]:
    if not mask.grammar:
        return ()
    marks, at, lexicon = row.marks, len(row.shown), mask.lexicon
    for index, token in enumerate(tokens, row.sent + 1):
        is_the_end = row.is_complete and index == len(row.ids) and not mask.grammar.is_finished(row.choice, row.ids)
        if token.id != HIDDEN and not lexicon.token_bytes[token.id] and not is_the_end:
            marks += ((at, token.id),)
        at += len(token.text)
    return marks


def _first_shown(at: int, findings: Iterable[Finding]) -> int:
    """The first place from `at` on that no match hides."""
    for span, rule in sorted(findings, key=lambda each: each.span.start):
        if rule.hides and span.start <= at < span.end:
            at = span.end
    return at


def _delta(row: Row, tokens: tuple[Token, ...], edits: list[tuple[int, Hit]], is_last: bool = False) -> Delta:
    hits, at = [hit for index, hit in edits if index < len(tokens) or is_last], len(row.shown)
    for token in tokens:
        if token.hit:
            hits.append(token.hit._replace(at=at))
        at += len(token.text)
    ordered = tuple(sorted((hit for hit in hits if hit.at <= at), key=lambda hit: hit.at))
    return Delta(row.choice, tokens, text_of(tokens), None, None, ordered, sum(token.intervened for token in tokens))
