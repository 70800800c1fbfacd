"""Turns a request's blocklist fields into its own rules."""

from collections.abc import Sequence

from decoding.blocklist import EMPTY_BLOCKLIST, Blocklist, BlocklistError, parse_entry
from decoding.matching.protected import WORDS_IN_A_ROW, words_of
from decoding.matching.search import ListSearch
from decoding.rules import DEFAULT_REPLACEMENT, REQUEST, Action, Rule
from deployments.messages import RequestRules
from deployments.tokenizer.errors import bad_field
from deployments.tokenizer.http.fields import MOST_PHRASES, MOST_PROTECTED_CHARACTERS, Decoding


def request_rules(fields: Decoding, system_messages: Sequence[str], match_accents: bool) -> RequestRules:
    phrases = _phrases(fields, ("blocked_phrases", "bad_words", "banned_strings"), match_accents)
    allowed = _phrases(fields, ("allowed_phrases",), match_accents)
    listed = Blocklist.of(
        phrases, fields.blocked_token_ids, match=fields.match, allowed=allowed, protected=_protected(fields)
    )
    if len(listed.phrases) > MOST_PHRASES:
        raise bad_field("blocked_phrases", f"with its other names it has more than {MOST_PHRASES:,} entries")
    kinds = Blocklist.of(match=fields.match, allowed=allowed, kinds=fields.blocked_kinds)
    kinds_action: Action = fields.on_block if fields.on_block in ("stop", "report") else "redact"
    own = [(each, action) for each, action in ((listed, fields.on_block), (kinds, kinds_action)) if each]
    if any(action == "redact" for _, action in own):
        _check_replacement(fields.replacement, [each for each, _ in own], match_accents)
    return RequestRules(
        tuple(Rule(REQUEST, each.digest, action, fields.replacement * (action == "redact")) for each, action in own),
        tuple(each for each, _ in own),
        system=Blocklist.of(protected=system_messages) if system_messages else EMPTY_BLOCKLIST,
        masks=fields.on_block == "mask",
    )


def _phrases(fields: Decoding, names: Sequence[str], match_accents: bool) -> list[str]:
    for name in names:
        for index, entry in enumerate(getattr(fields, name)):
            try:
                parse_entry(entry, match_accents)
            except BlocklistError as error:
                raise bad_field(f"{name}[{index}]", str(error)) from None
    return [entry for name in names for entry in getattr(fields, name)]


def _protected(fields: Decoding) -> list[str]:
    texts = [fields.protected_text] if isinstance(fields.protected_text, str) else fields.protected_text
    if sum(map(len, texts)) > MOST_PROTECTED_CHARACTERS:
        raise bad_field("protected_text", f"it has more than {MOST_PROTECTED_CHARACTERS:,} characters in all")
    for index, text in enumerate(texts):
        if len(words_of(text)) < WORDS_IN_A_ROW:
            problem = f"it has fewer than {WORDS_IN_A_ROW} words, so nothing would be protected; use blocked_phrases"
            raise bad_field(f"protected_text[{index}]", problem)
    return texts


def _check_replacement(replacement: str, lists: Sequence[Blocklist], match_accents: bool) -> None:
    if any(ListSearch.narrowed(each, replacement, match_accents).matches(replacement) for each in lists):
        named = f"the default, {DEFAULT_REPLACEMENT}," if replacement == DEFAULT_REPLACEMENT else "it"
        raise bad_field("replacement", f"{named} matches one of this request's own entries; choose another")
