"""Joins the lists that were read into rules, in the same way for the server and for `bridle check`."""

from collections.abc import Sequence

from decoding.rules.blocklist import Blocklist, Match
from decoding.rules.policy import Policy
from decoding.rules.rule import DEFAULT_REPLACEMENT, OPERATOR, Action, Rule

LARGE_LIST = 10_000
"""In phrases. Each list costs a search at every step, so smaller ones are merged."""


def joined(lists: Sequence[Blocklist], match: Match, allowed: tuple[str, ...] = ()) -> list[Blocklist]:
    """The lists of one rule. A large one stays apart, so that a change to the others does not compile it again."""
    small = [each for each in lists if len(each.phrases) < LARGE_LIST]
    merged = Blocklist.of(
        (phrase for each in small for phrase in each.phrases),
        (token_id for each in small for token_id in each.token_ids),
        match=match,
        allowed=allowed,
        patterns=(pattern for each in small for pattern in each.patterns),
        kinds=(kind for each in small for kind in each.kinds),
    )
    apart = [each.with_terms(match=match, allowed=allowed) for each in lists if len(each.phrases) >= LARGE_LIST]
    return [merged, *apart] if merged or not apart else apart


def whole_policy(lists: Sequence[Blocklist], match: Match, action: Action, file: Policy) -> Policy:
    """The list files and `user_config` form the rule `operator`, which comes before those of the policy file."""
    listed = (Rule(OPERATOR, each, action, default_replacement(action)) for each in joined(lists, match))
    return Policy((*listed, *file.rules), file.tenants, keys=file.keys)


def default_replacement(action: Action) -> str:
    return "" if action in ("stop", "report") else DEFAULT_REPLACEMENT
