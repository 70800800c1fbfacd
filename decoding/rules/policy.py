"""A policy is a set of rules. The operator has one, and so does each request."""

import hashlib
import json
from collections.abc import Iterable
from dataclasses import dataclass, field
from functools import cached_property

from decoding.rules.blocklist import EMPTY_BLOCKLIST, Blocklist, version_of
from decoding.rules.rule import OPERATOR, Action, Rule


@dataclass(frozen=True)
class Policy:
    rules: tuple[Rule, ...] = ()
    tenants: frozenset[str] = frozenset()
    warnings: tuple[str, ...] = field(default=(), compare=False)  # about the file that it was read from

    @classmethod
    def of(
        cls,
        listed: Blocklist = EMPTY_BLOCKLIST,
        rules: Iterable[Rule] = (),
        tenants: Iterable[str] = (),
        action: Action = "auto",
    ) -> "Policy":
        """The operator's policy. The entries of the list files, `listed`, form its first rule, with `action`."""
        return cls((Rule(OPERATOR, listed, action), *rules), frozenset(tenants))

    @cached_property
    def digest(self) -> str:
        """A lone list with the default action has that list's digest, which `bridle check` shows."""
        if [(rule.name, rule.action) for rule in self.rules] == [(OPERATOR, "auto")] and not self.tenants:
            return self.rules[0].blocklist.digest
        facts = [sorted(self.tenants), *([rule.name, rule.blocklist.digest, *rule[2:]] for rule in self.rules)]
        return hashlib.sha256(json.dumps(facts).encode()).hexdigest()

    @property
    def version(self) -> str:
        return version_of(self.digest)

    @cached_property
    def lists(self) -> dict[str, Blocklist]:
        """By digest."""
        return {rule.blocklist.digest: rule.blocklist for rule in self.rules if rule.blocklist}

    def knows(self, tenant: str | None) -> bool:
        return tenant is None or tenant in self.tenants

    def rules_for(self, tenant: str | None, system: Blocklist = EMPTY_BLOCKLIST) -> list[Rule]:
        """The rules that hold for one request. `system` has its chat's system messages as protected text."""
        return [
            Rule(rule.name, each, rule.action, rule.replacement)
            for rule in self.rules
            if not rule.tenants or tenant in rule.tenants
            for each in (rule.blocklist, system if rule.protects_system else EMPTY_BLOCKLIST)
            if each
        ]


EMPTY_POLICY = Policy.of()
