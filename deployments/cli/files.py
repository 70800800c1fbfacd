"""Opens the files that a command reads through, and shows how far it has come."""

import gzip
import sys
from collections.abc import Callable, Iterable, Iterator
from contextlib import contextmanager, nullcontext
from io import BufferedReader, RawIOBase
from pathlib import Path
from typing import Any, BinaryIO, cast

from tqdm import tqdm


def files_in(names: Iterable[str]) -> list[str]:
    """A folder stands for all the files under it, but for hidden ones. `-` is standard input."""
    files = []
    for name in names:
        if name != "-" and Path(name).is_dir():
            under = (path for path in sorted(Path(name).rglob("*")) if path.is_file())
            files += [str(path) for path in under if not any(part[0] == "." for part in path.relative_to(name).parts)]
        else:
            files.append(name)
    return files


@contextmanager
def opened(name: str) -> Iterator[BinaryIO]:
    """Unpacks a `.gz` file. The progress bar shows only on a terminal."""
    size = None if name == "-" else Path(name).stat().st_size
    with (
        nullcontext(sys.stdin.buffer) if name == "-" else Path(name).open("rb") as file,
        tqdm(desc=name, total=size, unit="B", unit_scale=True, disable=None, leave=False) as progress,
    ):
        counted = BufferedReader(_Counted(file, progress.update), 2**18)
        yield cast(BinaryIO, gzip.GzipFile(fileobj=counted)) if name.lower().endswith(".gz") else counted


class _Counted(RawIOBase):
    def __init__(self, file: BinaryIO, count: Callable[[int], object]) -> None:
        self._file, self._count = file, count

    def readable(self) -> bool:
        return True

    def readinto(self, buffer: Any) -> int:
        self._count(size := int(cast(BufferedReader, self._file).readinto1(buffer)))
        return size
