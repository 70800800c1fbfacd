"""`bridle check`: shows a blocklist as the server would read it."""

import argparse
import json
import sys
from contextlib import suppress
from pathlib import Path

from decoding.blocklist import Blocklist, parse_entry
from decoding.lists.options import ReadOptions
from decoding.lists.reader import ListFile, read_blocklist
from decoding.matching.folding import fold
from decoding.matching.phrases import occurs_in


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("file", type=Path, metavar="FILE", help="a list as text, CSV, TSV, JSON or YAML")
    parser.add_argument("--json", action="store_true", help="print the version, phrases and token ids as JSON")
    parser.add_argument("--text", help="name the entries found in TEXT, and exit with 1 if there are any")
    parser.add_argument("--column", help="the column or key that holds the phrases: its name, or its number from 1")
    parser.add_argument("--encoding", help="the file's encoding, if it is not UTF-8, UTF-16 or Windows-1252")
    parser.add_argument("--match-accents", action="store_true", help="tell letters apart by their accents")


def run(arguments: argparse.Namespace) -> int:
    options = ReadOptions(arguments.column, arguments.encoding, arguments.match_accents)
    listed = read_blocklist(arguments.file, options)
    blocklist = listed.blocklist
    found = None if arguments.text is None else _found_in(arguments.text, blocklist, options.match_accents)
    if arguments.json:
        _print(_as_json(blocklist, found))
    elif found is None:
        _print(_description(arguments.file, listed))
    else:
        _print("\n".join(f"found: {_visible(phrase)}" for phrase in found) or "no entry is in the text")
    warnings = listed.warnings
    if found is not None and blocklist.token_ids:
        warnings += ("token ids are not looked for in the text, since that takes a model's tokenizer",)
    # Last, where a long list does not scroll them away.
    for warning in warnings:
        print(f"bridle check: warning: {warning}", file=sys.stderr)
    return 1 if found else 0


def _found_in(text: str, blocklist: Blocklist, match_accents: bool) -> list[str]:
    folded = fold(text, match_accents)
    return [phrase for phrase in blocklist.phrases if occurs_in(parse_entry(phrase, match_accents), folded)]


def _as_json(blocklist: Blocklist, found: list[str] | None) -> str:
    report = {"version": blocklist.version, "phrases": blocklist.phrases, "token_ids": blocklist.token_ids}
    is_utf_8 = (sys.stdout.encoding or "").lower() == "utf-8"
    return json.dumps(report if found is None else report | {"found": found}, ensure_ascii=not is_utf_8)


def _description(path: Path, listed: ListFile) -> str:
    phrases, token_ids = listed.blocklist.phrases, listed.blocklist.token_ids
    lines = [f"  {_visible(phrase)}" for phrase in phrases] + [f"  token id {token_id}" for token_id in token_ids]
    counts = f"{_count(len(phrases), 'phrase')} and {_count(len(token_ids), 'token id')}"
    lines.append(f"{path}: {counts}, version {listed.blocklist.version}")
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
