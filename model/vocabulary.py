"""Text to token ids, and each token's exact bytes."""

import json
import re
from collections.abc import Callable, Iterable
from functools import cached_property
from typing import Any

from tokenizers import Tokenizer

from model.added_tokens import add_declared_tokens
from model.checkpoint import Checkpoint
from model.errors import ModelError, PromptError

BYTE_TOKEN = re.compile(r"<0x([0-9A-Fa-f]{2})>")
MOST_CHARACTERS_NAMED = 10


class Vocabulary:
    def __init__(self, checkpoint: Checkpoint) -> None:
        path = checkpoint.file("tokenizer.json")
        try:
            self.tokenizer = Tokenizer.from_file(str(path))
        except Exception as error:  # tokenizers raises nothing narrower
            raise ModelError(f"{path} cannot be read: {error}") from None
        self.tokenizer.no_truncation()
        self.tokenizer.no_padding()
        self.size = checkpoint.architecture.vocab_size
        named_ends = [token for token in add_declared_tokens(self.tokenizer, checkpoint) if token < self.size]
        self.end_token_ids = tuple(dict.fromkeys((*checkpoint.special_token_ids("eos_token_id"), *named_ends)))
        self.start_token_ids = checkpoint.special_token_ids("bos_token_id")[:1]

        decoder = self.tokenizer.decoder
        self._spell = _speller(json.loads(decoder.__getstate__()) if decoder else {"type": None})
        self._characters = set(self.tokenizer.get_vocab()) if checkpoint.architecture.slides else None

    @cached_property
    def token_bytes(self) -> list[bytes | None]:
        """Each token id's bytes. A special token has empty bytes, and an id with no token has None."""
        added = self.tokenizer.get_added_tokens_decoder()
        spelled: list[bytes | None] = []
        for token in range(self.size):
            name = self.tokenizer.id_to_token(token)
            if token in added:
                spelled.append(b"" if added[token].special else added[token].content.encode())
            else:
                spelled.append(None if name is None else self._spell(name))
        return spelled

    @cached_property
    def special_ids(self) -> dict[str, int]:
        added = self.tokenizer.get_added_tokens_decoder().items()
        return {token.content: id_ for id_, token in added if token.special and id_ < self.size}

    def encode(self, text: str, add_special_tokens: bool = True) -> list[int]:
        if self._characters is not None and not self._characters.issuperset(text):
            raise PromptError(_describe_unknown_characters(text, self._characters))
        # The batch method releases the GIL, so other threads can run.
        ids: list[int] = self.tokenizer.encode_batch_fast([text], add_special_tokens=add_special_tokens)[0].ids
        return self.check_encoded(ids)

    def check_encoded(self, ids: list[int]) -> list[int]:
        if ids and max(ids) >= self.size:
            name = self.tokenizer.id_to_token(max(ids))
            raise PromptError(f"it holds {name!r}, a token that the tokenizer has and the model does not")
        return ids

    def decode(self, ids: Iterable[int]) -> str:
        return b"".join(self.token_bytes[token] or b"" for token in ids).decode(errors="replace")

    def has_token(self, token: int) -> bool:
        return 0 <= token < self.size and self.token_bytes[token] is not None


def _speller(decoder: dict[str, Any]) -> Callable[[str], bytes]:
    """Returns a function from a token's name to its bytes, following the tokenizer's own decoder."""
    steps = decoder["decoders"] if decoder["type"] == "Sequence" else [decoder]
    kinds = [step["type"] for step in steps]
    if kinds == ["ByteLevel"]:
        table = _byte_level_table()
        return lambda name: b"".join(table.get(character) or character.encode() for character in name)

    replacements: list[tuple[str, str]] = []
    for step in steps:
        if step["type"] == "Metaspace":
            replacements.append((step["replacement"], " "))
        elif step["type"] == "Replace" and "String" in step["pattern"]:
            replacements.append((step["pattern"]["String"], step["content"]))
        # A Strip after Fuse trims only the start of a whole text. We decode continuations, so it can be ignored.
        elif step["type"] not in ("ByteFallback", "Fuse") and not (step["type"] == "Strip" and "Fuse" in kinds):
            raise ModelError(
                f"tokenizer.json has the decoder {step['type']}, which Bridle does not implement "
                "(it has byte-level, SentencePiece-style and character vocabularies)"
            )

    def spell(name: str) -> bytes:
        if "ByteFallback" in kinds and (byte := BYTE_TOKEN.fullmatch(name)):
            return bytes.fromhex(byte[1])
        for old, new in replacements:
            name = name.replace(old, new)
        return name.encode()

    return spell


def _byte_level_table() -> dict[str, bytes]:
    """GPT-2's byte alphabet: a printable byte is its own code point, and the others count up from 256."""
    visible = [byte for byte in range(256) if chr(byte).isprintable() and byte != 0x20]
    others = sorted(set(range(256)).difference(visible))
    return {chr(byte): bytes([byte]) for byte in visible} | {chr(256 + n): bytes([b]) for n, b in enumerate(others)}


def _describe_unknown_characters(text: str, known: set[str]) -> str:
    unknown = [character for character in dict.fromkeys(text) if character not in known]
    named = []
    for character in unknown[:MOST_CHARACTERS_NAMED]:
        positions = [str(found.start()) for found in re.finditer(re.escape(character), text)]
        more = f" and {len(positions) - 5} more" if len(positions) > 5 else ""
        named.append(f"{character!r} (U+{ord(character):04X}) at {', '.join(positions[:5])}{more}")
    if len(unknown) > len(named):
        named.append(f"and {len(unknown) - len(named)} other characters")
    return f"it holds characters outside this model's vocabulary (positions count from 0): {'; '.join(named)}"
