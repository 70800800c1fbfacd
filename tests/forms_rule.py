"""When a text holds a phrase under `match: forms`: the definition, written to be read and not to be fast."""

import re
from functools import lru_cache
from typing import NamedTuple

from confusable_homoglyphs.confusables import confusables_data

from tests import rule

HYPHENS, MARKUP = set("-\u2010\u2011\u2013_"), set("*~`")
TAG = re.compile("</?(b|i|u|s|em|strong|span|mark|code|sub|sup|wbr)>")


class Letter(NamedTuple):
    folded: str  # empty for the end of the text
    gap: str  # the marks and spaces before it
    begins_a_word: bool
    character: str = ""


@lru_cache
def letters(text):
    found, gap, before = [], "", " "
    for character in text:
        mark = "-" if character in HYPHENS else "*" if character in MARKUP else None
        for folded in mark or rule.fold_character(character):
            if not rule.is_letter_or_digit(folded):
                gap += folded
                continue
            last = found[-1].folded if found else " "
            changes = (before.islower() and character.isupper()) or last.isdecimal() != folded.isdecimal()
            found.append(Letter(folded, gap, bool(gap) or changes or rule.is_word_edge(last + folded, 1), character))
            gap, before = "", character
    return [*found, Letter("", gap, True)]


def may_split(own, gap):
    """Hyphens and markup split an entry anywhere, its own marks where it has them, and a space where a word ends."""
    takes_a_space = set(own.gap) & {" ", "-", *gap} if own.gap else own.begins_a_word
    return set(gap) <= {"-", "*", *own.gap, *" " * bool(takes_a_space)}


def ends_a_sentence(own, own_before, letter, before):
    """A full stop and a space between a word in lower case and a capital, unless the entry has just that."""
    is_a_break = re.search("[.!?].* ", letter.gap) and before.character.islower() and letter.character.isupper()
    return is_a_break and not before.gap and (" " not in own.gap or own_before.gap)


def is_another_word(entry, own, run):
    """Without its marks, a contraction in lower case, or up to three initials that the text has in lower case."""
    marks = {mark for letter in own[1:] for mark in letter.gap if mark not in " -*"}
    is_lower = "".join(letter.character for letter in run).islower()
    return "'" in marks if entry.islower() else marks and len(own) <= 3 and is_lower


def has_form(entry, text):
    entry = rule.without_ellipsis(entry)
    open_start, open_end = rule.fold(entry).strip()[0] == "*", rule.fold(entry).strip()[-1] == "*"
    *own, end = letters(entry)
    if not own:
        return False
    first_marks, last_marks = own[0].gap.lstrip(" -")[open_start:], end.gap.rstrip(" -")[: -1 if open_end else None]
    stem, given = "".join(letter.folded for letter in own), letters(text)
    plurals = ["s", "es"][: 1 + stem.endswith(("s", "x", "z", "ch", "sh"))] if len(stem) >= 4 and not last_marks else []
    for start in range(len(given)):
        for spelling in (stem, *(stem + plural for plural in plurals)):
            run = given[start : start + len(spelling)]
            if "".join(letter.folded for letter in run) != spelling:
                continue
            after, gaps = given[start + len(spelling)], [letter.gap for letter in run[1 : len(stem)]]
            is_spaced = len(stem) >= 3 and all(gap and set(gap) <= set(" .-*") for gap in gaps)
            next_letter = given[start + len(stem)]
            is_in_an_address = run[0].gap.endswith(tuple("#@/.")) or (next_letter.folded and next_letter.gap == ".")
            if (
                (is_spaced or all(map(may_split, own[1:], gaps)))
                and (is_in_an_address or any(gaps) or not is_another_word(entry, own, run[: len(stem)]))
                and not any(map(ends_a_sentence, own[2:], own[1:], run[2:], run[1:]))
                and not any(letter.gap for letter in run[len(stem) :])
                and run[0].gap.endswith(first_marks)
                and after.gap.startswith(last_marks)
                and (open_start or run[0].begins_a_word)
                and (open_end or after.begins_a_word or (len(stem) >= 6 and run[0].gap.endswith(("#", "@"))))
            ):
                return True
    return False


def without_lookalikes(text):
    def as_ascii(character):
        twins = [twin["c"] for twin in confusables_data.get(character, ())]
        latin = [twin for twin in twins if len(twin) == 1 and twin.isascii() and twin.isalpha()]
        return latin[0] if latin and character.isalpha() and not character.isascii() else character

    return "".join(map(as_ascii, text))


def is_blocked(text, entries):
    readings = {text, rule.unescaped(text), *map(without_lookalikes, (text, rule.unescaped(TAG.sub("", text))))}
    return any(rule.is_blocked(each, [entry]) or has_form(entry, each) for entry in entries for each in readings)
