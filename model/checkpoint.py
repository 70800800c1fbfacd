"""Finds a model's files, in a folder or on the Hugging Face hub."""

import hashlib
import json
from functools import cached_property
from pathlib import Path
from typing import Any

from huggingface_hub import snapshot_download
from huggingface_hub.errors import GatedRepoError, HFValidationError, RepositoryNotFoundError, RevisionNotFoundError

from model.errors import ModelError, suggesting_upstream
from model.networks.architecture import Architecture, UnknownNetworkError, read_architecture
from model.networks.foreign import read_foreign_architecture, read_outline, text_config

WEIGHTS = "model.safetensors"
SMALL_FILES = [
    "config.json",
    "generation_config.json",
    "tokenizer.json",
    "tokenizer_config.json",
    "special_tokens_map.json",
    "added_tokens.json",
    "chat_template.jinja",
    "additional_chat_templates/tool_use.jinja",
    "model.safetensors.index.json",
]


class Checkpoint:
    """A model's folder. From the hub, the weights are fetched only when they are asked for."""

    def __init__(self, model: str, revision: str | None = None, runs_elsewhere: bool = False) -> None:
        """With `runs_elsewhere`, another engine has the weights, so any network will do."""
        self.name, self._revision, self._runs_elsewhere = model, revision, runs_elsewhere
        local = Path(model).expanduser()
        self._is_local = local.is_dir()
        if self._is_local and revision is not None:
            raise ModelError(f"{model} is a folder, and a revision applies only to a model on the hub")
        if not self._is_local and model.lower().endswith(".gguf"):
            raise ModelError(
                f"{model} is a GGUF file; run it in llama-server, and steer that with "
                "`bridle serve MODEL --upstream URL`, where MODEL is the name or folder that it was converted from"
            )
        if not self._is_local and (local.exists() or model.startswith((".", "/", "~"))):
            raise ModelError(f"{model} is not a folder; give a model's folder or its Hugging Face name")
        self.folder = local if self._is_local else self._download(SMALL_FILES)

    @cached_property
    def architecture(self) -> Architecture:
        """An `OwnArchitecture` if Bridle implements the network. Any other is left to transformers."""
        if self._runs_elsewhere and not (self.folder / "config.json").is_file():
            raise ModelError(f"{self.name} has no config.json; name the model that the engine's was converted from")
        config = self.read_json("config.json")
        if self._runs_elsewhere:
            return read_outline(config)
        with suggesting_upstream(self.name):
            try:
                return read_architecture(config)
            except UnknownNetworkError:
                if "bridle" in config:  # Only Bridle's own networks slide their context.
                    raise
            return read_foreign_architecture(config)

    def special_token_ids(self, setting: str) -> tuple[int, ...]:
        """Reads `bos_token_id` or `eos_token_id`. A config may give no id, one id or a list."""
        config = self.read_json("config.json")
        sources = self.read_json("generation_config.json", required=False), config, text_config(config)
        ids = next((source[setting] for source in sources if source.get(setting) is not None), None)
        listed: list[Any] = ids if isinstance(ids, list) else [ids]
        return tuple(token for token in listed if token in range(self.architecture.vocab_size))

    def file(self, name: str) -> Path:
        path = self.folder / name
        if not path.is_file():
            raise ModelError(f"{self.name} has no {name}")
        return path

    def read_json(self, name: str, required: bool = True) -> dict[str, Any]:
        if not required and not (self.folder / name).is_file():
            return {}
        path = self.file(name)
        try:
            content = json.loads(path.read_bytes())
        except ValueError as error:
            raise ModelError(f"{path} is not valid JSON: {error}") from None
        if not isinstance(content, dict):
            raise ModelError(f"{path} must hold a JSON object")
        return content

    def weight_files(self) -> list[Path]:
        """As in transformers, a single file comes before an index of shards, which an earlier save may have left."""
        index = self.read_json("model.safetensors.index.json", required=False)
        shards = sorted(set(index.get("weight_map", {}).values()))
        if not self._is_local and not self._has([WEIGHTS]) and not self._has(shards):
            self.folder = self._download([*SMALL_FILES, WEIGHTS])
            if shards and not self._has([WEIGHTS]):
                self.folder = self._download(SMALL_FILES + shards)
        if self._has([WEIGHTS]):
            return [self.file(WEIGHTS)]
        if not shards:
            raise ModelError(f"{self.name} has no {WEIGHTS}; Bridle reads weights only as safetensors")
        return [self.file(name) for name in shards]

    @cached_property
    def weights_hash(self) -> str:
        """Tells two models apart even if one was copied over the other's folder. It reads every byte."""
        whole = hashlib.sha256()
        for path in (self.file("config.json"), *self.weight_files()):
            with path.open("rb") as file:
                whole.update(hashlib.file_digest(file, "sha256").digest())
        return whole.hexdigest()[:16]

    def _has(self, names: list[str]) -> bool:
        return bool(names) and all((self.folder / name).is_file() for name in names)

    def _download(self, files: list[str]) -> Path:
        try:
            return Path(snapshot_download(self.name, revision=self._revision, allow_patterns=files))
        except GatedRepoError:
            raise ModelError(f"{self.name} is gated: accept its terms on the hub and set HF_TOKEN") from None
        except RevisionNotFoundError:
            raise ModelError(f"{self.name} has no revision {self._revision}") from None
        except (RepositoryNotFoundError, HFValidationError):
            raise ModelError(f"{self.name} is neither a folder nor a model on the Hugging Face hub") from None
        except OSError as error:
            cause = str(error).strip().partition("\n")[0]
            raise ModelError(f"{self.name} is not a folder, and the hub did not give it: {cause}") from None
