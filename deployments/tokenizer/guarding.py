"""Guards text that no sampler wrote, for `/check` and the proxy, and accounts for its hits."""

import asyncio
from collections.abc import Callable
from typing import Any, NamedTuple

from decoding.guard.guard import Guard
from decoding.guard.private_values import with_edited_values
from decoding.matching.spans import PART_NAMES, PartName
from decoding.rules.blocklist import EMPTY_BLOCKLIST, Blocklist
from decoding.rules.request import RuleFields
from decoding.rules.rule import Hit, Rule
from deployments.audit.hits import Origin
from deployments.policy.text_policy import TextPolicy
from deployments.tokenizer.auditor import Auditor
from deployments.tokenizer.errors import ApiError
from deployments.tokenizer.relay import Observer
from deployments.tokenizer.request_rules import places_of, request_rules


class Checkers(NamedTuple):
    """What a process's requests share."""

    rules: TextPolicy
    auditor: Auditor
    observer: Observer


class GuardedRequest:
    """One request's rules and hits. Making it compiles the request's own lists, which can be slow."""

    def __init__(
        self,
        checkers: Checkers,
        fields: RuleFields,
        tenant: str | None,
        request_id: str,
        system: Blocklist = EMPTY_BLOCKLIST,
    ) -> None:
        self._shared, self._auditor, self._observer = checkers
        self.tenant, self._request_id, self._system = tenant, request_id, system
        self.reply_id: str | None = None
        self.hits: list[dict[str, Any]] = []
        self._own = request_rules(fields, self._shared.settings.match_accents).in_every_part()
        self._places = places_of(fields)
        self._unwritten: list[tuple[Hit, Callable[[], str]]] = []
        self._adopt()
        for rule in self.rules:
            self._shared.searches[rule.blocklist]

    def current_rules(self) -> list[Rule]:
        """The same list until the policy changes, which it may do in the middle of a reply."""
        if self.policy is not self._shared.policy:
            self._adopt()
        return self.rules

    def guard(
        self, part: PartName, tool: str = "", in_json: bool = False, lead: str = "", is_a_copy: bool = False
    ) -> Guard:
        """A copy may be of any part of the reply, so the rules of every part hold for it."""
        rules = self.current_rules()
        if is_a_copy:
            rules = [rule._replace(parts=(part,)) for rule in rules if rule.parts != ("input",)]
        return self._shared.searches.guard(rules, part, tool, in_json, lead=lead)

    def is_clean(self, text: str) -> bool:
        """Whether no rule would hide any of it, in any part of a reply."""
        rules = (rule for rule in self.rules if rule.action != "report" and rule.parts != ("input",))
        return not any(self._shared.searches[rule.blocklist].matches(text) for rule in rules)

    def note(self, hit: Hit, shown: Callable[[], str], **place: int) -> None:
        """`shown` gives the text that holds the hit, once the request has ended."""
        self.hits.append(place | hit.as_json())
        if not hit.is_repeated:
            self._observer.hit(hit, self.tenant)
        if self._auditor.waits:
            self._unwritten.append((hit, shown))
        else:
            self._auditor.log.write(self._origin, hit)

    async def close(self) -> None:
        if hits := [(hit, shown()) for hit, shown in self._unwritten]:
            await asyncio.shield(asyncio.to_thread(self._auditor.write_in_context, self._origin, hits, self.rules))

    @property
    def _origin(self) -> Origin:
        return Origin(self._request_id, self.reply_id, self.tenant, self.policy.version, self._places)

    def _adopt(self) -> None:
        if not (policy := self._shared.policy).knows(self.tenant):
            raise ApiError(401, "the policy no longer has this key's tenant", code="invalid_api_key")
        rules = policy.rules_for(self.tenant, self._system, PART_NAMES)
        self.policy, self.rules = policy, rules + with_edited_values(self._own, rules, self._shared.searches)
