"""`--audit-log`: a JSON line for each hit. It never holds the text that a rule matched."""

from collections.abc import Mapping, Sequence
from functools import cache
from pathlib import Path
from typing import NamedTuple

from decoding.guard.editing import Edited, edit
from decoding.guard.findings import Finding, settled
from decoding.guard.texts import Searches
from decoding.rules.blocklist import EMPTY_BLOCKLIST
from decoding.rules.rule import DEFAULT_REPLACEMENT, REQUEST, Hit, Rule
from deployments.audit.lines import LineFile, now

CONTEXT = 60
_SEARCHED = 4000  # characters on each side, which is more than any match and its label take
_HIDING = Rule("", EMPTY_BLOCKLIST, "redact")


class Origin(NamedTuple):
    """The request that a hit belongs to."""

    request_id: str
    id: str | None  # the reply's
    tenant: str | None
    version: str
    places: Mapping[str, str]  # of the request's own phrases in its fields, such as `blocked_phrases[2]`


class AuditLog:
    def __init__(self, path: Path | None) -> None:
        """Raises `OSError` if the file cannot be opened."""
        self.file = LineFile(path) if path else None
        if self.file:
            self.file.check()

    def write(self, origin: Origin, hit: Hit, context: str | None = None) -> None:
        if self.file is None:
            return
        line = {"time": now(), "request_id": origin.request_id, "id": origin.id, "tenant": origin.tenant}
        entry = origin.places.get(hit.entry or "") if hit.rule == REQUEST else hit.entry
        line |= {"rule": hit.rule, "action": hit.action, "part": hit.part, "entry": entry, "version": origin.version}
        extras = {"label": hit.label, "context": context, "repeated": hit.is_repeated or None}
        self.file.append(line | {key: value for key, value in extras.items() if value is not None})


class Contexts:
    """The text around each hit. It hides what any rule matches, even one that only reports or is for another part."""

    def __init__(self, rules: Sequence[Rule], searches: Searches) -> None:
        self._rules, self._searches, self._hidden = rules, searches, cache(self._hide)

    def around(self, hit: Hit, text: str) -> str:
        start = max(hit.at // _SEARCHED - 1, 0) * _SEARCHED  # Hits that are near each other share a search.
        edited = self._hidden(text[start : start + 3 * _SEARCHED])
        at = edited.place_of_start(hit.at - start)
        own = (DEFAULT_REPLACEMENT, *(rule.replacement for rule in self._rules))
        length = max((len(each) for each in own if edited.text.startswith(each, at)), default=0)
        return edited.text[max(at - CONTEXT, 0) : at + length + CONTEXT]

    def _hide(self, text: str) -> Edited:
        spans = (span for rule in self._rules for span in self._searches[rule.blocklist].matches(text))
        return edit(text, settled(Finding(span, _HIDING) for span in spans))
