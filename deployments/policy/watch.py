"""Reads a file again when it has changed and then come to rest."""

import math
import stat
import time
from collections.abc import Callable
from contextlib import suppress
from pathlib import Path
from typing import Generic, NamedTuple, TypeVar

from decoding.rules.blocklist import BlocklistError
from decoding.rules.files.reader import UnreadableFileError

POLL_SECONDS = 0.25
STILL_SECONDS = 1.0
OVERDUE_SECONDS = 3.0
"""A file that never rests is read this often all the same."""
_COARSEST_TIMESTAMP_SECONDS = 2.0

T = TypeVar("T")


class Stamp(NamedTuple):
    device: int
    inode: int
    size: int
    modified_ns: int
    changed_ns: int  # moves even when a copy preserves the time of modification
    is_regular: bool


class WatchedFile(Generic[T]):
    """`outcome` is what the last reading gave, or why it failed."""

    def __init__(self, path: Path, clock: Callable[[], float], read: Callable[[Path], T]) -> None:
        self.path, self._clock, self._read = path, clock, read
        self._stamp = self._look()
        age = max(time.time() - self.written, 0)
        self._changed = clock() - age
        self.outcome = self._try_reading()
        # A file this fresh could be written again without its stamp moving, so it gets a second reading.
        is_fresh = age < _COARSEST_TIMESTAMP_SECONDS
        self._unread_since = clock() if is_fresh or isinstance(self.outcome, UnreadableFileError) else math.inf

    @property
    def written(self) -> float:
        """When the path came to hold its content, on the wall clock. Swapping a link counts as writing."""
        times = [self._stamp.changed_ns if self._stamp else 0]
        with suppress(OSError):
            times += [part.lstat().st_ctime_ns for part in (self.path, *self.path.parents) if part.is_symlink()]
        return max(times) / 1e9

    def poll(self) -> bool:
        """Returns whether there is a new outcome."""
        self._has_moved()
        now, before = self._clock(), self.outcome
        is_overdue = now - self._unread_since >= OVERDUE_SECONDS
        if not is_overdue and now - max(self._changed, self._unread_since) < STILL_SECONDS:
            return False
        outcome = self._try_reading()
        self._unread_since = self._clock() if isinstance(outcome, UnreadableFileError) else math.inf
        if self._has_moved() and not is_overdue:
            return False
        self.outcome = outcome
        return not isinstance(outcome, BlocklistError) or outcome.args != getattr(before, "args", None)

    def has_rested(self, seconds: float) -> bool:
        """Whether the file is as it was last read, and has been so for this long."""
        return not self._has_moved() and self._unread_since == math.inf and self._clock() - self._changed >= seconds

    def _has_moved(self) -> bool:
        if (stamp := self._look()) == self._stamp:
            return False
        self._stamp, self._changed = stamp, self._clock()
        self._unread_since = min(self._unread_since, self._changed)
        return True

    def _look(self) -> Stamp | None:
        try:
            found = self.path.stat()  # follows links, so a swapped link shows as another inode
        except OSError:
            return None
        is_regular = stat.S_ISREG(found.st_mode)
        return Stamp(found.st_dev, found.st_ino, found.st_size, found.st_mtime_ns, found.st_ctime_ns, is_regular)

    def _try_reading(self) -> T | BlocklistError:
        if self._stamp and not self._stamp.is_regular:  # A pipe would block its reader.
            return BlocklistError(f"{self.path}: this is a folder, pipe or device; give the path of a file")
        return attempt(self.path, lambda: self._read(self.path))


def attempt(source: Path | str, read: Callable[[], T]) -> T | BlocklistError:
    try:
        return read()
    except BlocklistError as error:
        return error
    except Exception as error:  # No file may end the watching. The error's own text could quote an entry.
        return BlocklistError(f"{source}: reading failed ({type(error).__name__}); try `bridle check` on it")
