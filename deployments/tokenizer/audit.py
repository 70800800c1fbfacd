"""`--audit-log`: a JSON line for each hit. It never holds a prompt, or the text that a rule matched."""

import json
import logging
from datetime import UTC, datetime
from logging.handlers import WatchedFileHandler
from pathlib import Path

from decoding.rules.rule import Hit
from deployments.tokenizer.transcript import Transcript

logger = logging.getLogger("ray.serve")


class AuditLog:
    def __init__(self, path: Path | None) -> None:
        # The handler opens the file anew when it has been rotated.
        self._file = None if path is None else WatchedFileHandler(path, encoding="utf-8")

    def write(self, transcript: Transcript, hit: Hit) -> None:
        if self._file is None:
            return
        line = {
            "time": datetime.now(UTC).isoformat(timespec="milliseconds"),
            "request_id": transcript.request_id,
            "tenant": transcript.job.tenant,
            "rule": hit.rule,
            "action": hit.action,
            "entry": hit.entry,
            "version": transcript.list_version,
        }
        try:
            self._file.handle(logging.makeLogRecord({"msg": json.dumps(line)}))
        except OSError as error:
            logger.error("A hit is missing from the audit log, which cannot be opened (%s)", error.strerror)

    def close(self) -> None:
        if self._file:
            self._file.close()
