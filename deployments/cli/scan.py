"""`bridle check --scan`: tries rules on a text of any size, piece by piece, as the server tries them on a reply."""

import sys
from collections.abc import Iterable, Iterator, Sequence
from contextlib import contextmanager, nullcontext
from io import TextIOWrapper
from pathlib import Path
from typing import NamedTuple

from tqdm import tqdm

from decoding.guard.findings import Scanner
from decoding.guard.guard import Guard, Release
from decoding.matching.search import ListSearch
from decoding.rules.rule import Rule
from deployments.cli.errors import CommandError

PIECE = 1000


class Found(NamedTuple):
    line: int
    rule: Rule
    entry: str


@contextmanager
def pieces_of(name: str, encoding: str | None) -> Iterator[Iterable[str]]:
    """Shows its progress on a terminal."""
    size = None if name == "-" else Path(name).stat().st_size
    with nullcontext(sys.stdin.buffer) if name == "-" else Path(name).open("rb") as file:
        try:
            text = TextIOWrapper(file, encoding or "utf-8-sig")
        except LookupError:
            raise CommandError(f"--scan-encoding is {encoding!r}, which is no encoding; try utf-16 or cp1252") from None
        with tqdm(total=size, unit="B", unit_scale=True, disable=None, leave=False) as progress:

            def pieces() -> Iterator[str]:
                while piece := text.read(PIECE):
                    if "\0" in piece:
                        raise UnicodeError
                    progress.update(len(piece.encode(errors="replace")))
                    yield piece

            try:
                yield pieces()
            except UnicodeError:
                problem = f"it is not {encoding or 'UTF-8'} text; name its --scan-encoding, such as utf-16 or cp1252"
                raise CommandError(f"{name}: {problem}") from None


def scan(pieces: Iterable[str], searches: Sequence[tuple[Rule, ListSearch]]) -> Iterator[Found]:
    """Every rule only reports here, so that a `stop` rule does not end the scan and the guard's text is the file's."""
    by_name = {rule.name: rule for rule, _ in searches}
    guard = Guard(Scanner([(rule._replace(action="report"), search) for rule, search in searches]))

    def releases() -> Iterator[Release]:
        yield from map(guard.feed, pieces)
        yield guard.finish()

    line, start = 1, 0
    for text, hits, _ in releases():
        yield from (
            Found(line + text.count("\n", 0, hit.at - start), by_name[hit.rule], hit.entry or "") for hit in hits
        )
        line, start = line + text.count("\n"), start + len(text)
