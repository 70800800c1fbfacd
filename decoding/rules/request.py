"""Turns a request's rule fields into its own rules. The server adds limits on their size."""

import re
from collections.abc import Sequence
from dataclasses import replace
from typing import Annotated

from pydantic import BaseModel, BeforeValidator, ConfigDict, Field
from pydantic_core import PydanticCustomError

from decoding.matching.letters import bare
from decoding.matching.protected import WORDS_IN_A_ROW, words_of
from decoding.matching.search import ListSearch
from decoding.rules.blocklist import Blocklist, BlocklistError, Kind, Match, parse_entry
from decoding.rules.policy import Policy
from decoding.rules.rule import DEFAULT_REPLACEMENT, LETTERLESS_REPLACEMENT, REQUEST, Action, Rule

BORROWED_FIELDS = ("bad_words", "banned_strings")
"""Other servers' fields. They keep their meaning there, which is `rewind` and `words`, unless a request sets those."""

PHRASE_FIELDS = ("blocked_phrases", *BORROWED_FIELDS)


class FieldError(ValueError):
    def __init__(self, place: str, problem: str) -> None:
        super().__init__(f"{place}: {problem}")
        self.place, self.problem = place, problem


def _with_plain_labels(given: object) -> object:
    """The error names no label, in case a value was sent in its place."""
    labels = given if isinstance(given, dict) else ()
    if not all(re.fullmatch(r"\w[\w -]{0,39}", str(label)) for label in labels):
        raise PydanticCustomError(
            "label", 'a label has 1 to 40 letters, digits, spaces, - or _, as in {"NAME": ["Ana"]}'
        )
    return given


PLAIN_LABELS = BeforeValidator(_with_plain_labels)
ONE_OR_MORE = BeforeValidator(lambda given: [given] if isinstance(given, str) else given)


class RuleFields(BaseModel):
    model_config = ConfigDict(extra="forbid", frozen=True, hide_input_in_errors=True)

    blocked_phrases: list[str] = []
    bad_words: list[str] = []
    banned_strings: list[str] = []
    match: Match = Field("forms", description="forms takes plurals and joined or split spellings, and words does not.")
    allowed_phrases: list[str] = []
    blocked_kinds: list[Kind] = []
    protected_text: str | list[str] = []
    private_values: Annotated[dict[str, Annotated[list[str], ONE_OR_MORE]], PLAIN_LABELS] = {}
    private_except_tools: list[str] = []
    on_block: Action = Field("auto", description="auto steers where the model is unsure, and otherwise redacts.")
    replacement: str = DEFAULT_REPLACEMENT

    @property
    def protected_texts(self) -> list[str]:
        return [self.protected_text] if isinstance(self.protected_text, str) else self.protected_text


def rules_of(fields: RuleFields, match_accents: bool, token_ids: Sequence[int] = ()) -> Policy:
    """Raises `FieldError`."""
    phrases = _phrases(fields, ("blocked_phrases",), match_accents)
    borrowed = _phrases(fields, BORROWED_FIELDS, match_accents)
    allowed = _phrases(fields, ("allowed_phrases",), match_accents)
    match: Match = fields.match if "match" in fields.model_fields_set else "words"
    action: Action = fields.on_block if "on_block" in fields.model_fields_set else "rewind"
    if (match, action) == (fields.match, fields.on_block):
        phrases, borrowed = phrases + borrowed, []
    listed = Blocklist.of(
        phrases, token_ids, match=fields.match, allowed=allowed, protected=_protected(fields.protected_texts)
    )
    kinds = Blocklist.of(match=fields.match, allowed=allowed, kinds=fields.blocked_kinds)
    kinds_action: Action = fields.on_block if fields.on_block in ("stop", "report") else "redact"
    own = [(listed, fields.on_block), (Blocklist.of(borrowed, match=match, allowed=allowed), action)]
    own = [(each, action) for each, action in (*own, (kinds, kinds_action)) if each]
    # `auto` falls back on another replacement, unless the request has asked for both.
    writers = ("redact", "auto") if {"on_block", "replacement"} <= fields.model_fields_set else ("redact",)
    if any(action in writers for _, action in own):
        _check_replacement(fields.replacement, [each for each, _ in own], match_accents)
    rules = [Rule(REQUEST, each, action, fields.replacement * (action != "stop")) for each, action in own]
    return Policy((*_private_rules(fields, rules, match_accents), *rules))


def _private_rules(fields: RuleFields, others: Sequence[Rule], match_accents: bool) -> list[Rule]:
    """They always redact, under `forms`, whatever the request says of its other entries. No error quotes a value."""
    # A value is data, so a star at its end is no wildcard.
    values = {label: [each.strip("* ") for each in given] for label, given in fields.private_values.items()}
    if fields.private_except_tools and not values:
        raise FieldError("private_except_tools", "it names tools that still get private_values, and there are none")
    for label, entries in values.items():
        _check_entries(f"private_values.{label}", entries, match_accents)
    tools = tuple(fields.private_except_tools)
    rules = [
        Rule(REQUEST, Blocklist.of(each, match="forms"), "redact", f"[{label}]", except_tools=tools, label=label)
        for label, each in values.items()
        if each
    ]
    # A label that is itself blocked, as `[NAME]` is for a Mr Name, would end the reply.
    labels = " ".join(rule.replacement for rule in rules)
    lists = (replace(rule.blocklist, protected=()) for rule in (*rules, *others) if rule.action != "report" and labels)
    blocked = [span for each in lists for span in ListSearch.narrowed(each, labels, match_accents).matches(labels)]
    for rule in rules:
        if any(0 <= span.start - labels.index(rule.replacement) < len(rule.replacement) for span in blocked):
            rules[rules.index(rule)] = rule._replace(replacement=LETTERLESS_REPLACEMENT)
    return rules


def _phrases(fields: RuleFields, names: Sequence[str], match_accents: bool) -> list[str]:
    for name in names:
        _check_entries(name, getattr(fields, name), match_accents)
    return [entry for name in names for entry in getattr(fields, name)]


def _check_entries(name: str, entries: Sequence[str], match_accents: bool) -> None:
    for index, entry in enumerate(entries):
        try:
            parse_entry(entry, match_accents)
        except BlocklistError as error:
            raise FieldError(f"{name}[{index}]", str(error)) from None


def _protected(texts: list[str]) -> list[str]:
    for index, text in enumerate(texts):
        if all(len(words_of(start)) < WORDS_IN_A_ROW for start in (text[:200], text)):
            problem = f"it has fewer than {WORDS_IN_A_ROW} words, so nothing would be protected; use blocked_phrases"
            raise FieldError(f"protected_text[{index}]", problem)
    return texts


def _check_replacement(replacement: str, lists: Sequence[Blocklist], match_accents: bool) -> None:
    letters, is_long = bare(replacement, match_accents), len(words_of(replacement)) >= WORDS_IN_A_ROW

    def matches(each: Blocklist) -> bool:
        # Indexing is slow, so what cannot be in the replacement is left out, and exceptions wait for a match.
        each = replace(each, protected=each.protected * is_long)
        if not ListSearch.narrowed(replace(each, allowed=()), replacement, match_accents).matches(replacement):
            return False
        allowed = tuple(phrase for phrase in each.allowed if bare(phrase, match_accents) in letters)
        return bool(
            ListSearch.narrowed(replace(each, allowed=allowed), replacement, match_accents).matches(replacement)
        )

    if any(map(matches, lists)):
        named = f"the default, {DEFAULT_REPLACEMENT}," if replacement == DEFAULT_REPLACEMENT else "it"
        raise FieldError("replacement", f"{named} matches one of this request's own entries; choose another")
