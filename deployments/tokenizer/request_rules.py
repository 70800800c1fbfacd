"""Turns a request's blocklist fields into its own rules."""

from collections.abc import Mapping, Sequence
from dataclasses import replace

from decoding.guard.scanner import LETTERLESS_REPLACEMENT
from decoding.matching.folding import fold
from decoding.matching.letters import bare
from decoding.matching.protected import WORDS_IN_A_ROW, words_of
from decoding.matching.search import ListSearch
from decoding.rules.blocklist import Blocklist, BlocklistError, Match, parse_entry
from decoding.rules.policy import Policy
from decoding.rules.rule import DEFAULT_REPLACEMENT, REQUEST, Action, Rule
from deployments.tokenizer.errors import bad_field
from deployments.tokenizer.http.fields import (
    MOST_DIFFERENT_CHARACTERS,
    MOST_PHRASE_CHARACTERS,
    MOST_PHRASES,
    MOST_PROTECTED_CHARACTERS,
    Decoding,
)

BORROWED_FIELDS = ("bad_words", "banned_strings")
"""Other servers' fields. They keep their meaning there, which is `rewind` and `words`, unless a request sets those."""

PHRASE_FIELDS = ("blocked_phrases", *BORROWED_FIELDS)


def request_rules(fields: Decoding, match_accents: bool) -> Policy:
    texts = [fields.protected_text] if isinstance(fields.protected_text, str) else fields.protected_text
    entries = {name: getattr(fields, name) for name in (*PHRASE_FIELDS, "allowed_phrases")}
    if len({entry for name in PHRASE_FIELDS for entry in entries[name]}) > MOST_PHRASES:
        raise bad_field("blocked_phrases", f"with its other names it has more than {MOST_PHRASES:,} entries")
    _check_size(entries, MOST_PHRASE_CHARACTERS, match_accents)
    _check_size({"protected_text": texts}, MOST_PROTECTED_CHARACTERS, match_accents)
    phrases = _phrases(fields, ("blocked_phrases",), match_accents)
    borrowed = _phrases(fields, BORROWED_FIELDS, match_accents)
    allowed = _phrases(fields, ("allowed_phrases",), match_accents)
    match: Match = fields.match if "match" in fields.model_fields_set else "words"
    action: Action = fields.on_block if "on_block" in fields.model_fields_set else "rewind"
    if (match, action) == (fields.match, fields.on_block):
        phrases, borrowed = phrases + borrowed, []
    listed = Blocklist.of(
        phrases, fields.blocked_token_ids, match=fields.match, allowed=allowed, protected=_protected(texts)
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


def places_of(fields: Decoding) -> dict[str, str]:
    """An entry may be a customer's name, so the audit log has its place in the request. A kind is no secret."""
    places = {entry: f"{name}[{at}]" for name in PHRASE_FIELDS for at, entry in enumerate(getattr(fields, name))}
    return {kind: kind for kind in fields.blocked_kinds} | places


def _private_rules(fields: Decoding, others: Sequence[Rule], match_accents: bool) -> list[Rule]:
    """They always redact, under `forms`, whatever the request says of its other entries. No error quotes a value."""
    values = {f"private_values.{label}": each for label, each in fields.private_values.items()}
    if fields.private_except_tools and not values:
        raise bad_field("private_except_tools", "it names tools that still get private_values, and there are none")
    if values:
        _check_size(values, MOST_PHRASE_CHARACTERS, match_accents)
    for name, entries in values.items():
        _check_entries(name, entries, match_accents)
    tools = tuple(fields.private_except_tools)
    rules = [
        Rule(REQUEST, Blocklist.of(each, match="forms"), "redact", f"[{label}]", except_tools=tools, label=label)
        for label, each in fields.private_values.items()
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


def _check_size(given: Mapping[str, Sequence[str]], most: int, match_accents: bool) -> None:
    """Folding is slow for each character that it has not met, and can make eighteen characters of one."""
    text = "".join(entry for entries in given.values() for entry in entries)
    largest = max(given, key=lambda name: sum(map(len, given[name])))
    subject = "with the other phrases it has" if len(given) > 1 else "it has"
    if len(text) <= most and len(set(text)) > MOST_DIFFERENT_CHARACTERS:
        raise bad_field(largest, f"{subject} more than {MOST_DIFFERENT_CHARACTERS:,} different characters")
    if len(text) > most or len(fold(text, match_accents)) > most:
        raise bad_field(largest, f"{subject} more than {most:,} characters in all")


def _phrases(fields: Decoding, names: Sequence[str], match_accents: bool) -> list[str]:
    for name in names:
        _check_entries(name, getattr(fields, name), match_accents)
    return [entry for name in names for entry in getattr(fields, name)]


def _check_entries(name: str, entries: Sequence[str], match_accents: bool) -> None:
    for index, entry in enumerate(entries):
        try:
            parse_entry(entry, match_accents)
        except BlocklistError as error:
            raise bad_field(f"{name}[{index}]", str(error)) from None


def _protected(texts: list[str]) -> list[str]:
    for index, text in enumerate(texts):
        if all(len(words_of(start)) < WORDS_IN_A_ROW for start in (text[:200], text)):
            problem = f"it has fewer than {WORDS_IN_A_ROW} words, so nothing would be protected; use blocked_phrases"
            raise bad_field(f"protected_text[{index}]", problem)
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
        raise bad_field("replacement", f"{named} matches one of this request's own entries; choose another")
