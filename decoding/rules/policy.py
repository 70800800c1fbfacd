"""A policy is a set of rules. The operator has one, and so does each request."""

import hashlib
import json
from collections.abc import Collection, Iterable, Mapping
from dataclasses import dataclass, field, replace
from functools import cached_property
from itertools import groupby

from decoding.matching.spans import PART_NAMES, PartName
from decoding.rules.blocklist import EMPTY_BLOCKLIST, Blocklist, version_of
from decoding.rules.rule import OPERATOR, REPLY_PARTS, Action, Rule


@dataclass(frozen=True)
class Policy:
    rules: tuple[Rule, ...] = ()
    tenants: frozenset[str] = frozenset()
    warnings: tuple[str, ...] = field(default=(), compare=False)  # about the file that it was read from
    keys: Mapping[str, list[str]] = field(default_factory=dict, compare=False)  # each tenant's, as their SHA-256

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

    def as_written(self) -> list[Rule]:
        """Puts together each rule that was split into one for each large list."""
        rules = []
        for _, group in groupby(self.rules, lambda rule: rule.name):
            first, *others = group
            lists = [rule.blocklist for rule in (first, *others)]
            phrases = tuple(dict.fromkeys(phrase for each in lists for phrase in each.phrases))
            token_ids = tuple(dict.fromkeys(token_id for each in lists for token_id in each.token_ids))
            whole = replace(first.blocklist, phrases=phrases, token_ids=token_ids, match=lists[-1].match)
            rules.append(first._replace(blocklist=whole))
        return rules

    def knows(self, tenant: str | None) -> bool:
        return tenant is None or tenant in self.tenants

    def rules_for(
        self, tenant: str | None, system: Blocklist = EMPTY_BLOCKLIST, parts: Collection[PartName] = REPLY_PARTS
    ) -> list[Rule]:
        """The rules that hold in these parts of one request. `system` has its system messages as protected text."""
        return [
            rule._replace(blocklist=each, tenants=(), protects_system=False)
            for rule in self.of_tenant(tenant)
            if any(part in parts for part in rule.parts)
            for each in (
                rule.blocklist,
                *([_on_terms_of(rule.blocklist, system)] if rule.protects_system and system else ()),
            )
            if each
        ]

    def in_every_part(self) -> list[Rule]:
        """A request's own rules, for a text that comes with them. They hold whichever part that is."""
        return [rule._replace(parts=PART_NAMES) for rule in self.rules]

    def of_tenant(self, tenant: str | None) -> list[Rule]:
        return [rule for rule in self.rules if not rule.tenants or tenant in rule.tenants]


def _on_terms_of(own: Blocklist, system: Blocklist) -> Blocklist:
    return system.with_terms(match=own.match, allowed=own.allowed, allowed_patterns=own.allowed_patterns)


EMPTY_POLICY = Policy.of()
