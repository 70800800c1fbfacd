"""What the kinds find, what they take by mistake, how much they hold back and how fast they read.

With --presidio, Presidio's pattern recognisers are measured too. They run in another environment, which imports this
file, so Bridle is imported only where it is used.
"""

import argparse
import json
import re
import subprocess
import sys
import time
from collections import Counter
from collections.abc import Callable, Iterable, Iterator
from importlib import import_module
from pathlib import Path
from typing import TYPE_CHECKING

if TYPE_CHECKING:
    from decoding.guard.guard import Guard

Found = list[tuple[str, int, int]]
Find = Callable[[list[str]], list[Found]]

RECOGNISERS = {"email": "Email", "phone": "Phone", "card": "CreditCard", "us_ssn": "UsSsn", "iban": "Iban"}
LEAST_SCORE = 0.4
"""Presidio gives this to a phone number with no context word. Only its weakest patterns for SSNs score less."""
SOURCE_FILES = {".py", ".js", ".ts", ".c", ".h", ".cpp", ".rs", ".go", ".java"}
TOKEN = re.compile(r" ?[^\W\d]{1,6}|\s+|.", re.DOTALL)
"""Cuts text about as a tokenizer does that has one digit to a token."""


def new_guard() -> "Guard":
    from typing import get_args

    from decoding.guard.guard import Guard
    from decoding.guard.scanner import Scanner
    from decoding.matching.search import ListSearch
    from decoding.rules.blocklist import Blocklist, Kind
    from decoding.rules.rule import Rule

    kinds = Blocklist.of(kinds=get_args(Kind))
    return Guard(Scanner([(Rule("kinds", kinds, "redact"), ListSearch(kinds, match_accents=False))]))


def bridle(texts: list[str]) -> list[Found]:
    from typing import get_args

    from decoding.matching.search import ListSearch
    from decoding.rules.blocklist import Blocklist, Kind

    search = ListSearch(Blocklist.of(kinds=get_args(Kind)), match_accents=False)
    return [[(span.entry or "", span.start, span.end) for span in search.matches(text)] for text in texts]


def presidio(texts: list[str]) -> list[Found]:
    """Each recogniser with its defaults. Presidio's context words need a spaCy model, and only raise scores."""
    recognisers, domains = import_module("presidio_analyzer.predefined_recognizers"), import_module("tldextract")
    # Its check of an address would otherwise download a list of top-level domains.
    vars(domains)["extract"] = domains.TLDExtract(suffix_list_urls=(), cache_dir=None)
    made = {kind: getattr(recognisers, f"{name}Recognizer")() for kind, name in RECOGNISERS.items()}
    return [
        [
            (kind, result.start, result.end)
            for kind, each in made.items()
            for result in each.analyze(text, each.supported_entities, None)
            if result.score >= LEAST_SCORE
        ]
        for text in texts
    ]


def run_by(python: Path) -> Find:
    def find(texts: list[str]) -> list[Found]:
        command = [str(python), "-m", "benchmarks.kinds", "--as-presidio"]
        done = subprocess.run(command, input=json.dumps(texts), text=True, stdout=subprocess.PIPE, check=True)
        return [[(kind, start, end) for kind, start, end in found] for found in json.loads(done.stdout)]

    return find


def recall(path: Path, find: Find) -> str:
    """A value counts as found only if matches of its kind cover all its letters and digits."""
    cases = [json.loads(line) for line in path.read_text("utf-8").splitlines()]
    found, wanted, false = Counter[str](), Counter[str](), 0
    for case, hits in zip(cases, find([case["text"] for case in cases]), strict=True):
        spans = [span for span in case["spans"] if span["kind"] in (*RECOGNISERS, "secret")]
        for span in spans:
            hidden = {at for kind, start, end in hits if kind == span["kind"] for at in range(start, end)}
            wanted[span["kind"]] += 1
            found[span["kind"]] += all(
                at in hidden for at in range(span["start"], span["end"]) if case["text"][at].isalnum()
            )
        false += sum(not any(start < span["end"] and span["start"] < end for span in spans) for _, start, end in hits)
    return ", ".join([*(f"{kind} {found[kind]}/{count}" for kind, count in sorted(wanted.items())), f"{false} false"])


def sources(folder: Path, skipped: Iterable[str]) -> Iterator[tuple[Path, str]]:
    for path in sorted(folder.rglob("*")):
        if path.suffix in SOURCE_FILES and path.is_file() and set(skipped).isdisjoint(path.relative_to(folder).parts):
            yield path, path.read_text("utf-8", errors="replace")


def hits_in_code(files: list[tuple[Path, str]], find: Find, shows: bool) -> str:
    """Code holds real addresses and phone numbers too, so read the hits to tell which are false."""
    counts = Counter[str]()
    for (path, text), hits in zip(files, find([text for _, text in files]), strict=True):
        for kind, start, end in hits:
            counts[kind] += 1
            if shows:
                print(f"    {kind} {path.name}: {text[max(start - 40, 0) : start]!r} «{text[start:end][:80]!r}»")
    lines = sum(text.count("\n") for _, text in files)
    return f"{counts.total():,} hits in {lines:,} lines: {dict(sorted(counts.items()))}"


def streaming(text: str) -> str:
    guard, held, began = new_guard(), [], time.process_time()
    for token in TOKEN.findall(text[:50_000]):
        guard.feed(token)
        held.append(len(guard.state.held))
    each = (time.process_time() - began) / len(held)
    guard, began = new_guard(), time.process_time()
    for at in range(0, len(text), 2**16):
        guard.feed(text[at : at + 2**16])
    speed = len(text) / 1e6 / (time.process_time() - began)
    return (
        f"holds back {sum(held) / len(held):.1f} characters on average, and {sorted(held)[len(held) * 99 // 100]} at "
        f"the 99th percentile; {each * 1e6:.0f} µs a token; {speed:.1f} MB/s in pieces of 64 KB"
    )


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--labelled", type=Path, nargs="+", default=[], help="JSON lines of `text` and `spans`")
    parser.add_argument("--code", type=Path, nargs="+", default=[], help="folders of source files")
    parser.add_argument("--skip", nargs="+", default=[], help="names of folders and files to leave out of --code")
    parser.add_argument("--stream", type=Path, nargs="+", default=[], help="text files to stream through a guard")
    parser.add_argument("--presidio", type=Path, help="the Python of an environment that has presidio-analyzer")
    parser.add_argument("--show", action="store_true", help="print each hit in code")
    parser.add_argument("--as-presidio", action="store_true", help=argparse.SUPPRESS)
    arguments = parser.parse_args()
    if arguments.as_presidio:
        json.dump(presidio(json.load(sys.stdin)), sys.stdout)
        return
    tools = {"Bridle": bridle, **({"Presidio": run_by(arguments.presidio)} if arguments.presidio else {})}
    for path in arguments.labelled:
        for name, find in tools.items():
            print(f"{path.name}, {name}: {recall(path, find)}")
    for folder in arguments.code:
        if not (files := list(sources(folder, arguments.skip))):
            parser.error(f"{folder} holds no source files")
        for name, find in tools.items():
            print(f"{folder.name}, {name}: {hits_in_code(files, find, arguments.show)}")
    for path in arguments.stream:
        print(f"{path.name}: {streaming(path.read_text('utf-8'))}")


if __name__ == "__main__":
    main()
