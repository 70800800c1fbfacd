"""Keeps a model's 4-bit weights on disk, so that only its first start has to quantise them."""

import logging
import tempfile
import zlib
from collections.abc import Sequence
from contextlib import suppress
from pathlib import Path

from torch import Tensor

from model.checkpoint import Checkpoint
from model.kernels.build import SOURCES, cache_folder, digest

logger = logging.getLogger(__name__)


class SavedWeights:
    """The file holds the tensors' bytes, end to end, and then their checksum."""

    def __init__(self, checkpoint: Checkpoint) -> None:
        # The networks' code counts too, since it decides the order of the matrices and of their fused parts.
        sources = sorted([*SOURCES.glob("*.*"), *SOURCES.with_name("networks").glob("*.py")])
        code = digest([path.read_bytes() for path in sources])
        self._stem = f"int4-{checkpoint.weights_hash}"
        self._path = cache_folder() / f"{self._stem}-{code}.bin"

    def read_into(self, tensors: Sequence[Tensor]) -> bool:
        """False if the file is missing or damaged. The tensors may then hold anything."""
        try:
            with self._path.open("rb") as file:
                for tensor in tensors:
                    file.readinto(tensor.numpy().data)
                return file.read() == _checksum(tensors)
        except OSError:
            return False

    def write(self, tensors: Sequence[Tensor]) -> None:
        folder = self._path.parent
        try:
            folder.mkdir(parents=True, exist_ok=True)
            for older in folder.glob(f"{self._stem}-*.bin"):  # from another release
                with suppress(OSError):
                    older.unlink()
            # Renamed into place, so that replicas which start at once never read half a file.
            with tempfile.TemporaryDirectory(dir=folder) as drafts:
                with (draft := Path(drafts, self._path.name)).open("wb") as file:
                    file.writelines([*(tensor.numpy().data for tensor in tensors), _checksum(tensors)])
                draft.replace(self._path)
        except OSError as error:
            logger.warning(
                "The int4 weights could not be saved in %s (%s), so the next start will quantise them again; "
                "set BRIDLE_KERNEL_CACHE to a folder that can be written",
                *(folder, error.strerror),
            )


def _checksum(tensors: Sequence[Tensor]) -> bytes:
    checksum = 0
    for tensor in tensors:
        checksum = zlib.crc32(tensor.numpy().data, checksum)
    return checksum.to_bytes(4)
