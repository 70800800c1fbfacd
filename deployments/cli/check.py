"""`bridle check`: shows a blocklist or a policy as the server would read it, or tries it on a text."""

import argparse
import json
import os
import sys
from collections import Counter
from contextlib import suppress
from dataclasses import replace
from itertools import groupby
from pathlib import Path
from typing import get_args

from tqdm import tqdm

from decoding.matching.patterns import SlowPatternError
from decoding.matching.search import ListSearch
from decoding.rules.blocklist import EMPTY_BLOCKLIST, Blocklist, Match
from decoding.rules.files.joining import whole_policy
from decoding.rules.files.options import ReadOptions
from decoding.rules.files.policy_file import read_policy
from decoding.rules.files.reader import ListFile, read_blocklist
from decoding.rules.policy import Policy
from decoding.rules.rule import Action, Rule
from deployments.cli.errors import CommandError
from deployments.cli.scan import pieces_of, scan


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("file", type=Path, nargs="?", metavar="FILE", help="a list as text, CSV, TSV, JSON or YAML")
    parser.add_argument("--policy", type=Path, metavar="FILE", help="a policy file")
    parser.add_argument("--json", action="store_true", help="print JSON; with --scan, a line of it for each hit")
    texts = parser.add_mutually_exclusive_group()
    texts.add_argument("--text", help="name the entries found in TEXT, and exit with 1 if there are any")
    texts.add_argument(
        "--scan", nargs="+", action="extend", metavar="TEXT_FILE", help="the same for files, or - for standard input"
    )
    parser.add_argument("--scan-encoding", metavar="ENCODING", help="of TEXT_FILE, if it is not UTF-8")
    parser.add_argument("--match", choices=get_args(Match), help="how FILE's phrases match (default: forms)")
    parser.add_argument("--on-block", choices=get_args(Action), help="the action of FILE's phrases (default: auto)")
    parser.add_argument("--column", help="the column or key that holds the phrases: its name, or its number from 1")
    parser.add_argument("--encoding", help="the file's encoding, if it is not UTF-8, UTF-16 or Windows-1252")
    parser.add_argument("--match-accents", action="store_true", help="tell letters apart by their accents")


def run(arguments: argparse.Namespace) -> int:
    listed, policy_file = _read(arguments)
    policy = _in_force(arguments, listed, policy_file)
    try:
        has_hits = _scan(arguments, policy) if arguments.scan else _show(arguments, listed, policy_file, policy)
    except SlowPatternError:
        raise CommandError("a pattern of the policy took too long on this text; make it simpler") from None
    # Last, where a long list does not scroll them away.
    for warning in (*listed.warnings, *policy_file.warnings, *_warnings_about_the_text(arguments, policy)):
        print(f"bridle check: warning: {warning}", file=sys.stderr)
    return int(has_hits)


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
        _print(_as_json(listed.blocklist, policy_file, policy.version, found))
    elif found is not None:
        _print("\n".join(f"found: {_visible(phrase)}" for phrase in found) or "no entry is in the text")
    else:
        if arguments.file:
            _print(_description(arguments.file, listed, _in_force(arguments, listed, Policy()).version))
        if arguments.policy:
            _print(_policy_description(arguments.policy, policy_file, policy.version))
    return bool(found)


def _scan(arguments: argparse.Namespace, policy: Policy) -> bool:
    totals = Counter({rule.name: 0 for rule in policy.rules if rule.blocklist})
    searches = [(rule, ListSearch(rule.blocklist, arguments.match_accents)) for rule in policy.rules]
    for name in arguments.scan:
        place = f"{name}, " if len(arguments.scan) > 1 else ""
        with pieces_of(name, arguments.scan_encoding) as pieces:
            for line, rule, entry in scan(pieces, searches):
                totals[rule.name] += 1
                hit = {"file": name, "line": line, "rule": rule.name, "action": rule.action, "entry": entry}
                described = f"{place}line {line}: {rule.name} ({rule.action}): {_visible(entry)}"
                with tqdm.external_write_mode():
                    _print(json.dumps(hit) if arguments.json else described)
    if not arguments.json:
        lines = [f"{name}: {_count(count, 'hit')}" for name, count in totals.items()]
        _print("\n".join([*lines, f"{_count(totals.total(), 'hit')} in all"]))
    return totals.total() > 0


def _warnings_about_the_text(arguments: argparse.Namespace, policy: Policy) -> list[str]:
    doubts = {
        "token ids are not looked for in the text, since that takes a model's tokenizer": any(
            rule.blocklist.token_ids for rule in policy.rules
        ),
        "`protect: system` is not tried on the text, since that takes a chat's system messages": any(
            rule.protects_system for rule in policy.rules
        ),
        "--text names a file, and only that name was searched; to search the file, use --scan": os.path.isfile(
            arguments.text or ""
        ),
    }
    return [doubt for doubt, holds in doubts.items() if holds and (arguments.scan or arguments.text is not None)]


def _entries(rule: Rule) -> tuple[str, ...]:
    return (*rule.blocklist.phrases, *rule.blocklist.kinds, *rule.blocklist.patterns)


def _rule_as_json(rule: Rule) -> dict[str, object]:
    keys = ("phrases", "token_ids", "match", "allowed", "kinds", "patterns")
    described = {key: value for key, value in rule._asdict().items() if key != "blocklist"}
    described["replacement"] = "" if rule.action in ("rewind", "mask") else rule.replacement
    return described | {key: getattr(rule.blocklist, key) for key in keys}


def _as_written(policy: Policy) -> list[Rule]:
    """Puts together each rule that was split into one for each large list."""
    rules = []
    for _, group in groupby(policy.rules, lambda rule: rule.name):
        parts = list(group)
        phrases = tuple(dict.fromkeys(phrase for part in parts for phrase in part.blocklist.phrases))
        token_ids = tuple(dict.fromkeys(token_id for part in parts for token_id in part.blocklist.token_ids))
        whole = replace(parts[0].blocklist, phrases=phrases, token_ids=token_ids, match=parts[-1].blocklist.match)
        rules.append(parts[0]._replace(blocklist=whole))
    return rules


def _policy_description(path: Path, policy: Policy, version: str) -> str:
    lines, rules = [], _as_written(policy)
    for rule in rules:
        is_shown = rule.replacement and (rule.hides or rule.action == "auto")
        blocklist, shown = rule.blocklist, f" with {rule.replacement!r}" if is_shown else ""
        lines.append(f"{rule.name}: {rule.action}{shown}, for {', '.join(rule.tenants) or 'everyone'}")
        lines += [f"  {_visible(phrase)}" for phrase in blocklist.phrases]
        labelled = {"token id": blocklist.token_ids, "kind": blocklist.kinds, "pattern": blocklist.patterns}
        labelled |= {"but not": blocklist.allowed, "protects": ("the system messages",) * rule.protects_system}
        lines += [f"  {label} {_visible(str(entry))}" for label, entries in labelled.items() for entry in entries]
    counts = f"{_count(len(rules), 'rule')} and {_count(len(policy.tenants), 'tenant')}"
    return "\n".join([*lines, f"{path}: {counts}, version {version}"])


def _as_json(blocklist: Blocklist, policy: Policy, version: str, found: list[str] | None) -> str:
    report = {"version": version, "phrases": blocklist.phrases, "token_ids": blocklist.token_ids}
    if policy.rules or policy.tenants:
        report |= {"tenants": sorted(policy.tenants), "rules": [_rule_as_json(rule) for rule in _as_written(policy)]}
    is_utf_8 = (sys.stdout.encoding or "").lower() == "utf-8"
    return json.dumps(report if found is None else report | {"found": found}, ensure_ascii=not is_utf_8)


def _description(path: Path, listed: ListFile, version: str) -> str:
    phrases, token_ids = listed.blocklist.phrases, listed.blocklist.token_ids
    lines = [f"  {_visible(phrase)}" for phrase in phrases] + [f"  token id {token_id}" for token_id in token_ids]
    counts = f"{_count(len(phrases), 'phrase')} and {_count(len(token_ids), 'token id')}"
    lines.append(f"{path}: {counts}, version {version}")
    lines.append(f"read as: {'; '.join(listed.notes)}")
    return "\n".join(lines)


def _count(number: int, noun: str) -> str:
    return f"{number:,} {noun}{'' if number == 1 else 's'}"


def _visible(phrase: str) -> str:
    """Invisible characters are spelled out, and control codes never reach the terminal."""
    return phrase if phrase.isprintable() else repr(phrase)


def _print(text: str) -> None:
    encoding = sys.stdout.encoding or "utf-8"
    with suppress(BrokenPipeError):  # as with `| head`; the warnings still matter
        print(text.encode(encoding, "backslashreplace").decode(encoding), flush=True)
