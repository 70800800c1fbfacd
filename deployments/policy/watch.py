"""Tells when a file has changed and then come to rest, and reads it then."""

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
_COARSEST_TIMESTAMP_NS = 2_000_000_000

T = TypeVar("T")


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
        self._still_since = self._unread_since = clock()
        self._changed = clock() - max(time.time() - self.written, 0)
        # A file this fresh could be written again without its stamp moving, so it gets a second reading.
        self._is_unread = self._stamp is None or time.time_ns() - self._stamp.changed_ns < _COARSEST_TIMESTAMP_NS

    @property
    def is_special(self) -> bool:
        """A folder, a device or a pipe, the last of which would block its reader."""
        return self._stamp is not None and not self._stamp.is_regular

    @property
    def is_overdue(self) -> bool:
        return self._is_unread and self._clock() - self._unread_since >= OVERDUE_SECONDS

    @property
    def written(self) -> float:
        """When the path came to hold its content, on the wall clock. Swapping a link counts as writing."""
        times = [self._stamp.changed_ns if self._stamp else 0]
        with suppress(OSError):
            times += [part.lstat().st_ctime_ns for part in (self.path, *self.path.parents) if part.is_symlink()]
        return max(times) / 1e9

    def is_due(self) -> bool:
        return not self._has_moved() and self._is_unread and self._clock() - self._still_since >= STILL_SECONDS

    def has_rested(self, seconds: float) -> bool:
        """Whether the file is as it was last read, and has been so for this long."""
        return not self._is_unread and self._clock() - self._changed >= seconds

    def confirm_read(self) -> bool:
        """False if the file changed while it was being read."""
        self._is_unread, self._unread_since = self._has_moved(), self._clock()
        return not self._is_unread

    def read_again_later(self) -> None:
        if not self._is_unread:
            self._unread_since = self._clock()
        self._is_unread, self._still_since = True, self._clock()

    def _has_moved(self) -> bool:
        stamp = self._look()
        if stamp == self._stamp:
            return False
        self._stamp, self._changed = stamp, self._clock()
        self.read_again_later()
        return True

    def _look(self) -> Stamp | None:
        try:
            found = self.path.stat()  # follows links, so a swapped link shows as another inode
        except OSError:
            return None
        is_regular = stat.S_ISREG(found.st_mode)
        return Stamp(found.st_dev, found.st_ino, found.st_size, found.st_mtime_ns, found.st_ctime_ns, is_regular)


class WatchedFile(FileWatch, Generic[T]):
    """`outcome` is what the last reading gave, or why it failed."""

    def __init__(self, path: Path, clock: Callable[[], float], read: Callable[[Path], T]) -> None:
        super().__init__(path, clock)
        self._read = read
        self._keep(self._try_reading())

    def poll(self) -> bool:
        """Returns whether there is a new outcome."""
        if not (self.is_due() or self.is_overdue):
            return False
        is_overdue, before, outcome = self.is_overdue, self.outcome, self._try_reading()
        if not (self.confirm_read() or is_overdue):
            return False
        self._keep(outcome)
        has_failed_twice = isinstance(before, BlocklistError) and isinstance(outcome, BlocklistError)
        return not (has_failed_twice and str(before) == str(outcome))

    def _keep(self, outcome: T | BlocklistError) -> None:
        self.outcome = outcome
        if isinstance(outcome, UnreadableFileError):
            self.read_again_later()

    def _try_reading(self) -> T | BlocklistError:
        if self.is_special:
            return BlocklistError(f"{self.path}: this is a folder, pipe or device; give the path of a file")
        return attempt(self.path, lambda: self._read(self.path))


def attempt(source: Path | str, read: Callable[[], T]) -> T | BlocklistError:
    try:
        return read()
    except BlocklistError as error:
        return error
    except Exception as error:  # No file may end the watching. The error's own text could quote an entry.
        return BlocklistError(f"{source}: reading failed ({type(error).__name__}); try `bridle check` on it")
