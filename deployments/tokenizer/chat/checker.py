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
from deployments.tokenizer.errors import bad_field

VERDICTS_KEPT = 1024
TOO_COSTLY = (
    f"it is too costly: compiling it needs more than {checker_process.MOST_SECONDS} s or "
    f"{checker_process.MOST_BYTES // 2**20} MiB, or its references go too deep; make it simpler"
)


class Checker:
    def __init__(self) -> None:
        self._lock = Lock()
        self._process: subprocess.Popen[bytes] | None = None
        self._verdicts: LRUCache[bytes, list[Any]] = LRUCache(VERDICTS_KEPT)

    def check(self, rules: Sequence[tuple[str, str]]) -> None:
        """Each rule comes with its place in the request. Raises `ApiError` for the first that cannot be followed."""
        if not rules:
            return
        question = json.dumps([rule for _, rule in rules]).encode() + b"\n"
        key = sha256(question).digest()
        with self._lock:
            if verdict := self._verdicts.get(key) or self._ask(question):
                self._verdicts[key] = verdict  # A time-out is not kept, since a busy moment can cause one.
        index, problem = verdict or (-1, TOO_COSTLY)
        if problem:
            place = rules[index][0] if index >= 0 or len(rules) == 1 else rules[0][0].partition("[")[0]
            raise bad_field(place, problem)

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
