"""Applies the rules on `input` to a chat's messages, before the model reads them."""

from collections.abc import Sequence
from hashlib import blake2b
from threading import Lock

from cachetools import LRUCache

from decoding.guard.guard import Release
from decoding.guard.texts import Searches, guarded
from decoding.rules.instructions import SYSTEM_ROLES
from decoding.rules.policy import Policy
from decoding.rules.rule import DEFAULT_REPLACEMENT

CHARACTERS_REMEMBERED = 2**25


class InputCheck:
    """A chat sends its old messages again on each turn, so results are remembered by a hash of the text."""

    def __init__(self, searches: Searches) -> None:
        self._searches, self._lock = searches, Lock()
        self._results: LRUCache[object, Release | None] = LRUCache(CHARACTERS_REMEMBERED, _size)

    def __call__(
        self, policy: Policy, tenant: str | None, text: str, is_new: bool = True, tool: str | None = None
    ) -> Release:
        """`tool` says that the text is the arguments of an earlier call of that tool.

        A `stop` rule withholds all of an earlier turn's text, so that this turn neither ends too nor shows it.
        """
        key = policy.digest, tenant, tool, blake2b(text.encode(errors="surrogatepass"), digest_size=16).digest()
        with self._lock:
            is_known, result = key in self._results, self._results.get(key)
        if not is_known:
            rules = [rule for rule in policy.rules_for(tenant, parts=["input"]) if tool not in rule.except_tools]
            checked = guarded(self._searches.guard(rules, "input", in_json=tool is not None), text)
            result = checked if checked.hits or checked.is_stopped else None
            with self._lock:
                if _size(result) <= CHARACTERS_REMEMBERED:
                    self._results[key] = result
        if result is None or is_new or not result.is_stopped:
            return result or Release(text)
        hits = (hit._replace(action="redact", at=0, message="") for hit in result.hits if hit.action == "stop")
        return Release(DEFAULT_REPLACEMENT if tool is None else "{}", tuple(hits))


def first_new(roles: Sequence[str]) -> int:
    """Where this turn's input begins: at the last user message, or at the results of the last calls."""
    places = [at for at, role in enumerate(roles) if role not in SYSTEM_ROLES]
    if len(places) > 1 and roles[places[-1]] == "assistant":  # The client has begun the answer.
        places.pop()
    while len(places) > 1 and roles[places[-1]] == roles[places[-2]] == "tool":
        places.pop()
    return places[-1] if places else 0


def _size(result: Release | None) -> int:
    return 300 + (len(result.text) + 200 * len(result.hits) if result else 0)
