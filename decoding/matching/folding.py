"""The form in which phrases and text are compared, and where a word ends in it."""

import re
import unicodedata
from functools import lru_cache

# Written without spaces between words, or, like Korean, with particles glued on.
_EDGELESS_SCRIPT = re.compile("CJK|IDEOGRAPHIC|HIRAGANA|KATAKANA|HANGUL|THAI |LAO |KHMER|MYANMAR")
_ACCENT = re.compile("[\u0300-\u036f\u0591-\u05c7\u0640\u064b-\u065f\u0670\u20d0-\u20ff]")
_STROKED_LETTERS = str.maketrans("ıłøđ", "ilod")
_PERSIAN_LETTERS = str.maketrans("كيى", "کیی")  # Arabic keyboards type the same words with other letters.
_PLAIN_PUNCTUATION = str.maketrans("‘’ʼ“”-\u2010\u2011_", "'''\"\"    ")
_BLANK_LETTERS = "\u115f\u1160\u17b4\u17b5\u3164\uffa0"
_SPACES = re.compile("  +")
# All but ASCII's letters, digits and marks, and a lone space or hyphen between two of those.
_MAY_CHANGE_LENGTH = re.compile(r"[^!-,.-^`-~](?:[^!-,.-^`-~]+|(?<![ \n_-]))")
_MOST_CACHED_CHARACTERS = 65_536

# Two neighbours are in one word when their traits share a bit.
WORD, SYLLABLE = 1, 2


class _FoldedCharacters(dict[int, str]):
    """A table for `str.translate` that fills as characters are met."""

    def __init__(self, match_accents: bool) -> None:
        self._match_accents = match_accents

    def __missing__(self, code: int) -> str:
        if len(self) >= _MOST_CACHED_CHARACTERS:
            self.clear()
        self[code] = folded = self._fold(chr(code))
        return folded

    def _fold(self, character: str) -> str:
        if character.isspace():
            return " "
        if _is_invisible(character):
            return ""
        # Other symbols stay whole, or "Acme™" would become the new word "acmetm".
        if is_letter_or_digit(character) or "！" <= character <= "～":
            character = unicodedata.normalize("NFKD", unicodedata.normalize("NFKD", character).casefold())
            character = character.translate(_PERSIAN_LETTERS)
            if not self._match_accents:
                character = _ACCENT.sub("", character).translate(_STROKED_LETTERS)
        return character.translate(_PLAIN_PUNCTUATION)


_TABLES = {match_accents: _FoldedCharacters(match_accents) for match_accents in (False, True)}


def fold(text: str, match_accents: bool = False) -> str:
    """Without case, accents or invisible characters, and with each run of spaces and hyphens as one space."""
    return _SPACES.sub(" ", text.translate(_TABLES[match_accents]))


def origins(text: str, match_accents: bool = False) -> list[int]:
    """For each character of the text's fold, the place in the text that it came from."""
    table, places, done = _TABLES[match_accents], list[int](), 0
    for run in _MAY_CHANGE_LENGTH.finditer(text):
        places += range(done, run.start())
        after_space, done = False, run.end()
        for at, character in enumerate(run[0], run.start()):
            for folded in table[ord(character)]:
                if folded != " " or not after_space:
                    places.append(at)
                after_space = folded == " "
    return [*places, *range(done, len(text))]


def join_folded(before: str, after: str) -> str:
    """The fold of two texts together, from the fold of each."""
    return before + (after.removeprefix(" ") if before.endswith(" ") else after)


@lru_cache(_MOST_CACHED_CHARACTERS)
def traits_before(character: str) -> int:
    return WORD * _is_in_word(character) | SYLLABLE * character.isalpha()


@lru_cache(_MOST_CACHED_CHARACTERS)
def traits_after(character: str) -> int:
    finishes_a_syllable = unicodedata.category(character)[0] == "M" or "\u1161" <= character <= "\u11ff"
    return WORD * _is_in_word(character) | SYLLABLE * finishes_a_syllable


def is_word_edge(folded: str, at: int) -> bool:
    return at in (0, len(folded)) or not traits_before(folded[at - 1]) & traits_after(folded[at])


def is_letter_or_digit(character: str) -> bool:
    return unicodedata.category(character).startswith(("L", "M", "Nd"))


def _is_in_word(character: str) -> bool:
    return is_letter_or_digit(character) and not _EDGELESS_SCRIPT.search(unicodedata.name(character, ""))


def _is_invisible(character: str) -> bool:
    is_selector = "VARIATION SELECTOR" in unicodedata.name(character, "")
    return is_selector or character in _BLANK_LETTERS or unicodedata.category(character) in ("Cf", "Cc")
