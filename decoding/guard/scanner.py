"""Searches a text for several rules at once, and says which rule found what."""

import re
from collections.abc import Callable, Sequence
from functools import cache, partial
from typing import NamedTuple

from decoding.guard.findings import Finding
from decoding.guard.units import find_units
from decoding.matching.json_strings import as_written_at, end_of, scan_strings, with_whole_escape
from decoding.matching.marks import Find, find_across_marks, unmarked
from decoding.matching.search import ListSearch
from decoding.matching.spans import PartName, Search, Span, Status
from decoding.parts.syntax import Syntax
from decoding.parts.views import NOTHING, Before, View, Views
from decoding.rules.rule import LETTERLESS_REPLACEMENT, Rule

# A tool's result often holds JSON within JSON, where a line break has several backslashes.
_NESTED_BREAK = re.compile(r"\\{2,16}(?:[nrt]|\Z)")
_HALF_A_SENTENCE = re.compile(r"""[^\s.!?…。！？][ \t]*\Z""")


class _Found(NamedTuple):
    span: Span
    text: str = ""  # of the part that holds it
    start: int = 0  # in that text
    is_json: bool = False
    is_raw: bool = False  # It lies in a string that the model writes with no escapes.
    tool: str | None = ""  # whose arguments hold it; None where it is not yet known which part that is

    def concerns(self, rule: Rule) -> bool:
        return self.tool is None or rule.applies_to(self.span.part, self.tool)


Reader = Callable[[str, bool], Find]
"""Builds a search function from the prompt's end, and from whether the text is JSON."""


class Scanner:
    """Remembers its searches, since steering and the guard ask about the same texts."""

    def __init__(
        self,
        rules: Sequence[tuple[Rule, ListSearch]] = (),
        lead: str = "",
        in_json: bool = False,
        syntax: Syntax | None = None,
        part: PartName = "content",
    ) -> None:
        """`lead` is the end of a prompt that can begin a match. `in_json` keeps matches within JSON's strings.

        With a `syntax`, each part of the text is searched apart, as the reader will get it. With none,
        the whole text is that `part`.
        """
        self.rules = [(rule, search) for rule, search in rules if search.reads_text]
        self.lead, self.in_json, self.syntax, self._part = lead, in_json, syntax, part
        blocking = [each for each in self.rules if each[0].action != "report"]
        self._matches_in = cache(
            lambda text: [Finding(span, rule) for rule, search in blocking for span in search.matches(text)]
        )
        self._found: dict[tuple[ListSearch, str, int, Before], list[_Found]] = {}
        self._views: dict[tuple[str, Before], Views] = {}

    def __bool__(self) -> bool:
        return bool(self.rules)

    def only(self, is_wanted: Callable[[Rule], bool]) -> "Scanner":
        """A scanner for some of the rules, which shares this one's memory."""
        if len(rules := [each for each in self.rules if is_wanted(each[0])]) == len(self.rules):
            return self
        narrowed = object.__new__(Scanner)  # `copy` would be slower than a search of a few words.
        vars(narrowed).update(vars(self), rules=rules)
        return narrowed

    def forget(self) -> None:
        self._found.clear()
        self._views.clear()

    def scan(self, text: str, since: int, before: Before = NOTHING) -> list[Finding]:
        """Every match that ends after `since`, and every place where more text could complete one."""
        findings = []
        for rule, search in self.rules:
            if (found := self._found.get(key := (search, text, since, before))) is None:
                self._found[key] = found = self._find(partial(_reading, search.scan), text, since, before)
            findings += [Finding(each.span, self._as_written(rule, each)) for each in found if each.concerns(rule)]
        return findings

    def scan_with(self, rule: Rule, search: Search, text: str, since: int) -> list[Finding]:
        """Reads the text as `scan` does for this rule, with another search."""
        found = self._find(partial(_reading, search), text, since, NOTHING)
        return [Finding(each.span, self._as_written(rule, each)) for each in found if each.concerns(rule)]

    def scan_after(self, before: Before, text: str) -> list[Finding]:
        """Places are counted in `text`, which goes on from `before`."""
        whole, since, earlier = self._joined(before, text)
        return [each.counted_from(since) for each in self.scan(whole, since, earlier)]

    def units_after(self, before: Before, text: str, rule: Rule) -> list[Finding]:
        """The sentences or the whole texts that the rule takes out for a match, counted as in `scan_after`."""

        def reader(_lead: str, is_json: bool) -> Find:
            return lambda text, since: find_units(text, since, rule.replaces == "sentence", is_json)

        whole, since, earlier = self._joined(before, text)
        found = (each for each in self._find(reader, whole, since, earlier) if each.concerns(rule))
        return [Finding(each.span, rule).counted_from(since) for each in found]

    def _joined(self, before: Before, text: str) -> tuple[str, int, Before]:
        return (text, 0, before) if self.syntax else (before.text + text, len(before.text), NOTHING)

    def followed(self, before: Before, text: str, length: int) -> Before:
        """What must be remembered once `text` has come too. That is about `length` characters."""
        if self.syntax:
            return self._views_of(self.syntax, text, before).as_before(length)
        return Before(end_of(before.text + text, length))

    def _views_of(self, syntax: Syntax, text: str, before: Before) -> Views:
        if (views := self._views.get((text, before))) is None:
            self._views[text, before] = views = Views(syntax, text, before)
        return views

    def _find(self, reader: Reader, text: str, since: int, before: Before) -> list[_Found]:
        if not self.syntax:
            spans = find_across_marks(find := reader(self.lead, self.in_json), text, since)
            if self._part == "input" and "\\\\" in text:
                plain = _NESTED_BREAK.sub(lambda escape: " " * len(escape[0]), text)
                spans = list(dict.fromkeys([*spans, *find_across_marks(find, plain, since)]))
            spans = spans if self._part == "content" else [span._replace(part=self._part) for span in spans]
            return [_Found(span, text, span.start, self.in_json) for span in spans]
        views = self._views_of(self.syntax, text, before)
        unfinished = (view for view in views.decided if view.is_open or view.source_end > since)
        found = [each for view in unfinished for each in self._find_in(view, reader, since, len(text))]
        if views.unread_from < len(text):  # It may be a marker or text, so it waits.
            known = {each.span[:2] for each in found if each.span.is_match}
            if_ended = self._find_in(views.if_ended, reader, since, len(text)) if views.if_ended else []
            found += [
                each._replace(span=each.span._replace(status=Status.MAY_BE_EXCUSED))
                for each in if_ended
                if each.span.is_match and each.span[:2] not in known
            ]
            found.append(_Found(Span(views.unread_from, len(text), Status.OPENING), tool=None))
        return found

    def _find_in(self, view: View, reader: Reader, since: int, length: int) -> list[_Found]:
        kind, number, tool = view.part
        part: PartName = "arguments" if kind == "name" else kind
        is_json = kind == "arguments" or (kind == "content" and bool(self.syntax and self.syntax.has_fixed_answer))
        find = partial(find_across_marks, reader(self.lead * (number == 0), is_json))
        return [
            _Found(span._replace(part=part), view.text, start, is_json, view.is_raw_at(start), tool)
            for span, start in view.find(find, since, length)
        ]

    def _as_written(self, rule: Rule, found: _Found) -> Rule:
        if not found.span.is_match:
            return rule
        if rule.action == "stop":
            return self._with_its_message(rule, found) if rule.replacement else rule
        # Another of the operator's rules may block the replacement, which would end the reply.
        matches = self._matches_in(rule.replacement) if rule.action != "report" else []
        if any(rule.action == "auto" or (rule.is_operators and _bars(each)) for each in matches):
            rule = rule._replace(replacement=LETTERLESS_REPLACEMENT)
        if not found.is_json or found.is_raw:
            return rule
        return rule._replace(replacement=as_written_at(rule.replacement, found.text, found.start))

    def _with_its_message(self, rule: Rule, found: _Found) -> Rule:
        """A message is for the reader of the answer, so it goes beside any other text, and is checked here."""
        if found.is_json or found.span.part != "content" or (self.syntax and rule.replaces == "reply"):
            matches = self._matches_in(rule.replacement)
            is_blocked = any(span.source != "pattern" and "content" in other.parts for span, other in matches)
            return rule._replace(replacement="", message=rule.replacement * (not is_blocked))
        before = unmarked(found.text[: max(found.start, 0)]) if rule.replaces == "match" else ""
        return rule._replace(replacement=message_after(before, rule.replacement))


def _bars(finding: Finding) -> bool:
    """The operator's own text may hold what a pattern matches, but no phrase."""
    return finding.rule.is_operators and finding.span.source != "pattern"


def message_after(text: str, message: str) -> str:
    """A message that is a sentence never runs on from half of another."""
    return "\n\n" * bool(message[:1].isalpha() and _HALF_A_SENTENCE.search(text[-200:])) + message


def _reading(search: Search, lead: str, is_json: bool) -> Find:
    if is_json:
        return lambda text, since: scan_strings(search, text, since, lead)
    return lambda text, since: [with_whole_escape(span, text) for span in search(text, since, lead)]
