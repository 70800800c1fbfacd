"""Searches a text for several rules at once, and says which rule found what."""

from collections.abc import Callable, Iterable, Sequence
from copy import copy
from functools import cache, partial
from typing import NamedTuple
from unicodedata import east_asian_width

from decoding.matching.json_strings import as_written_at, end_of, scan_strings, with_whole_escape
from decoding.matching.marks import Find, find_across_marks
from decoding.matching.search import ListSearch
from decoding.matching.spans import Search, Span, Status
from decoding.parts.syntax import Syntax
from decoding.parts.views import NOTHING, Before, View, Views
from decoding.rules.rule import Hit, Rule

LEAST_TELLING_LETTERS = 4
"""From this many letters on, the beginning of a phrase gives the phrase away, as `Star` does for `Starbucks`.

A Chinese, Japanese or Korean character counts as two.
"""

LETTERLESS_REPLACEMENT = "[…]"
"""What `auto` writes where its replacement is itself blocked, as `[redacted]` is by `red*`."""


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
        """As steering reports it. The guard reports a match that it redacts."""
        return Hit(self.rule.name, "rewind" if self.rule.rewinds else self.rule.action, self.span.entry)

    def is_telling(self, text: str, end: int) -> bool:
        """Whether a reply that was cut off at `end` would give away too much of this possible match."""
        if self.rule.action in ("report", "mask"):
            return False
        letters = sum(
            1 + (east_asian_width(each) == "W") for each in text[max(self.span.start, 0) : end] if each.isalnum()
        )
        return self.span.source == "pattern" or letters >= LEAST_TELLING_LETTERS

    def counted_from(self, origin: int) -> "Finding":
        """The part of the finding that lies after `origin`, with its places counted from there."""
        span = self.span
        return Finding(span._replace(start=max(span.start - origin, 0), end=span.end - origin), self.rule)


def settled(findings: Iterable[Finding]) -> list[Finding]:
    """The findings as they stand if no more text comes."""
    return [Finding(span._replace(status=Status.CERTAIN), rule) for span, rule in findings if span.is_match]


class _Found(NamedTuple):
    span: Span
    json_text: str | None = None  # the JSON that holds it, if a replacement must be written as that
    json_start: int = 0


class Scanner:
    """Remembers its searches, since steering and the guard ask about the same texts."""

    def __init__(
        self,
        rules: Sequence[tuple[Rule, ListSearch]] = (),
        lead: str = "",
        in_json: bool = False,
        syntax: Syntax | None = None,
    ) -> None:
        """`lead` is the end of a prompt that can begin a match. `in_json` keeps matches within JSON's strings.

        With a `syntax`, each part of the text is searched apart, as the reader will get it.
        """
        self.rules = [(rule, search) for rule, search in rules if search.reads_text]
        self.lead, self.in_json, self.syntax = lead, in_json, syntax
        blocking = [search for rule, search in self.rules if rule.action != "report"]
        self._is_blocked = cache(lambda replacement: any(search.matches(replacement) for search in blocking))
        self._found: dict[tuple[ListSearch, str, int, Before], list[_Found]] = {}
        self._views: dict[tuple[str, Before], Views] = {}

    def __bool__(self) -> bool:
        return bool(self.rules)

    def only(self, is_wanted: Callable[[Rule], bool]) -> "Scanner":
        """A scanner for some of the rules, which shares this one's memory."""
        narrowed = copy(self)
        narrowed.rules = [each for each in self.rules if is_wanted(each[0])]
        return narrowed

    def forget(self) -> None:
        self._found.clear()
        self._views.clear()

    def scan(self, text: str, since: int, before: Before = NOTHING) -> list[Finding]:
        """Every match that ends after `since`, and every place where more text could complete one."""
        findings = []
        for rule, search in self.rules:
            if (found := self._found.get(key := (search, text, since, before))) is None:
                self._found[key] = found = self._find(search.scan, text, since, before)
            findings += [Finding(each.span, self._as_written(rule, each)) for each in found]
        return findings

    def spans(self, search: Search, text: str, since: int) -> list[Span]:
        """Reads the text as `scan` does, with another search."""
        return [each.span for each in self._find(search, text, since, NOTHING)]

    def scan_after(self, before: Before, text: str) -> list[Finding]:
        """Places are counted in `text`, which goes on from `before`."""
        if self.syntax:
            return [each.counted_from(0) for each in self.scan(text, 0, before)]
        return [each.counted_from(len(before.text)) for each in self.scan(before.text + text, len(before.text))]

    def followed(self, before: Before, text: str, length: int) -> Before:
        """What must be remembered once `text` has come too. That is about `length` characters."""
        if self.syntax:
            return self._views_of(self.syntax, text, before).as_before(length)
        return Before(end_of(before.text + text, length))

    def _views_of(self, syntax: Syntax, text: str, before: Before) -> Views:
        if (views := self._views.get((text, before))) is None:
            self._views[text, before] = views = Views(syntax, text, before)
        return views

    def _find(self, search: Search, text: str, since: int, before: Before) -> list[_Found]:
        if not self.syntax:
            spans = find_across_marks(_reading(search, self.lead, self.in_json), text, since)
            return [_Found(span, text if self.in_json else None, span.start) for span in spans]
        views = self._views_of(self.syntax, text, before)
        unfinished = (view for view in views.decided if view.is_open or view.source_end > since)
        found = [each for view in unfinished for each in self._find_in(view, search, since, len(text))]
        if views.unread_from < len(text):  # It may be a marker or text, so it waits.
            known = {each.span[:2] for each in found if each.span.is_match}
            if_ended = self._find_in(views.if_ended, search, since, len(text)) if views.if_ended else []
            found += [
                each._replace(span=each.span._replace(status=Status.MAY_BE_EXCUSED))
                for each in if_ended
                if each.span.is_match and each.span[:2] not in known
            ]
            found.append(_Found(Span(views.unread_from, len(text), Status.OPENING)))
        return found

    def _find_in(self, view: View, search: Search, since: int, length: int) -> list[_Found]:
        kind = view.part.kind
        is_json = kind == "arguments" or (
            kind == "content" and self.syntax is not None and self.syntax.has_fixed_answer
        )
        find = partial(find_across_marks, _reading(search, self.lead * (view.part.number == 0), is_json))
        return [
            _Found(span, view.text if is_json and not view.is_raw_at(start) else None, start)
            for span, start in view.find(find, since, length)
        ]

    def _as_written(self, rule: Rule, found: _Found) -> Rule:
        if rule.action == "auto" and found.span.is_match and self._is_blocked(rule.replacement):
            rule = rule._replace(replacement=LETTERLESS_REPLACEMENT)
        if found.json_text is None:
            return rule
        return rule._replace(replacement=as_written_at(rule.replacement, found.json_text, found.json_start))


def _reading(search: Search, lead: str, is_json: bool) -> Find:
    if is_json:
        return lambda text, since: scan_strings(search, text, since, lead)
    return lambda text, since: [with_whole_escape(span, text) for span in search(text, since, lead)]
