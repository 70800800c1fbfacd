"""Judges from the name of a column or key what it holds."""

import re
from collections.abc import Callable, Sequence
from functools import lru_cache

_QUALIFIER = "(?:blocked|block|banned|ban|bad|forbidden|prohibited|restricted|denied|deny|stop|swear|curse|offensive)"
_NOUN = "(?:phrase|word|term|keyword)s?"
_ONLY_A_HEADER = f"{_QUALIFIER}?{_NOUN}(?:(?:or)?{_NOUN})?(?:list|toblock)?"
# These name a column of phrases, but are also what people write beside a phrase, as its category or its verdict.
_LABEL = "blocked|banned|profanity|profanities|match|(?:block|black|deny|ban)list"
# Beyond the plain headers, each of these is also a word that somebody might block.
_PHRASES = (
    f"{_ONLY_A_HEADER}|{_LABEL}|{_QUALIFIER}?(?:text|entry|entries|strings?|expressions?|match|patterns?)"
    "|lemma|wort|wörter|begriffe?|mots?|termes?|palabras?|palavras?|parola|frases?"
)
_KIND = "regexp?|exact|substring|prefix|suffix|wildcard|brand|company|competitor|rival|person|name|product|slur|swear"
_DETAIL = re.compile(
    r"(?:id|no|nr|number|index|row|rank|reason|note|comment|remark|description|owner|author|by|source|category"
    r"|categories|tag|type|kind|class|label|group|severity|score|weight|level|rating|priority|count|frequency|lang"
    r"|language|locale|date|time|timestamp|added|created|updated|modified|status|action|active|enabled|replacement"
    r"|version|title|license|url|meta|metadata|schema|exception|unnamed|at|on|last)s?"
)
_NUMBER = re.compile(r"[-+(]?[$€£]?[\d.,:/' \xa0-]*\d(?:[eE][-+]?\d+)?[ \xa0]?[%€)]?|(?i:true|false)")


@lru_cache(256)
def squeezed(name: str) -> str:
    """Normalises a name, so that `Bad words`, `bad_words` and `badWords (en)` are equal."""
    return re.sub(r"\(.*?\)|[\W_]", "", name.casefold()) if len(name) < 100 else name


def name_test(pattern: str) -> Callable[[str], bool]:
    """Returns a function that tells whether the pattern matches the whole of a squeezed name."""
    compiled = re.compile(pattern, re.DOTALL)
    return lambda name: compiled.fullmatch(squeezed(name)) is not None


is_only_a_header = name_test(_ONLY_A_HEADER)
names_phrases = name_test(_PHRASES)
is_often_a_label = name_test(_LABEL)
is_a_kind_of_entry = name_test(f"{_PHRASES}|(?:{_KIND})s?")
# `profanity`, `swear word` and `pattern` could each be a category in a row of data. A bare `word` seldom is.
could_be_a_category = name_test(f"{_LABEL}|(?:{_QUALIFIER}|text|string|expression|pattern).*")
names_allowed_words = name_test(".*?(?:allow|white|permit|except|exclu|ignore|safe|good).*")
_may_name_phrases = name_test("(?:name|value|item|token|ngram|brand|competitor|company)s?")
_names_a_state = name_test("active|enabled|added|created|updated|modified|on|no|last")
_names_a_score = name_test(
    "(?:log)?prob(?:ability)?|freq|p|n|pct|percent(?:age)?|ratio|share|total|hits|occurrences|confidence|bias|toxicity"
)


def names_a_detail(name: str) -> bool:
    """Tells whether the name is for data about an entry or the list, such as `Reason`, which is never blocked."""
    words = re.findall(r"[^\W\d_]+", re.sub("(?<=[a-z])(?=[A-Z])", " ", name).casefold())
    return name == "#" or (bool(words) and all(_DETAIL.fullmatch(word) for word in words))


def names_no_words(name: str) -> bool:
    return names_a_detail(name) or _names_a_score(name)


def is_a_known_name(name: str) -> bool:
    return _may_name_phrases(name) or names_phrases(name) or names_no_words(name)


def is_only_a_details_name(name: str) -> bool:
    """`Reason` is never a cell of data, but `active` may be."""
    return names_a_detail(name) and not _names_a_state(name)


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
    return others if is_alone_among_details and _may_name_phrases(names[others[0]]) else []


def column_number(column: str | None) -> int | None:
    return int(column) if column is not None and re.fullmatch(r"\d{1,9}", column.strip()) else None
