"""`bridle check --scan`: tries rules on texts and chats of any size, through the guard that the server uses."""

import json
import re
import zlib
from collections.abc import Callable, Iterable, Iterator, Sequence
from dataclasses import replace
from io import StringIO, TextIOWrapper
from itertools import chain
from typing import NamedTuple

from decoding.guard.chats import chat_hits
from decoding.guard.texts import PIECE, Searches
from decoding.rules.policy import Policy
from decoding.rules.rule import Hit, Rule
from deployments.cli.errors import CommandError
from deployments.cli.files import opened

CONTEXT = 40
MOST_LINES_NAMED = 5
LONGEST_FIRST_LINE = 2**24
_BAD_BYTE = re.compile("[\udc80-\udcff]")
_CHAT = re.compile(r'\s*\{.*"messages"\s*:\s*\[')


class Found(NamedTuple):
    policy: int  # which of those that were given
    line: int
    message: int | None  # its place in the line's chat
    hit: Hit  # with its rule's own action
    context: str


class Scan:
    """Reads each file once, for one policy or for two. `complain` is told of whatever could not be read."""

    def __init__(
        self,
        policies: Sequence[Policy],
        tenant: str | None,
        match_accents: bool,
        encoding: str | None,
        complain: Callable[[str], object],
    ) -> None:
        """With no `tenant`, every tenant's rules are tried."""
        for_all = [replace(each, rules=tuple(rule._replace(tenants=()) for rule in each.rules)) for each in policies]
        self._policies, self._tenant = policies if tenant else for_all, tenant
        self._searches, self._encoding, self._complain = Searches(match_accents), encoding, complain
        self.has_read_plain_text = False

    def file(self, name: str) -> Iterator[Found]:
        try:
            with opened(name) as file:
                text = TextIOWrapper(file, self._encoding or "utf-8-sig", errors="surrogateescape")
                if (first := text.read(PIECE)).lstrip().startswith("{") and "\n" not in first.lstrip():
                    first += text.readline(LONGEST_FIRST_LINE)  # A chat's tools may come before its messages.
                if _CHAT.match(first):
                    lines = chain(StringIO(first + ("" if first.endswith("\n") else text.readline())), text)
                    yield from self._chats(name, self._checked(name, lines))
                else:
                    yield from self.text(self._checked(name, chain(_cut(first), iter(lambda: text.read(PIECE), ""))))
        except LookupError:
            raise CommandError(f"--scan-encoding is {self._encoding!r}, which is no encoding; try utf-16") from None
        except UnicodeError:
            self._complain(f"{name}: {self._not_text}")
        except (EOFError, OSError, zlib.error) as error:
            self._complain(f"{name}: it cannot be read ({getattr(error, 'strerror', None) or error})")

    def text(self, pieces: Iterable[str], line: int = 1) -> Iterator[Found]:
        """It is read as one reply's content that no rule ends, so that every hit in it is found."""
        self.has_read_plain_text = True
        readers = [_Reader(at, self._rules(at), self._searches, line) for at in range(len(self._policies))]
        for piece in chain(pieces, [None]):
            for reader in readers:
                yield from reader.read(piece)

    @property
    def _not_text(self) -> str:
        return f"it is not {self._encoding or 'UTF-8'} text; name its --scan-encoding, such as utf-16 or cp1252"

    def _rules(self, policy: int) -> list[Rule]:
        return self._policies[policy].rules_for(self._tenant)

    def _checked(self, name: str, pieces: Iterable[str]) -> Iterator[str]:
        line, bad = 1, dict[int, None]()
        for number, piece in enumerate(pieces):
            if not number and "\0" in piece:
                raise UnicodeError
            for found in _BAD_BYTE.finditer(piece) if len(bad) <= MOST_LINES_NAMED else ():
                bad[line + piece.count("\n", 0, found.start())] = None
            line += piece.count("\n")
            yield _BAD_BYTE.sub("\ufffd", piece)
        if bad:
            lines = ", ".join(map(str, list(bad)[:MOST_LINES_NAMED])) + " and more" * (len(bad) > MOST_LINES_NAMED)
            self._complain(f"{name}, line {lines}: {self._not_text}. All but those bytes was scanned")

    def _chats(self, name: str, lines: Iterable[str]) -> Iterator[Found]:
        others = 0
        for number, line in enumerate(lines, 1):
            try:
                chat = json.loads(line) if line.strip() else {"messages": []}
                found = [
                    Found(at, number, message, self._with_own_action(at, hit), _context(text, hit.source_at, hit))
                    for at, policy in enumerate(self._policies)
                    for message, hit, text in chat_hits(chat, policy, self._tenant, self._searches)
                ]
            except (ValueError, RecursionError):
                if (others := others + 1) <= MOST_LINES_NAMED:
                    form = '{"messages": [{"role": "user", "content": "Hello"}]}'
                    self._complain(f"{name}, line {number}: it is no chat such as {form}, and was read as plain text")
                found = list(self.text(_cut(line), number))
            yield from found

    def _with_own_action(self, policy: int, hit: Hit) -> Hit:
        """Only a model could tell whether `auto` would steer or redact."""
        return hit._replace(action=next(rule.action for rule in self._policies[policy].rules if rule.name == hit.rule))


class _Reader:
    """Keeps as much of a text as its unreported hits need, for their lines and their context."""

    def __init__(self, policy: int, rules: Sequence[Rule], searches: Searches, line: int) -> None:
        self._policy, self._actions = policy, {rule.name: rule.action for rule in rules}
        endless = [
            rule._replace(action="report" if rule.action == "report" else "redact", replaces="match") for rule in rules
        ]
        self._guard = searches.guard(endless, only_finds=True)
        self._kept, self._start, self._line, self._hits = "", 0, line, list[Hit]()

    def read(self, piece: str | None) -> Iterator[Found]:
        """Takes None at the end."""
        self._kept += piece or ""
        self._hits += (self._guard.finish() if piece is None else self._guard.feed(piece)).hits
        end = self._start + len(self._kept)
        while self._hits and (piece is None or self._hits[0].source_at + self._hits[0].source_length + CONTEXT <= end):
            hit = self._hits.pop(0)
            at, hit = hit.source_at - self._start, hit._replace(action=self._actions[hit.rule])
            yield Found(
                self._policy, self._line + self._kept.count("\n", 0, at), None, hit, _context(self._kept, at, hit)
            )
        needed = min([self._guard.state.source_length, *(hit.source_at for hit in self._hits)]) - CONTEXT
        dropped = max(needed - self._start, 0)
        self._line += self._kept.count("\n", 0, dropped)
        self._kept, self._start = self._kept[dropped:], self._start + dropped


def _cut(text: str) -> Iterator[str]:
    return (text[at : at + PIECE] for at in range(0, len(text), PIECE))


def _context(text: str, start: int, hit: Hit) -> str:
    end = start + hit.source_length
    shown = f"{text[max(start - CONTEXT, 0) : start]}«{text[start:end][: 5 * CONTEXT]}»{text[end : end + CONTEXT]}"
    return " ".join(shown.split())
