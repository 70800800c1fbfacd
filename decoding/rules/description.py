"""A rule as JSON, for `bridle check` and the audit trail."""

from typing import Any

from decoding.rules.rule import Rule

ENTRY_KEYS = ("phrases", "token_ids", "kinds", "patterns", "allowed", "allowed_patterns")


def described(rule: Rule, most_listed: int | None = None) -> dict[str, Any]:
    facts = rule._asdict() | {
        key: getattr(rule.blocklist, key) for key in (*ENTRY_KEYS, "match", "match_case", "group")
    }
    del facts["blocklist"], facts["label"], facts["message"]
    if rule.action in ("rewind", "mask"):
        facts["replacement"] = ""
    for key in ENTRY_KEYS:
        if most_listed is not None and len(facts[key]) > most_listed:
            facts[key] = {"count": len(facts[key]), "digest": rule.blocklist.digest}
    return {key: list(value) if isinstance(value, tuple) else value for key, value in facts.items()}
