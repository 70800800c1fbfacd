"""`bridle check --scan`: tries rules on a text of any size, piece by piece, as the server tries them on a reply."""

import sys
from collections.abc import Iterable, Iterator, Sequence
from contextlib import contextmanager, nullcontext
from io import TextIOWrapper
from pathlib import Path
from typing import NamedTuple

from tqdm import tqdm

from decoding.matching.search import ListSearch
from decoding.matching.spans import Span, Status
from decoding.rules.policy import PolicyRule
from deployments.cli.errors import CommandError

PIECE = 1000
KEPT_BEFORE = 4000  # characters, since a match may begin in text that has been searched


class Found(NamedTuple):
    line: int
    rule: PolicyRule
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


def scan(pieces: Iterable[str], rules: Sequence[PolicyRule], match_accents: bool) -> Iterator[Found]:
    searches = [(rule, ListSearch(rule.blocklist, match_accents)) for rule in rules]
    text, since, line = "", 0, 1  # `line` is that of the text's first character

    def found(spans: Iterable[tuple[Span, PolicyRule]]) -> Iterator[Found]:
        last_end: dict[tuple[str, str | None], int] = {}
        for span, rule in sorted(spans, key=lambda each: each[0][:2]):
            if span.start >= last_end.get((rule.name, span.entry), 0):  # One match can be read in several ways.
                yield Found(line + text.count("\n", 0, span.start), rule, span.entry or "")
            last_end[rule.name, span.entry] = span.end

    def search() -> list[tuple[Span, PolicyRule]]:
        return [(span, rule) for rule, each in searches for span in each.scan(text, since)]

    for piece in pieces:
        text += piece
        spans = search()
        settled = min((span.start for span, _ in spans if span.status is not Status.CERTAIN), default=len(text))
        for span, _ in sorted(spans, key=lambda each: -each[0].start):
            if span.start < settled < span.end:
                settled = span.start
        yield from found(each for each in spans if each[0].status is Status.CERTAIN and each[0].end <= settled)
        since = max(since, settled)
        cut = max(since - KEPT_BEFORE, 0)
        text, since, line = text[cut:], since - cut, line + text.count("\n", 0, cut)
    yield from found(each for each in search() if each[0].is_match)
