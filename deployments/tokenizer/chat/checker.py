"""Tries a client's schemas before any replica compiles them.

That happens in a child process, since a small schema can keep llguidance busy for minutes or overflow its stack.
"""

import json
import subprocess
import sys
import weakref
from collections.abc import Sequence
from contextlib import suppress
from hashlib import sha256
from threading import Lock
from typing import Any

from cachetools import LRUCache

from deployments.tokenizer.chat import checker_process
from deployments.tokenizer.chat.lark import Ladder
from deployments.tokenizer.errors import bad_field

VERDICTS_KEPT = 1024
MOST_SECONDS, SECONDS_PER_LADDER, SECONDS_PER_CHARACTER = 0.15, 0.002, 5e-6  # of processor time
TOO_COSTLY = (
    f"it is too costly: compiling it needs more than {MOST_SECONDS} s or "
    f"{checker_process.MOST_BYTES // 2**20} MiB, or its references go too deep; make it simpler"
)


class Checker:
    def __init__(self) -> None:
        self._lock = Lock()
        self._process: subprocess.Popen[bytes] | None = None
        self._verdicts: LRUCache[bytes, list[Any]] = LRUCache(VERDICTS_KEPT)

    def check(self, ladders: Sequence[Ladder]) -> None:
        """Raises `ApiError` for the first that has no step which llguidance can follow."""
        for ladder, (_, problem) in zip(ladders, self.climb(ladders), strict=True):
            if problem:
                raise bad_field(ladder.place, problem)

    def check_whole(self, place: str, source: str) -> None:
        """For a grammar whose ladders have been climbed, so that its cost only grows with its length."""
        ((_, problem),) = self.climb([Ladder(place, (source,))], MOST_SECONDS + SECONDS_PER_CHARACTER * len(source))
        if problem:
            raise bad_field(place, problem)

    def climb(self, ladders: Sequence[Ladder], seconds: float = 0) -> list[tuple[int, str]]:
        """For each, its first step that llguidance can follow, or else what is wrong with its last."""
        if not ladders:
            return []
        seconds = seconds or MOST_SECONDS + min(SECONDS_PER_LADDER * len(ladders), MOST_SECONDS)
        question = json.dumps([seconds, [ladder.steps for ladder in ladders]]).encode() + b"\n"
        key = sha256(question).digest()
        with self._lock:
            if verdicts := self._verdicts.get(key) or self._ask(question):
                self._verdicts[key] = verdicts  # A time-out is not kept, since a busy moment can cause one.
        if not verdicts:
            places = {ladder.place for ladder in ladders}
            raise bad_field(ladders[0].place if len(places) == 1 else ladders[0].place.partition("[")[0], TOO_COSTLY)
        return [(step, problem) for step, problem in verdicts]

    def close(self) -> None:
        if self._process:
            self._end()
            self._process = None

    def _ask(self, question: bytes) -> list[Any] | None:
        if self._process is None or self._process.poll() is not None:
            self.close()
            command = [sys.executable, "-P", checker_process.__file__]
            self._process = subprocess.Popen(command, stdin=subprocess.PIPE, stdout=subprocess.PIPE)
            self._end = weakref.finalize(self, _end, self._process)
        assert self._process.stdin and self._process.stdout  # noqa: PT018
        self._process.stdin.write(question)
        self._process.stdin.flush()
        verdict: list[Any] | None = json.loads(self._process.stdout.readline())
        return verdict


def _end(process: "subprocess.Popen[bytes]") -> None:
    with suppress(BrokenPipeError), process:
        process.kill()
