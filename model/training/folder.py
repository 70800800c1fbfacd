"""The folder that a model is written to. One process writes at a time, and each file is replaced atomically."""

import fcntl
import json
import os
from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from pathlib import Path

from model.errors import ModelError
from model.training.description import CONFIG, WEIGHTS

STATE = "training_state.pt"
PLOT = "loss.png"
OWN_FILES = (WEIGHTS, STATE, PLOT, "tokenizer.json", "tokenizer_config.json", CONFIG)  # in the order to remove them
# Files of other models that a loader would read beside ours.
FOREIGN_FILES = ("model.safetensors.index.json", "pytorch_model.bin", "generation_config.json", "adapter_config.json")


class ModelFolder:
    def __init__(self, path: Path, descriptor: int) -> None:
        self.path, self._descriptor = path, descriptor
        self._to_replace: list[str] = []

    def has(self, name: str) -> bool:
        return os.path.lexists(self.path / name)

    @property
    def is_vacant(self) -> bool:
        return not any(map(self.has, OWN_FILES + FOREIGN_FILES))

    def claim(self, overwrite: bool) -> None:
        """Claims the folder for a new model. An old model stays until the first `write` is safely on disk."""
        if self.is_vacant:
            return
        self.require_own_model()
        if not overwrite:
            resume = ", `bridle train --resume` to go on with it" if self.has(STATE) else ""
            raise ModelError(
                f"{self.path} already holds a model; use --overwrite to replace it{resume}, or another --out"
            )
        self._to_replace = list(filter(self.has, OWN_FILES))

    def require_own_model(self) -> None:
        # A kill during the first save can leave the training state without a config. That folder is still ours.
        is_own = self._has_own_config() or (self.has(STATE) and not self.has(CONFIG) and not self.has(WEIGHTS))
        for name in filter(self.has, FOREIGN_FILES if is_own else OWN_FILES + FOREIGN_FILES):
            raise ModelError(f"{self.path} holds a {name} that Bridle did not write; move it, or choose another --out")

    def write(self, files: Mapping[str, bytes]) -> None:
        """Writes every file under a temporary name, and then renames them in the order given."""
        try:
            for name, content in files.items():
                with self._partial(name).open("wb") as file:
                    file.write(content)
                    file.flush()
                    os.fsync(file.fileno())
        except OSError as error:
            self.remove_partial_files()
            raise ModelError(f"cannot write to {self.path}: {error.strerror}; what it held before is intact") from None
        # Delete the old model first, so that a kill cannot leave its weights with the new vocabulary.
        # The config stays, because it marks the folder as Bridle's.
        for name in self._to_replace:
            if name != CONFIG:
                (self.path / name).unlink(missing_ok=True)
        self._to_replace = []
        for name in files:
            os.replace(self._partial(name), self.path / name)
        os.fsync(self._descriptor)

    def remove_partial_files(self) -> None:
        for name in filter(lambda name: self._partial(name).exists(), OWN_FILES):
            self._partial(name).unlink()

    def _partial(self, name: str) -> Path:
        return self.path / f".{name}.partial"

    def _has_own_config(self) -> bool:
        try:
            config = json.loads((self.path / CONFIG).read_bytes())
        except (OSError, ValueError):
            return False
        return isinstance(config, dict) and "bridle" in config


@contextmanager
def open_folder(path: Path) -> Iterator[ModelFolder]:
    if path.exists() and not path.is_dir():
        raise ModelError(f"{path} is a file, and --out takes a folder")
    try:
        path.mkdir(parents=True, exist_ok=True)
    except OSError as error:
        raise ModelError(f"cannot make the folder {path}: {error.strerror}") from None
    if not os.access(path, os.W_OK):
        raise ModelError(f"cannot write to {path}: it is read-only")
    descriptor = os.open(path, os.O_RDONLY)
    try:
        try:
            fcntl.flock(descriptor, fcntl.LOCK_EX | fcntl.LOCK_NB)  # released even if the process is killed
        except BlockingIOError:
            raise ModelError(f"another process is writing a model to {path}") from None
        folder = ModelFolder(path, descriptor)
        folder.remove_partial_files()
        yield folder
    finally:
        os.close(descriptor)
