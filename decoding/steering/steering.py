"""What steering knows of a task's rules: which tokens they mask, and what they find in a row's text.

The operator's rules read the model's text. The request's rules read it with the operator's matches blanked out, so
that nothing which they do depends on hidden text.
"""

from collections.abc import Sequence
from functools import partial

from decoding.arrays import Ids, Masked
from decoding.guard.findings import Finding, settled
from decoding.guard.scanner import Scanner
from decoding.matching.budget import check_budget
from decoding.matching.letter_case import in_given_case
from decoding.matching.readings import Finder
from decoding.matching.search import ListSearch
from decoding.matching.spans import Span, Status
from decoding.parts.syntax import Syntax
from decoding.rules.rule import Hit, Rule
from decoding.sampling.logprobs import Distribution
from decoding.sampling.penalties import untimely_end_tokens
from decoding.spec import Options
from decoding.state import Row
from decoding.steering.compiled import CompiledList
from decoding.steering.grammar import Grammar
from decoding.steering.known import blanked, known_matches, spared_token
from decoding.steering.lexicon import Lexicon
from decoding.steering.near_misses import near_misses
from decoding.steering.sureness import first_doubt, sure_tokens
from decoding.steering.tokens import extend, spell

FREE_REWINDS = 16
TOKENS_PER_REWIND = 4

_INVISIBLE = "\u2060"  # Pads a blank to the length of the text that it hides. Matching skips it.


def may_rewind(row: Row, rule: Rule) -> bool:
    """The operator and the request each have a budget, so that a request cannot use up the operator's."""
    used = row.rewinds - row.request_rewinds if rule.is_operators else row.request_rewinds
    return used < FREE_REWINDS + len(row.ids) // TOKENS_PER_REWIND


class Steering:
    """A task's rules and its grammar. It lasts for one sampler call."""

    def __init__(
        self,
        lexicon: Lexicon,
        rules: Sequence[tuple[Rule, CompiledList]],
        lead: str = "",
        grammar: Grammar | None = None,
        prompt_words: int = 0,
        syntax: Syntax | None = None,
    ) -> None:
        self.lexicon, self.grammar, self._lead, self._prompt_words = lexicon, grammar, lead, prompt_words
        self._id_rules = [(rule, compiled.token_ids) for rule, compiled in rules if len(compiled.token_ids)]
        self._steered = [(rule, compiled) for rule, compiled in rules if rule.steers and compiled.reads_text]
        self.steers_text, self.steers = bool(self._steered), bool(self._steered or self._id_rules)
        self.has_auto = any(rule.action == "auto" for rule, _ in self._steered)

        every = Scanner(rules, lead, in_json=grammar is not None, syntax=syntax)
        self.operator = every.only(lambda rule: rule.is_operators)
        self.request = every.only(lambda rule: not rule.is_operators)
        self.blocks_text = any(rule.action != "report" for rule, _ in every.rules)
        self._operator_blocking = self.operator.only(lambda rule: rule.action != "report")
        self._operator_steered, self._operator_hiding = _by_action(self.operator)
        self._request_steered, self._request_hiding = _by_action(self.request)
        self._finishers: dict[tuple[CompiledList, str, bytes], list[Ids]] = {}
        self._near_misses: dict[tuple[str, tuple[str, ...], str, int], list[Finding]] = {}

    def unavailable(self, row: Row, options: Options) -> list[Masked]:
        """Tokens that are masked whatever the rules: missing ids, early end tokens, and what the grammar forbids."""
        untimely = untimely_end_tokens(options, self.lexicon.end_token_ids, len(row.ids))
        masked: list[Masked] = [self.lexicon.missing_ids, *_without_spared(untimely, row)]
        if self.grammar:
            masked.append(self.grammar.forbidden(row.choice, row.ids))
        return masked

    def with_sure_tokens(self, row: Row, model: Distribution, options: Options, is_probing: bool = False) -> Row:
        if not self.has_auto:
            return row
        # A probe ignores the grammar, so the grammar's mask does not apply to it.
        unavailable = [] if is_probing else self.unavailable(row, options)
        is_constrained = not is_probing and self.is_constrained(row)
        return row._replace(sure=sure_tokens(model, unavailable, self.lexicon.words, is_constrained))

    def doubt(self, row: Row, match: Finding) -> int | None:
        """The held token that `auto` goes back to. It is None for a sure match, and for any other action."""
        return first_doubt(row, match, self._lead, self._prompt_words) if match.rule.action == "auto" else None

    def is_sure(self, row: Row, match: Finding) -> bool:
        """Whether `auto` leaves this match to the guard, which redacts it."""
        return match.rule.action == "auto" and self.doubt(row, match) is None

    def is_constrained(self, row: Row) -> bool:
        return self.grammar is not None and self.grammar.is_constrained(row.choice, row.ids)

    def blocked_ids(self, row: Row) -> list[Ids]:
        return [each for rule, ids in self._id_rules for each in _masks(rule, [ids], row)]

    def id_hit(self, token: int, row: Row | None = None) -> Hit | None:
        """The rule that blocks this id: everywhere, or as the row's next token."""
        is_spared = row is not None and token == spared_token(row)
        rules = (rule for rule, ids in self._id_rules if token in ids and (rule.is_operators or not is_spared))
        return next((Hit(rule.name, "mask", None) for rule in rules), None)

    def finishers(self, row: Row) -> list[Ids]:
        """The tokens that would complete a phrase of a steered rule, as it is written.

        Under `auto`, the tokens that the model may be sure of are left out.
        """
        masks = []
        for rule, compiled in self._steered:
            if rule.action == "auto" and row.sure is None:
                continue
            key = compiled, row.text if rule.is_operators else self._public(row, row.text)[0], row.pending
            if key not in self._finishers:
                self._finishers[key] = [ids for ids in compiled.finishers(*key[1:], self._lead) if len(ids)]
            own = self._finishers[key]
            for token in (row.sure or ()) if rule.action == "auto" else ():
                own = [ids[ids != token] for ids in own]
            masks += _masks(rule, own, row)
        return masks

    def text_with(self, row: Row, token: int) -> str:
        return row.text + spell(row.pending, self.lexicon.token_bytes[token])[0]

    def masking_matches(self, row: Row, token: int) -> list[Finding]:
        """The matches that this token would complete and can be masked for, settled or not.

        A pattern masks nothing, since that would let out all of a number but its last digit.
        """
        if not self._steered or (text := self.text_with(row, token)) == row.text:
            return []
        since = row.committed_length
        findings = self._yield_to_hidden(self._operator_steered.scan(text, since), row, text)
        if self._request_steered and token != spared_token(row):
            findings += self._request_steered.scan(self._public(row, text)[0], since)
        matches = [each for each in findings if not each.is_opening and each.span.end > len(row.text)]
        return self._doubted_at(row, token, list(filter(is_maskable, matches)))

    def near_misses_with(self, row: Row, token: int) -> list[Finding]:
        text = self.text_with(row, token)
        findings = self._yield_to_hidden(self._near(self._operator_steered, row, text), row, text)
        if self._request_steered and token != spared_token(row):
            findings += self._near(self._request_steered, row, self._public(row, text)[0])
        return self._doubted_at(row, token, [each for each in findings if each.is_certain])

    def findings(self, row: Row, has_ended: bool = False, with_near_misses: bool = True) -> list[Finding]:
        """What the steered rules find in the held text. The request's wait until the operator's have settled it."""
        if not self._steered:
            return []
        text, since = row.text, row.committed_length
        # What a grammar spells out is no evasion, so it is never a near miss.
        with_near_misses = with_near_misses and bool(row.stepped_in) and not (row.held and row.held[-1].is_constrained)
        findings = self._operator_steered.scan(text, since)
        findings += self._near(self._operator_steered, row, text) if with_near_misses else []
        findings += [each for each in known_matches(row, text, since) if each.rule.steers and each not in row.respelt]
        findings = self._yield_to_hidden(settled(findings) if has_ended else findings, row, text, has_ended)
        if self._request_steered:
            public, waiting = self._settled_public(row, self._request_steered)
            requested = self._request_steered.scan(public, min(since, len(public))) + waiting
            requested += self._near(self._request_steered, row, public) if with_near_misses else []
            findings += settled(requested) if has_ended else requested
        return findings

    def hidden(self, row: Row) -> list[Finding]:
        """What the rules that redact or stop find in the unsent text, the operator's first."""
        findings = self._operator_hiding.scan(row.text, row.sent_length)
        if self._request_hiding:
            public, waiting = self._settled_public(row, self._request_hiding)
            findings += self._request_hiding.scan(public, min(row.sent_length, len(public))) + waiting
        return findings

    def may_hide(self, row: Row, token: int) -> bool:
        """Whether the token could turn out to be part of a match of the operator's, or of a hidden one."""
        added, pending = spell(row.pending, self.lexicon.token_bytes[token])
        text = row.text + added
        findings = self._operator_blocking.scan(text, row.sent_length)
        findings += self._request_hiding.scan(text, row.sent_length)
        is_unfinished = bool(pending and (self._operator_blocking or self._request_hiding))
        return is_unfinished or any(each.span.end > len(row.text) for each in findings)

    def may_list(self, row: Row, token: int) -> bool:
        """Whether the token may be shown among the alternatives in log-probabilities."""
        if token == spared_token(row) or self.id_hit(token) or any(token in ids for ids in self.finishers(row)):
            return False
        text, since = self.text_with(row, token), min(row.sent_length, len(row.text))
        findings = self._operator_blocking.scan(text, since)
        findings += self.request.scan(self._public(row, text)[0], since) if self.request else []
        return not any(
            span.is_match and span.end > len(row.text) and rule.action != "report" for span, rule in findings
        )

    def _doubted_at(self, row: Row, token: int, matches: list[Finding]) -> list[Finding]:
        """Keeps a match of `auto` only if this token begins the first word that the model doubted."""
        if not (matches and self.has_auto):
            return matches
        grown = extend(row, token, self.lexicon)
        return [each for each in matches if each.rule.action != "auto" or self.doubt(grown, each) == len(row.held)]

    def _public(self, row: Row, text: str) -> tuple[str, int]:
        """The text with the operator's matches blanked out, and how much of it more text cannot change."""
        if not self._operator_blocking:
            return text, len(text)
        since = min(row.sent_length, len(text))
        findings = self._operator_blocking.scan(text, since)
        findings += [each for each in known_matches(row, text, since) if each.rule.is_operators]
        hidden = [*row.outlet.hidden, *(span[:2] for span, _ in findings if span.is_match and span.source != "context")]
        unsettled = (each.span.start for each in findings if not each.is_certain)
        return blanked(text, hidden, _INVISIBLE), max(min(unsettled, default=len(text)), 0)

    def _settled_public(self, row: Row, scanner: Scanner) -> tuple[str, list[Finding]]:
        """The text that a request's rules may act on, and a finding that makes them wait for the rest."""
        public, length = self._public(row, row.text)
        if row.is_complete or length == len(public):
            return public, []
        return public[:length], [Finding(Span(length, len(public), Status.EXCUSED_SO_FAR), scanner.rules[0][0])]

    def _near(self, scanner: Scanner, row: Row, text: str) -> list[Finding]:
        """The near misses of the entries that have stepped in, for the rules that may still rewind."""
        findings, since = [], min(row.committed_length, len(text))
        for rule, search in scanner.rules:
            entries = tuple(hit.entry for hit in row.stepped_in if hit[:2] == (rule.name, rule.action) and hit.entry)
            if entries and may_rewind(row, rule):
                if (key := (rule.name, entries, text, since)) not in self._near_misses:
                    finder = near_misses(entries, self.lexicon.match_accents)
                    finder = in_given_case(finder, letters=1) if search.match_case else finder
                    found = scanner.scan_with(rule, partial(_unless_allowed, finder, search), text, since)
                    self._near_misses[key] = [Finding(span._replace(source="near miss"), its) for span, its in found]
                findings += self._near_misses[key]
        if not self.has_auto or all(each.is_opening for each in findings):
            return findings
        # A match that `auto` redacts stays in the text, where `Starbucks is` would pass for a misspelling of it.
        taken = [each.span for each in (*scanner.scan(text, since), *row.respelt) if each.is_certain]
        taken.append(Span(0, since, Status.CERTAIN))
        return [
            each
            for each in findings
            if each.rule.action != "auto" or each.is_opening or not any(map(each.span.overlaps, taken))
        ]

    def _yield_to_hidden(self, findings: list[Finding], row: Row, text: str, has_ended: bool = False) -> list[Finding]:
        """A match that overlaps a hidden one is not steered, since a rewind could cut that one short and let it out."""
        if not self._operator_hiding or not any(each.span.is_match for each in findings):
            return findings
        hidden = self._operator_hiding.scan(text, row.sent_length)
        hidden += [each for each in known_matches(row, text, 0) if each.rule.hides and each.rule.is_operators]
        hidden, kept = settled(hidden) if has_ended else hidden, []
        for span, rule in findings:
            check_budget()
            overlapping = [each for each in hidden if span.is_match and each.span.overlaps(span)]
            if not any(each.is_certain for each in overlapping):
                kept.append(Finding(span._replace(status=Status.MAY_BE_EXCUSED) if overlapping else span, rule))
        return kept


def is_maskable(finding: Finding) -> bool:
    return finding.span.source in ("phrase", "near miss", "protected")


def _unless_allowed(finder: Finder, search: ListSearch, text: str, since: int, lead: str) -> list[Span]:
    return search.without_allowed(list(finder.scan(text, since, lead)), text, since, lead)


def _by_action(scanner: Scanner) -> tuple[Scanner, Scanner]:
    return scanner.only(lambda rule: rule.steers), scanner.only(lambda rule: rule.hides)


def _masks(rule: Rule, masks: list[Ids], row: Row) -> list[Ids]:
    return masks if rule.is_operators else _without_spared(masks, row)


def _without_spared(masks: list[Ids], row: Row) -> list[Ids]:
    return masks if (spared := spared_token(row)) is None else [ids[ids != spared] for ids in masks]
