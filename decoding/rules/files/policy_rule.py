"""Turns one rule of the policy file into `Rule`s, and refuses keys that contradict each other."""

from collections.abc import Callable
from dataclasses import replace
from pathlib import Path
from threading import Lock

import regex
from cachetools import LRUCache, cached

from decoding.matching.kinds.allowed import could_allow
from decoding.matching.patterns import check_pattern
from decoding.matching.search import ListSearch
from decoding.matching.spans import PART_NAMES
from decoding.rules.blocklist import Blocklist, BlocklistError
from decoding.rules.files.doubts import ONE_PHRASE, SEPARATOR
from decoding.rules.files.entries import Entries, EntryError
from decoding.rules.files.joining import default_replacement, joined
from decoding.rules.files.nodes import Node
from decoding.rules.files.options import ReadOptions
from decoding.rules.files.policy_fields import RuleFields, line_of, right_form
from decoding.rules.files.reader import ListFile
from decoding.rules.rule import REPLY_PARTS, Action, Rule

ReadList = Callable[[Path, ReadOptions], ListFile]

_NEEDED_ACTIONS: dict[str, tuple[Action, ...]] = {
    "replacement": ("redact", "auto"),
    "message": ("stop",),
    "replaces": ("redact", "stop"),
    "group": ("redact", "stop"),
    "keep_last": ("redact",),
}
"""A rule on trial with `report` may already have any of these keys."""


class RuleReader:
    def __init__(self, path: Path, document: Node, index: int, given: RuleFields, match_accents: bool) -> None:
        self.warnings: list[str] = []
        self._path, self._document, self._index, self._given = path, document, index, given
        self._options = ReadOptions(match_accents=match_accents)

    def fault(self, problem: str, *place: int | str) -> EntryError:
        return EntryError(self._line(*place), problem)

    def rules(self, read_list: ReadList) -> list[Rule]:
        given = self._given
        if not given.model_fields_set & {"phrases", "files", "kinds", "patterns", "protect"}:
            raise self.fault("the rule has nothing to match; give it phrases, files, kinds, patterns or protect")
        self._check_allowed_values()
        files = [self._file(at, read_list) for at in range(len(given.files))]
        own = Blocklist.of(self._phrases("phrases"), patterns=self._patterns("patterns"), kinds=given.kinds)
        allowed, action = self._phrases("allow"), self._action()
        self._check_keys_have_effect(action)
        if any(each.token_ids for each in files):
            self._check_token_ids(action)
        allowed_patterns = self._patterns("allow_patterns")
        terms = {"match_case": given.match_case, "group": given.group, "allowed_patterns": allowed_patterns}
        lists = [each.with_terms(**terms) for each in joined([own, *files], given.match, allowed)]
        apart = [each.with_terms(match=given.match, allowed=allowed, **terms) for each in (own, *files)]
        rule = Rule(
            given.name,
            own,
            action,
            self._shown(action, apart),
            tuple(given.tenants),
            parts=tuple(part for part in PART_NAMES if part in given.parts),
            except_tools=tuple(given.except_tools),
            replaces=given.replaces,
            keep_last=given.keep_last,
        )
        return [
            rule._replace(blocklist=each, protects_system=bool(given.protect) and each is lists[0]) for each in lists
        ]

    def _check_keys_have_effect(self, action: Action) -> None:
        given = self._given
        used = {key for key in given.model_fields_set if getattr(given, key) != RuleFields.model_fields[key].default}
        for key, needed in _NEEDED_ACTIONS.items():
            if key in used and action not in (*needed, "report"):
                actions = " or ".join(f"`action: {each}`" for each in needed)
                raise self.fault(f"`{key}` is only for {actions}, and this rule's action is {action}", key)
        has_numbers = given.patterns or set(given.kinds) - {"email", "secret"}
        problems = {
            "match_case": not (given.phrases or given.files) and "is only for phrases; a pattern heeds case already",
            "group": not given.patterns and f"needs a pattern; {right_form('patterns')}",
            "except_tools": not {"arguments", "input"} & set(given.parts) and "needs `arguments` among the `parts`",
            "keep_last": (not has_numbers and "needs a pattern, or a kind of number such as `card`")
            or ("replaces" in used and "cannot go with `replaces`, which takes the digits out too"),
            "protect": "input" in given.parts and "is only for replies; leave `input` out of the `parts`",
        }
        for key, problem in problems.items():
            if problem and key in used:
                raise self.fault(f"`{key}` {problem}", key)
        for at, pattern in enumerate(given.patterns if given.group is not None else ()):
            compiled = regex.compile(pattern)
            if given.group not in (*compiled.groupindex, *map(str, range(1, compiled.groups + 1))):
                form = r"`group: date` needs a pattern such as 'born on (?P<date>[\d./-]{8,10})'"
                raise self.fault(f"the pattern lacks the rule's `group`; {form}", "patterns", at)

    def _check_token_ids(self, action: Action) -> None:
        if action not in ("auto", "rewind", "mask"):
            raise self.fault(f"a file holds token ids, which are always masked and cannot take `{action}`", "files")
        if self._given.except_tools or set(self._given.parts) != set(REPLY_PARTS):
            problem = "a file holds token ids, which are masked in the whole reply; give it a rule with no `parts`"
            raise self.fault(f"{problem} and no `except_tools`", "files")

    def _line(self, *place: int | str) -> int:
        return line_of(self._document, ("rules", self._index, *place))

    def _phrases(self, key: str) -> tuple[str, ...]:
        entries = Entries(self._options.match_accents, lambda _: False)
        for at, phrase in enumerate(getattr(self._given, key)):
            entries.add_phrase(phrase, self._line(key, at))
            if SEPARATOR.search(phrase):
                entries.warn(self._line(key, at), ONE_PHRASE)
        self.warnings += entries.warnings(str(self._path), "line")
        return entries.blocklist(str(self._path)).phrases if getattr(self._given, key) else ()

    def _check_allowed_values(self) -> None:
        given = self._given
        if not given.kinds or given.phrases or given.files or given.patterns:
            return
        for at, entry in enumerate(given.allow):
            if not any(could_allow(kind, entry) for kind in given.kinds):
                advice = "give a whole value, or a domain as '*@example.org'"
                raise self.fault(f"the entry allows nothing of the rule's kinds; {advice}", "allow", at)

    def _file(self, at: int, read_list: ReadList) -> Blocklist:
        named = self._given.files[at]
        options = replace(self._options, column=named.column, encoding=named.encoding)
        try:
            listed = read_list(self._path.parent / named.path, options)
        except BlocklistError as error:
            raise type(error)(f"{self._path}, line {self._line('files', at)}: {error}") from None
        self.warnings += listed.warnings
        return listed.blocklist

    def _patterns(self, key: str) -> tuple[str, ...]:
        for at, pattern in enumerate(patterns := tuple(getattr(self._given, key))):
            try:
                check_pattern(pattern)
            except BlocklistError as error:
                raise self.fault(str(error), key, at) from None
        return patterns

    def _action(self) -> Action:
        given = self._given
        has_patterns = bool(given.kinds or given.patterns)
        if given.action in ("auto", "mask") and has_patterns:
            problem = f"`{given.action}` could let all but the end of a kind or a pattern out; use `redact`"
            raise self.fault(problem, "action")
        sources: dict[Action, object] = {
            "auto": given.phrases or given.files,
            "redact": has_patterns,
            "stop": given.protect,
        }
        defaults = [action for action, source in sources.items() if source]
        if given.action is None and len(defaults) > 1:
            raise self.fault("the rule mixes entries whose default actions differ; give it an `action`")
        action = given.action or next(iter(defaults), "auto")
        # Steering cannot take out a sentence, so phrases with `replaces` are redacted unless the rule says otherwise.
        return "redact" if given.action is None and action == "auto" and given.replaces != "match" else action

    def _shown(self, action: Action, lists: list[Blocklist]) -> str:
        """What the reader gets for a match."""
        key = "message" if action == "stop" else "replacement"
        if action == "report" or (text := getattr(self._given, key)) is None:
            return default_replacement(action)
        if any(_matches(each, text, self._options.match_accents) for each in lists):
            raise self.fault(f"the rule matches its own `{key}`; choose another", key)
        return str(text).rstrip("\n")


@cached(LRUCache(1024), key=lambda blocklist, *rest: (blocklist.digest, *rest), lock=Lock())
def _matches(blocklist: Blocklist, text: str, match_accents: bool) -> bool:
    """Remembered, since every edit of a policy asks again about its unchanged lists."""
    return bool(ListSearch.narrowed(blocklist, text, match_accents).matches(text))
