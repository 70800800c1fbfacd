"""Judges from the name of a column or key what it holds."""

import re
from collections.abc import Sequence
from functools import lru_cache

_QUALIFIER = "(?:blocked|block|banned|ban|bad|forbidden|prohibited|restricted|denied|deny|stop|swear|curse|offensive)"
_NOUN = "(?:phrase|word|term|keyword)s?"
_ONLY_A_HEADER = re.compile(f"{_QUALIFIER}?{_NOUN}(?:(?:or)?{_NOUN})?(?:list|toblock)?")
# These names can head the phrases, but each is also a word that somebody might block.
_PHRASES = re.compile(
    f"{_QUALIFIER}?(?:text|entry|entries|strings?|expressions?|match|patterns?)|(?:block|black|deny|ban)list"
    "|blocked|banned|profanity|profanities|lemma|wort|wörter|begriffe?|mots?|termes?|palabras?|palavras?|parola|frases?"
)
# These name a column of phrases, but are also what people write beside a phrase, as its category or its verdict.
_LABEL = re.compile("blocked|banned|profanity|profanities|match|(?:block|black|deny|ban)list")
_KIND_OF_ENTRY = re.compile(
    "(?:regexp?|exact|substring|prefix|suffix|wildcard|brand|company|competitor|rival|person|name|product|slur|swear)s?"
)
_STATE = re.compile("active|enabled|added|created|updated|modified|on|no|last")
_MAYBE_PHRASES = re.compile("(?:name|value|item|token|ngram|brand|competitor|company)s?")
_DETAIL = re.compile(
    r"(?:id|no|nr|number|index|row|rank|reason|note|comment|remark|description|owner|author|by|source|category"
    r"|categories|tag|type|kind|class|label|group|severity|score|weight|level|rating|priority|count|frequency|lang"
    r"|language|locale|date|time|timestamp|added|created|updated|modified|status|action|active|enabled|replacement"
    r"|version|title|license|url|meta|metadata|schema|exception|unnamed|at|on|last)s?"
)
_SCORE = re.compile(
    "(?:log)?prob(?:ability)?|freq|p|n|pct|percent(?:age)?|ratio|share|total|hits|occurrences|confidence|bias|toxicity"
)
_ALLOWED = re.compile("allow|white|permit|except|exclu|ignore|safe|good")
_NUMBER = re.compile(r"[-+(]?[$€£]?[\d.,:/' \xa0-]*\d(?:[eE][-+]?\d+)?[ \xa0]?[%€)]?|(?i:true|false)")


@lru_cache(256)
def squeezed(name: str) -> str:
    """Normalises a name, so that `Bad words`, `bad_words` and `badWords (en)` are equal."""
    return re.sub(r"\(.*?\)|[\W_]", "", name.casefold()) if len(name) < 100 else name


def is_only_a_header(name: str) -> bool:
    return _ONLY_A_HEADER.fullmatch(squeezed(name)) is not None


def names_phrases(name: str) -> bool:
    return is_only_a_header(name) or _PHRASES.fullmatch(squeezed(name)) is not None


def names_a_detail(name: str) -> bool:
    """Tells whether the name is for data about an entry or the list, such as `Reason`, which is never blocked."""
    words = re.findall(r"[^\W\d_]+", re.sub("(?<=[a-z])(?=[A-Z])", " ", name).casefold())
    return name == "#" or (bool(words) and all(_DETAIL.fullmatch(word) for word in words))


def names_a_score(name: str) -> bool:
    return _SCORE.fullmatch(squeezed(name)) is not None


def is_a_known_name(name: str) -> bool:
    is_maybe_phrases = _MAYBE_PHRASES.fullmatch(squeezed(name)) is not None
    return is_maybe_phrases or names_phrases(name) or names_a_detail(name) or names_a_score(name)


def is_often_a_label(name: str) -> bool:
    return _LABEL.fullmatch(squeezed(name)) is not None


def could_be_a_category(name: str) -> bool:
    """`profanity`, `swear word` and `pattern` could each be a category in a row of data. A bare `word` seldom is."""
    return (
        is_often_a_label(name) or re.match(f"{_QUALIFIER}|text|string|expression|pattern", squeezed(name)) is not None
    )


def is_a_kind_of_entry(cell: str) -> bool:
    return names_phrases(cell) or _KIND_OF_ENTRY.fullmatch(squeezed(cell)) is not None


def is_only_a_details_name(name: str) -> bool:
    """`Reason` is never a cell of data, but `active` may be."""
    return names_a_detail(name) and _STATE.fullmatch(squeezed(name)) is None


def names_allowed_words(name: str) -> bool:
    return _ALLOWED.search(squeezed(name)) is not None


def is_number(cell: str) -> bool:
    """Dates, `true` and `false` count as numbers, because callers only ask whether a column holds words."""
    return len(cell) < 40 and _NUMBER.fullmatch(cell) is not None


def phrase_columns(names: Sequence[str], wanted: str | None) -> list[int]:
    """Returns the columns that `--column` names or, without it, those whose names say that they hold phrases."""
    if wanted is not None:
        exact = [at for at, name in enumerate(names) if name.casefold() == wanted.strip().casefold()]
        return exact or [at for at, name in enumerate(names) if squeezed(name) == squeezed(wanted) != ""]
    if named := [at for at, name in enumerate(names) if names_phrases(name)]:
        return named
    others = [at for at, name in enumerate(names) if name and not names_a_detail(name)]
    is_alone_among_details = len(others) == 1 and sum(map(bool, names)) > 1
    return others if is_alone_among_details and _MAYBE_PHRASES.fullmatch(squeezed(names[others[0]])) else []


def column_number(column: str | None) -> int | None:
    return int(column) if column is not None and re.fullmatch(r"\d{1,9}", column.strip()) else None
