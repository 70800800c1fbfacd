"""A request's rules read what the operator's have left, so a private value must also be known in that form."""

from collections.abc import Sequence

from decoding.guard.texts import Searches, guarded
from decoding.rules.blocklist import LONGEST_PHRASE, Blocklist
from decoding.rules.rule import REPLY_PARTS, Rule

LONGEST_VALUE = LONGEST_PHRASE // 3  # Folding makes at most three characters of an ordinary one.


def with_edited_values(own: Sequence[Rule], operator: Sequence[Rule], searches: Searches) -> list[Rule]:
    """Where the operator redacts `Chase`, the value `Chase Miller` gains the entry `[redacted] Miller`.

    The entries come from the request's values alone, so they say nothing of any text that the operator hides.
    """
    editing = [
        rule._replace(parts=REPLY_PARTS, replaces="match") for rule in operator if rule.action not in ("report", "stop")
    ]

    def edited(values: Sequence[str]) -> list[str]:
        spellings = dict.fromkeys(each for value in values for each in (value, value.title(), value.upper()))
        # Most values hold no match, which one search shows.
        together = "\n;\n".join(spellings)
        rules = [rule for rule in editing if searches[rule.blocklist].matches(together)]
        groups = [[rule] for rule in rules] + [rules] * (len(rules) > 1)  # In some parts, only one may apply.
        texts = (guarded(searches.guard(group), each).text for group in groups for each in spellings)
        needless = {*spellings, *(rule.replacement for rule in rules)}
        entries = (each[:LONGEST_VALUE].strip("* ") for each in texts if each not in needless)
        return [each for each in entries if any(map(str.isalnum, each))]

    return [
        rule._replace(blocklist=Blocklist.of([*rule.blocklist.phrases, *more], match="forms"))
        if rule.label and (more := edited(rule.blocklist.phrases))
        else rule
        for rule in own
    ]
