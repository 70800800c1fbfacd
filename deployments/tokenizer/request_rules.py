"""Checks the size of a request's rule fields, and turns them into its own rules."""

from collections.abc import Mapping, Sequence

from decoding.matching.folding import fold
from decoding.rules.policy import Policy
from decoding.rules.request import PHRASE_FIELDS, FieldError, RuleFields, rules_of
from deployments.tokenizer.errors import bad_field
from deployments.tokenizer.http.fields import (
    MOST_DIFFERENT_CHARACTERS,
    MOST_PHRASE_CHARACTERS,
    MOST_PHRASES,
    MOST_PROTECTED_CHARACTERS,
)


def request_rules(fields: RuleFields, match_accents: bool, token_ids: Sequence[int] = ()) -> Policy:
    entries = {name: getattr(fields, name) for name in (*PHRASE_FIELDS, "allowed_phrases")}
    if len({entry for name in PHRASE_FIELDS for entry in entries[name]}) > MOST_PHRASES:
        raise bad_field("blocked_phrases", f"with its other names it has more than {MOST_PHRASES:,} entries")
    _check_size(entries, MOST_PHRASE_CHARACTERS, match_accents)
    _check_size({"protected_text": fields.protected_texts}, MOST_PROTECTED_CHARACTERS, match_accents)
    if values := {f"private_values.{label}": each for label, each in fields.private_values.items()}:
        _check_size(values, MOST_PHRASE_CHARACTERS, match_accents)
    try:
        return rules_of(fields, match_accents, token_ids)
    except FieldError as error:
        raise bad_field(error.place, error.problem) from None


def places_of(fields: RuleFields) -> dict[str, str]:
    """An entry may be a customer's name, so the audit log has its place in the request. A kind is no secret."""
    places = {entry: f"{name}[{at}]" for name in PHRASE_FIELDS for at, entry in enumerate(getattr(fields, name))}
    return {kind: kind for kind in fields.blocked_kinds} | places


def _check_size(given: Mapping[str, Sequence[str]], most: int, match_accents: bool) -> None:
    """Folding is slow for each character that it has not met, and can make eighteen characters of one."""
    text = "".join(entry for entries in given.values() for entry in entries)
    largest = max(given, key=lambda name: sum(map(len, given[name])))
    subject = "with the other phrases it has" if len(given) > 1 else "it has"
    if len(text) <= most and len(set(text)) > MOST_DIFFERENT_CHARACTERS:
        raise bad_field(largest, f"{subject} more than {MOST_DIFFERENT_CHARACTERS:,} different characters")
    if len(text) > most or len(fold(text, match_accents)) > most:
        raise bad_field(largest, f"{subject} more than {most:,} characters in all")
