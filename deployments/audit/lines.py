"""Appends JSON lines to a file that only its owner can read. While it cannot be written, the lines wait."""

import json
import logging
import os
import threading
from collections.abc import Mapping
from datetime import UTC, datetime
from pathlib import Path

from pydantic import BaseModel

logger = logging.getLogger("ray.serve")

MOST_WAITING_BYTES = 16 * 2**20


class AuditStatus(BaseModel):
    error: str | None  # why the file cannot be written now
    waiting: int  # lines
    lost: int  # lines that found the queue full, since this replica started


def now() -> str:
    return datetime.now(UTC).isoformat(timespec="milliseconds")


class LineFile:
    def __init__(self, path: Path) -> None:
        self._path, self._waiting, self._lock = path, bytearray(), threading.Lock()
        self._error: str | None = None
        self._lost = 0

    @property
    def status(self) -> AuditStatus:
        return AuditStatus(error=self._error, waiting=self._waiting.count(b"\n"), lost=self._lost)

    def check(self) -> None:
        """Raises `OSError` if the file cannot be opened."""
        os.close(self._open())

    def append(self, line: Mapping[str, object]) -> None:
        self.flush()  # A full queue may have room again.
        with self._lock:
            if len(self._waiting) < MOST_WAITING_BYTES:
                self._waiting += f"{json.dumps(line)}\n".encode()
            else:
                self._lost += 1
        self.flush()

    def flush(self) -> None:
        """Opens the file each time, so that it may be rotated. A line that a full disk cuts is finished later."""
        with self._lock:
            if not self._waiting:
                return
            try:
                with open(self._open(), "ab", buffering=0) as file:
                    while self._waiting:
                        del self._waiting[: file.write(self._waiting)]
                self._error = None
            except OSError as error:
                if self._error != (problem := f"{self._path} cannot be written: {error.strerror}"):
                    logger.error("Audit lines are waiting, since %s", problem)
                self._error = problem

    def _open(self) -> int:
        return os.open(self._path, os.O_WRONLY | os.O_APPEND | os.O_CREAT, 0o600)
