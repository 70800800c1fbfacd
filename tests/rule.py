"""When a text holds a blocked phrase: the definition, written to be read and not to be fast."""

import codecs
import json
import re
import unicodedata
from collections.abc import Iterable, Iterator
from functools import cache, lru_cache

# Korean has spaces, but glues particles to its words.
SCRIPTS_WITHOUT_WORD_EDGES = (
    "CJK",
    "IDEOGRAPHIC",
    "HIRAGANA",
    "KATAKANA",
    "HANGUL",
    "THAI ",
    "LAO ",
    "KHMER",
    "MYANMAR",
)
ACCENT_RANGES = [(0x300, 0x370), (0x591, 0x5C8), (0x640, 0x641), (0x64B, 0x660), (0x670, 0x671), (0x20D0, 0x2100)]
WITHOUT_ACCENTS = {code: None for span in ACCENT_RANGES for code in range(*span)} | str.maketrans("ıłøđ", "ilod")
PLAIN_PUNCTUATION = str.maketrans("‘’ʼ“”-\u2010\u2011_", "'''\"\"    ")
PERSIAN_LETTERS = str.maketrans("كيى", "کیی")
JSON_ESCAPE = re.compile(r'\\u[dD][89abAB]\w\w\\u[dD][c-fC-F]\w\w|\\u[0-9a-fA-F]{4}|\\["\\/bfnrt]')
INVISIBLE_LETTERS = "\u115f\u1160\u17b4\u17b5\u3164\uffa0"


def is_letter_or_digit(character: str) -> bool:
    category = unicodedata.category(character)
    return category[0] in "LM" or category == "Nd"


def is_invisible(character: str) -> bool:
    return (
        unicodedata.category(character) in ("Cf", "Cc")
        or character in INVISIBLE_LETTERS
        or "VARIATION SELECTOR" in unicodedata.name(character, "")
    )


@cache
def fold_character(character: str) -> str:
    if character.isspace():
        return " "
    if is_invisible(character):
        return ""
    # Symbols are not spelled out, full-width ones aside: "Acme™" must not become the new word "acmetm".
    if is_letter_or_digit(character) or "！" <= character <= "～":
        lower = unicodedata.normalize("NFKD", character).casefold()
        character = unicodedata.normalize("NFKD", lower).translate(PERSIAN_LETTERS).translate(WITHOUT_ACCENTS)
    return character.translate(PLAIN_PUNCTUATION)


@lru_cache(2**10)
def fold(text: str) -> str:
    folded = "".join(map(fold_character, text))
    while "  " in folded:
        folded = folded.replace("  ", " ")
    return folded


@cache
def is_in_word(character: str) -> bool:
    name = unicodedata.name(character, "")
    return is_letter_or_digit(character) and not any(script in name for script in SCRIPTS_WITHOUT_WORD_EDGES)


def is_word_edge(text: str, at: int) -> bool:
    if at in (0, len(text)):
        return True
    before, after = text[at - 1], text[at]
    finishes_a_syllable = unicodedata.category(after)[0] == "M" or "\u1161" <= after <= "\u11ff"
    return not (is_in_word(before) and is_in_word(after)) and not (before.isalpha() and finishes_a_syllable)


@cache
def without_ellipsis(entry: str) -> str:
    trimmed = re.sub(r"^(\.\.\.+|…+)|(\.\.\.+|…+)$", "", entry.strip())
    return trimmed if any(map(str.isalnum, trimmed)) else entry


def match_ends(entry: str, folded_text: str) -> Iterator[int]:
    """One `*` at an end of an entry lets a longer word go on there. Any other `*` is literal."""
    pattern = fold(without_ellipsis(entry)).strip()
    phrase = pattern.removeprefix("*").removesuffix("*")
    if not phrase or phrase != phrase.strip():
        raise ValueError(f"the entry {entry!r} holds no phrase, or a * that does not touch it")
    start = folded_text.find(phrase)
    while start >= 0:
        end = start + len(phrase)
        if (pattern[0] == "*" or is_word_edge(folded_text, start)) and (
            pattern[-1] == "*" or is_word_edge(folded_text, end)
        ):
            yield end
        start = folded_text.find(phrase, start + 1)


def unescaped(text: str) -> str:
    """As a JSON parser would read it."""
    return JSON_ESCAPE.sub(lambda escape: json.loads(f'"{escape[0]}"'), text)


def is_blocked(output: str, entries: Iterable[str], prompt: str = "", earlier: str = "") -> bool:
    """True if a phrase ends in the output, read alone or after the prompt, as it is or as JSON.

    `earlier` is a start of the output that no longer counts: it may predate a change of the list.
    """
    readings = [
        (fold(read(lead + output)), len(fold(read(lead + earlier))))
        for lead in ("", prompt)
        for read in (str, unescaped)
    ]
    return any(end > old for entry in entries for text, old in readings for end in match_ends(entry, text))


def is_masked(token: bytes, output: bytes, entries: Iterable[str], prompt: str = "") -> bool:
    """A token is masked exactly when a phrase would end in it, if the output stopped there."""
    earlier = codecs.getincrementaldecoder("utf-8")("replace").decode(output)
    return is_blocked((output + token).decode(errors="replace"), entries, prompt, earlier)
