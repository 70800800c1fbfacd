"""The operator's rules, from list files and from the policy file, and which of them hold for a request."""

import hashlib
import json
from collections.abc import Iterable, Mapping
from dataclasses import dataclass
from typing import NamedTuple

from decoding.rules.blocklist import EMPTY_BLOCKLIST, Blocklist, version_of
from decoding.rules.rule import OPERATOR, Action, Rule


class PolicyRule(NamedTuple):
    name: str
    blocklist: Blocklist
    action: Action = "rewind"
    replacement: str = ""  # or the message of a `stop`
    tenants: tuple[str, ...] = ()  # none means everyone
    protects_system: bool = False


@dataclass(frozen=True)
class Policy:
    rules: tuple[PolicyRule, ...]
    tenants: frozenset[str]
    lists: Mapping[str, Blocklist]  # by digest
    digest: str

    @classmethod
    def of(
        cls, listed: Blocklist = EMPTY_BLOCKLIST, rules: Iterable[PolicyRule] = (), tenants: Iterable[str] = ()
    ) -> "Policy":
        """`listed` has the entries of the list files. With nothing else, the policy has that list's version."""
        rules, tenants, digest = tuple(rules), frozenset(tenants), listed.digest
        if rules or tenants:
            facts = [digest, sorted(tenants), *([rule.name, rule.blocklist.digest, *rule[2:]] for rule in rules)]
            digest = hashlib.sha256(json.dumps(facts).encode()).hexdigest()
        rules = (PolicyRule(OPERATOR, listed), *rules)
        return cls(rules, tenants, {rule.blocklist.digest: rule.blocklist for rule in rules if rule.blocklist}, digest)

    @property
    def version(self) -> str:
        return version_of(self.digest)

    def knows(self, tenant: str | None) -> bool:
        return tenant is None or tenant in self.tenants

    def rules_for(self, tenant: str | None, system: Blocklist = EMPTY_BLOCKLIST, masks: bool = False) -> list[Rule]:
        """`system` protects the chat's system messages. `masks` is for a request that wants no rewinds."""
        return [
            Rule(rule.name, each.digest, "mask" if masks and _can_mask(rule) else rule.action, rule.replacement)
            for rule in self.rules
            if not rule.tenants or tenant in rule.tenants
            for each in (rule.blocklist, system if rule.protects_system else EMPTY_BLOCKLIST)
            if each
        ]


EMPTY_POLICY = Policy.of()


def _can_mask(rule: PolicyRule) -> bool:
    return rule.action == "rewind" and not (rule.blocklist.patterns or rule.blocklist.kinds)
