"""`bridle check`: shows a blocklist or a policy as the server would read it, or tries it on a text."""

import argparse
import json
import os
import sys
from collections import Counter
from collections.abc import Iterable
from pathlib import Path
from typing import get_args

from decoding.matching.patterns import SlowPatternError
from decoding.matching.search import ListSearch
from decoding.rules.blocklist import EMPTY_BLOCKLIST, Blocklist, Match
from decoding.rules.description import described
from decoding.rules.files.joining import whole_policy
from decoding.rules.files.options import ReadOptions
from decoding.rules.files.policy_fields import json_schema
from decoding.rules.files.policy_file import read_policy
from decoding.rules.files.reader import ListFile, read_blocklist
from decoding.rules.policy import Policy
from decoding.rules.rule import Action, Rule
from deployments.cli.errors import CommandError
from deployments.cli.files import files_in
from deployments.cli.printing import counted, show, visible, warn
from deployments.cli.scan import Found, Scan

SIGNS = {"": "", "new": "+ ", "gone": "- "}


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("file", type=Path, nargs="?", metavar="FILE", help="a list as text, CSV, TSV, JSON or YAML")
    parser.add_argument("--policy", type=Path, metavar="FILE", help="a policy file")
    parser.add_argument("--json", action="store_true", help="print JSON; with --scan, a line of it for each hit")
    texts = parser.add_mutually_exclusive_group()
    texts.add_argument("--text", help="name the entries found in TEXT, and exit with 1 if there are any")
    texts.add_argument(
        "--scan", nargs="+", action="extend", metavar="TEXT_FILE", help="the same for texts, chats, folders or -"
    )
    texts.add_argument("--schema", action="store_true", help="print the JSON Schema of a policy file")
    parser.add_argument("--tenant", metavar="NAME", help="scan with this tenant's rules, and not with every rule")
    parser.add_argument("--show", action="store_true", help="print each hit of a scan in its context")
    parser.add_argument("--against", type=Path, metavar="OLD_POLICY", help="print only the hits that differ from its")
    parser.add_argument("--scan-encoding", metavar="ENCODING", help="of TEXT_FILE, if it is not UTF-8")
    parser.add_argument("--match", choices=get_args(Match), help="how FILE's phrases match (default: forms)")
    parser.add_argument("--on-block", choices=get_args(Action), help="the action of FILE's phrases (default: auto)")
    parser.add_argument("--column", help="the column or key that holds the phrases: its name, or its number from 1")
    parser.add_argument("--encoding", help="the file's encoding, if it is not UTF-8, UTF-16 or Windows-1252")
    parser.add_argument("--match-accents", action="store_true", help="tell letters apart by their accents")


def run(arguments: argparse.Namespace) -> int:
    if arguments.schema:
        show(json.dumps(json_schema(), indent=2))
        return 0
    if not arguments.scan and (arguments.tenant or arguments.show or arguments.against):
        raise CommandError("--tenant, --show and --against are for --scan")
    listed, policy_file = _read(arguments)
    policy = _in_force(arguments, listed, policy_file)
    try:
        status = _scan(arguments, policy, listed) if arguments.scan else _show(arguments, listed, policy_file, policy)
    except SlowPatternError:
        raise CommandError("a pattern of the policy took too long on this text; make it simpler") from None
    # Last, where a long list does not scroll them away.
    doubts = () if arguments.text is None else _warnings_about_the_text(arguments, policy, is_plain=True)
    for warning in (*listed.warnings, *policy_file.warnings, *doubts):
        print(f"bridle check: warning: {warning}", file=sys.stderr)
    return int(status)


def _read(arguments: argparse.Namespace) -> tuple[ListFile, Policy]:
    if arguments.file is None and arguments.policy is None:
        if len(arguments.scan or ()) != 2:
            raise CommandError("give a list FILE before the options, or --policy FILE")
        arguments.file = Path(arguments.scan.pop())  # This is `--scan TEXT_FILE FILE`.
    if arguments.file is None and (arguments.column or arguments.encoding or arguments.match or arguments.on_block):
        raise CommandError(
            "--column, --encoding, --match and --on-block are for a list FILE, which goes before the options; "
            "a policy has keys for them"
        )
    options = ReadOptions(arguments.column, arguments.encoding, arguments.match_accents)
    listed = read_blocklist(arguments.file, options) if arguments.file else ListFile(EMPTY_BLOCKLIST, ())
    return listed, read_policy(arguments.policy, arguments.match_accents) if arguments.policy else Policy()


def _in_force(arguments: argparse.Namespace, listed: ListFile, policy_file: Policy) -> Policy:
    return whole_policy([listed.blocklist], arguments.match or "forms", arguments.on_block or "auto", policy_file)


def _show(arguments: argparse.Namespace, listed: ListFile, policy_file: Policy, policy: Policy) -> bool:
    found = None
    if arguments.text is not None:
        searches = (ListSearch(rule.blocklist, arguments.match_accents) for rule in policy.rules)
        entries = {span.entry for search in searches for span in search.matches(arguments.text)}
        found = list(dict.fromkeys(entry for rule in policy.rules for entry in _entries(rule) if entry in entries))
    if arguments.json:
        show(_as_json(listed.blocklist, policy_file, policy.version, found))
    elif found is not None:
        show("\n".join(f"found: {visible(phrase)}" for phrase in found) or "no entry is in the text")
    else:
        if arguments.file:
            show(_description(arguments.file, listed, _in_force(arguments, listed, Policy()).version))
        if arguments.policy:
            show(_policy_description(arguments.policy, policy_file, policy.version))
    return bool(found)


def _scan(arguments: argparse.Namespace, policy: Policy, listed: ListFile) -> int:
    """Returns the exit status, which is 2 if any part of a file could not be read."""
    policies, problems = [policy], list[str]()
    if arguments.against:
        policies.append(_in_force(arguments, listed, read_policy(arguments.against, arguments.match_accents)))
    if not policy.knows(arguments.tenant):
        known = ", ".join(sorted(policy.tenants)) or "none"
        raise CommandError(f"--tenant is {arguments.tenant!r}, and the policy's tenants are: {known}")
    scan = Scan(policies, arguments.tenant, arguments.match_accents, arguments.scan_encoding, problems.append)
    if not (names := files_in(arguments.scan)):
        raise CommandError("--scan names only empty folders")
    rules = policy.of_tenant(arguments.tenant) if arguments.tenant else policy.rules
    totals = Counter({(rule.name, ""): 0 for rule in rules if rule.blocklist and not arguments.against})
    for name in names:
        for found in _differences(scan.file(name)) if arguments.against else scan.file(name):
            change = ("new", "gone")[found.policy] if arguments.against else ""
            totals[found.hit.rule, change] += 1
            show(_line_for(found, name, change, arguments, names != arguments.scan[:1]))
    if not arguments.json and (totals.total() or not problems):
        lines = [f"{rule}: {counted(count, 'hit')} {change}".rstrip() for (rule, change), count in totals.items()]
        show("\n".join([*lines, f"{counted(totals.total(), 'difference' if arguments.against else 'hit')} in all"]))
    for problem in problems:
        warn("check", problem)
    for doubt in _warnings_about_the_text(arguments, policy, scan.has_read_plain_text and not problems):
        warn("check", f"warning: {doubt}")
    return 2 if problems else int(totals.total() > 0)


def _differences(found: Iterable[Found]) -> list[Found]:
    """A hit that both policies have cancels out."""
    alone: dict[object, Found] = {}
    for each in found:
        hit = each.hit
        key = each.line, each.message, hit.part, hit.source_at, hit.source_length, hit.rule, hit.action, hit.entry
        if alone.setdefault(key, each).policy != each.policy:
            del alone[key]
    return sorted(alone.values(), key=lambda each: (each.line, each.message or 0, each.hit.source_at, -each.policy))


def _line_for(found: Found, name: str, change: str, arguments: argparse.Namespace, names_file: bool) -> str:
    hit, is_chat = found.hit, found.message is not None
    if arguments.json:
        facts = {"file": name, "line": found.line, "rule": hit.rule, "action": hit.action, "entry": hit.entry or ""}
        facts |= {"message": found.message, "part": hit.part} if is_chat else {}
        facts |= {"change": change} if change else {}
        return json.dumps(facts | ({"context": found.context} if arguments.show else {}))
    place = (
        f"{visible(name)}, " * names_file + f"line {found.line}" + f", message {found.message}, {hit.part}" * is_chat
    )
    line = f"{SIGNS[change]}{place}: {hit.rule} ({hit.action}): {visible(hit.entry or 'protected text')}"
    return f"{line}\n    {visible(found.context)}" if arguments.show else line


def _warnings_about_the_text(arguments: argparse.Namespace, policy: Policy, is_plain: bool) -> list[str]:
    doubts = {
        "token ids are not looked for in the text, since that takes a model's tokenizer": any(
            rule.blocklist.token_ids for rule in policy.rules
        ),
        "`protect: system` is not tried on the text, since that takes a chat's system messages": is_plain
        and any(rule.protects_system for rule in policy.rules),
        "plain text is read as a reply's content, so rules for other `parts` are tried only on chats": is_plain
        and bool(arguments.scan)
        and any("content" not in rule.parts for rule in policy.rules),
        "--text names a file, and only that name was searched; to search the file, use --scan": os.path.isfile(
            arguments.text or ""
        ),
    }
    return [doubt for doubt, holds in doubts.items() if holds]


def _entries(rule: Rule) -> tuple[str, ...]:
    return (*rule.blocklist.phrases, *rule.blocklist.kinds, *rule.blocklist.patterns)


def _policy_description(path: Path, policy: Policy, version: str) -> str:
    lines, rules = [], policy.as_written()
    for rule in rules:
        is_shown = rule.replacement and (rule.hides or rule.action == "auto")
        blocklist, shown = rule.blocklist, f" with {rule.replacement!r}" if is_shown else ""
        lines.append(f"{rule.name}: {rule.action}{shown}, for {', '.join(rule.tenants) or 'everyone'}")
        lines += [f"  {visible(phrase)}" for phrase in blocklist.phrases]
        labelled = {"token id": blocklist.token_ids, "kind": blocklist.kinds, "pattern": blocklist.patterns}
        labelled |= {"but not": blocklist.allowed, "but not the pattern": blocklist.allowed_patterns}
        labelled |= {"protects": ("the system messages",) * rule.protects_system}
        facts, usual = described(rule), described(Rule("", EMPTY_BLOCKLIST))
        terms = ("except_tools", "replaces", "keep_last", "match_case", "group")
        lines += [f"  parts: {', '.join(rule.parts)}"] * (set(rule.parts) != set(usual["parts"]))
        lines += [f"  {key}: {json.dumps(facts[key])}" for key in terms if facts[key] != usual[key]]
        lines += [f"  {label} {visible(str(entry))}" for label, entries in labelled.items() for entry in entries]
    counts = f"{counted(len(rules), 'rule')} and {counted(len(policy.tenants), 'tenant')}"
    return "\n".join([*lines, f"{path}: {counts}, version {version}"])


def _as_json(blocklist: Blocklist, policy: Policy, version: str, found: list[str] | None) -> str:
    report = {"version": version, "phrases": blocklist.phrases, "token_ids": blocklist.token_ids}
    if policy.rules or policy.tenants:
        report |= {"tenants": sorted(policy.tenants), "rules": [described(rule) for rule in policy.as_written()]}
    is_utf_8 = (sys.stdout.encoding or "").lower() == "utf-8"
    return json.dumps(report if found is None else report | {"found": found}, ensure_ascii=not is_utf_8)


def _description(path: Path, listed: ListFile, version: str) -> str:
    phrases, token_ids = listed.blocklist.phrases, listed.blocklist.token_ids
    lines = [f"  {visible(phrase)}" for phrase in phrases] + [f"  token id {token_id}" for token_id in token_ids]
    counts = f"{counted(len(phrases), 'phrase')} and {counted(len(token_ids), 'token id')}"
    lines.append(f"{path}: {counts}, version {version}")
    lines.append(f"read as: {'; '.join(listed.notes)}")
    return "\n".join(lines)
