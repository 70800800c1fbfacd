"""Tells when a file has changed and then come to rest."""

import stat
import time
from collections.abc import Callable
from contextlib import suppress
from pathlib import Path
from typing import NamedTuple

POLL_SECONDS = 0.25
STILL_SECONDS = 1.0
_COARSEST_TIMESTAMP_NS = 2_000_000_000


class Stamp(NamedTuple):
    device: int
    inode: int
    size: int
    modified_ns: int
    changed_ns: int  # moves even when a copy preserves the time of modification
    is_regular: bool


class FileWatch:
    def __init__(self, path: Path, clock: Callable[[], float]) -> None:
        self.path = path
        self._clock = clock
        self._stamp = self._look()
        self._still_since = clock()
        # A file this fresh could be written again without its stamp moving, so it gets a second reading.
        self._is_unread = self._stamp is None or time.time_ns() - self._stamp.changed_ns < _COARSEST_TIMESTAMP_NS

    @property
    def is_special(self) -> bool:
        """A folder, a device or a pipe, the last of which would block its reader."""
        return self._stamp is not None and not self._stamp.is_regular

    @property
    def is_still(self) -> bool:
        return self._clock() - self._still_since >= STILL_SECONDS

    @property
    def written(self) -> float:
        """When the path came to hold its content, on the wall clock. Swapping a link counts as writing."""
        times = [self._stamp.changed_ns if self._stamp else 0]
        with suppress(OSError):
            times += [part.lstat().st_ctime_ns for part in (self.path, *self.path.parents) if part.is_symlink()]
        return max(times) / 1e9

    def is_due(self) -> bool:
        return not self._has_moved() and self._is_unread and self.is_still

    def confirm_read(self) -> bool:
        """False if the file changed while it was being read."""
        self._is_unread = self._has_moved()
        return not self._is_unread

    def read_again_later(self) -> None:
        self._is_unread, self._still_since = True, self._clock()

    def _has_moved(self) -> bool:
        stamp = self._look()
        if stamp == self._stamp:
            return False
        self._stamp = stamp
        self.read_again_later()
        return True

    def _look(self) -> Stamp | None:
        try:
            found = self.path.stat()  # follows links, so a swapped link shows as another inode
        except OSError:
            return None
        is_regular = stat.S_ISREG(found.st_mode)
        return Stamp(found.st_dev, found.st_ino, found.st_size, found.st_mtime_ns, found.st_ctime_ns, is_regular)
