"""The one mask. Greedy decoding, sampling, beams, log-probabilities and the gate all ask it what is blocked."""

import codecs
from collections.abc import Iterable, Sequence
from typing import NamedTuple

import numpy as np

from decoding.arrays import Ids, Scores
from decoding.matching.budget import check_budget
from decoding.matching.json_strings import as_written_at, scan_strings, with_whole_escape
from decoding.matching.matcher import Matcher
from decoding.matching.spans import Span, Status
from decoding.rules.rule import Hit, Rule
from decoding.sampling.penalties import untimely_end_tokens
from decoding.spec import Options
from decoding.state import Row
from decoding.steering.grammar import Flags, Grammar
from decoding.steering.lexicon import Lexicon
from decoding.steering.near_misses import near_misses

Masked = Ids | Flags


def apply_mask(logits: Scores, masked: Iterable[Masked]) -> Scores:
    legal = logits.copy()
    for ids in masked:
        legal[ids] = -np.inf
    return legal


def spell(pending: bytes, token: bytes) -> tuple[str, bytes]:
    """The whole characters that a token adds, and the bytes of the character that it leaves unfinished."""
    data = pending + token
    text, consumed = codecs.utf_8_decode(data, "replace", False)
    return text, data[consumed:]


class Finding(NamedTuple):
    span: Span
    rule: Rule

    @property
    def is_certain(self) -> bool:
        return self.span.status is Status.CERTAIN

    @property
    def is_opening(self) -> bool:
        return self.span.status is Status.OPENING

    @property
    def hit(self) -> Hit:
        return Hit(self.rule.name, self.rule.action, self.span.entry)


class Mask:
    """A task's rules, the operator's and its own, read against its text. It lasts for one sampler call."""

    def __init__(
        self, lexicon: Lexicon, rules: Sequence[tuple[Rule, Matcher]], lead: str = "", grammar: Grammar | None = None
    ) -> None:
        self.lexicon, self.grammar = lexicon, grammar
        self._id_rules = [(rule, matcher.token_ids) for rule, matcher in rules if len(matcher.token_ids)]
        self.token_ids = [ids for _, ids in self._id_rules]
        self._rules = [(rule, matcher) for rule, matcher in rules if matcher.reads_text]
        self._steering = [matcher for rule, matcher in self._rules if rule.steers]
        self.reads_text, self.steers_text = bool(self._rules), bool(self._steering)
        self.steers = bool(self._id_rules or self._steering)
        self.takes_forms = any(matcher.takes_forms for matcher in self._steering)
        self.masks_at_once = any(rule.action == "mask" for rule, _ in self._rules)
        self.clean_text = ""  # While it is set, no start of this text is searched, since the whole has no match.
        self._lead = lead
        # Choosing a token, steering and the gate ask about the same texts.
        self._spans: dict[tuple[str, int], list[Finding]] = {}
        self._near_misses: dict[tuple[str, int, tuple[Hit, ...]], list[Finding]] = {}
        self._finishers: dict[tuple[str, bytes], list[Ids]] = {}

    def unavailable(self, row: Row, options: Options) -> list[Masked]:
        """What the request could not have here even with no blocklist."""
        ends = self.lexicon.end_token_ids
        masked: list[Masked] = [self.lexicon.missing_ids, *untimely_end_tokens(options, ends, len(row.ids))]
        if self.grammar:
            masked.append(self.grammar.forbidden(row.choice, row.ids))
        return masked

    def is_constrained(self, row: Row) -> bool:
        return self.grammar is not None and self.grammar.is_constrained(row.choice, row.ids)

    def id_hit(self, token: int) -> Hit | None:
        return next((Hit(rule.name, "mask", None) for rule, ids in self._id_rules if token in ids), None)

    def finishers(self, row: Row) -> list[Ids]:
        """The tokens that would complete a phrase of a steering rule, as it is written."""
        key = row.text, row.pending
        if key not in self._finishers:
            found = (ids for matcher in self._steering for ids in matcher.finishers(*key, self._lead))
            self._finishers[key] = [ids for ids in found if len(ids)]
        return self._finishers[key]

    def suspects(self, row: Row, tokens: Sequence[int]) -> set[int]:
        return {token for each in self._steering if tokens for token in each.suspects(row.text, self._lead, tokens)}

    def completed_by(self, row: Row, token: int) -> list[Finding]:
        """The matches that would end in this token, settled or not."""
        added, _ = spell(row.pending, self.lexicon.token_bytes[token])
        is_clean = not added or self.clean_text.startswith(row.text + added)
        findings = [] if is_clean else self.judge(row.text + added, row.sent_length)
        return [each for each in findings if not each.is_opening and each.span.end > len(row.text)]

    def may_list(self, row: Row, token: int) -> bool:
        """Whether the token may be shown among the alternatives in log-probabilities."""
        is_masked = any(token in ids for ids in self.token_ids + self.finishers(row))
        added, _ = spell(row.pending, self.lexicon.token_bytes[token])
        findings = self.judge(row.text + added, row.sent_length) if self._rules and not is_masked else []
        return not is_masked and not any(
            span.is_match and span.end > len(row.text) and rule.action != "report" for span, rule in findings
        )

    def judge(self, text: str, since: int, has_ended: bool = False) -> list[Finding]:
        """Every rule's matches that end after `since`, and its openings. If the text has ended, all are settled."""
        if (text, since) not in self._spans:
            self._spans[text, since] = [each for rule in self._rules for each in self._scan(*rule, text, since)]
        findings = settled(self._spans[text, since]) if has_ended else self._spans[text, since]
        return _yield_to_secrets(findings, findings)

    def _scan(self, rule: Rule, matcher: Matcher, text: str, since: int) -> list[Finding]:
        if not self.grammar:
            return [Finding(with_whole_escape(span, text), rule) for span in matcher.scan(text, since, self._lead)]
        return [
            Finding(span, rule._replace(replacement=as_written_at(rule.replacement, text, span.start)))
            for span in scan_strings(matcher, text, since, self._lead)
        ]

    def is_operators_own(self, text: str, span: Span) -> bool:
        """Whether the span lies within a replacement or a message that the operator wrote."""
        own = (rule.replacement for rule, _ in self._rules if rule.is_operators and rule.replacement)
        return any(each in text[max(span.end - len(each), 0) : max(span.start, 0) + len(each)] for each in own)

    def near_misses(self, text: str, since: int, stepped_in: tuple[Hit, ...]) -> list[Finding]:
        """The near misses of the entries that have stepped in."""
        key = text, since, stepped_in
        if stepped_in and key not in self._near_misses:
            names = {hit.entry: hit.rule for hit in stepped_in if hit.entry}
            spans = list(near_misses(names, self.lexicon.match_accents).scan(text, since, self._lead))
            for rule, matcher in self._rules:
                own = [span for span in spans if names.get(span.entry or "") == rule.name]
                spans = [span for span in spans if span not in own] + matcher.without_allowed(
                    own, text, since, self._lead
                )
            findings = [Finding(span, Rule(names.get(span.entry or "", stepped_in[0].rule), "")) for span in spans]
            self._near_misses[key] = _yield_to_secrets(findings, self.judge(text, since))
        return self._near_misses.get(key, [])

    def unfinished_character(self, row: Row) -> list[Finding]:
        """Any rule's match could begin with it."""
        span = Span(len(row.text), len(row.text), Status.OPENING)
        return [Finding(span, rule) for rule, _ in self._rules if row.pending]


def settled(findings: Iterable[Finding]) -> list[Finding]:
    """As they stand if no more text comes."""
    return [Finding(span._replace(status=Status.CERTAIN), rule) for span, rule in findings if span.is_match]


def _yield_to_secrets(findings: list[Finding], others: list[Finding]) -> list[Finding]:
    """A match that would steer or stop gives way to an overlapping one that outranks it and is hidden anyway."""
    secrets = [other for other in others if other.rule.hides]
    if not secrets:
        return findings
    kept = []
    for span, rule in findings:
        check_budget()
        rivals = secrets if span.is_match and rule.action not in ("redact", "report") else []
        over = [each for each in rivals if each.rule.rank < rule.rank and each.span.overlaps(span)]
        if not any(each.is_certain for each in over):
            kept.append(Finding(span._replace(status=Status.MAY_BE_EXCUSED) if over else span, rule))
    return kept
