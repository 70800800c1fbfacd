"""A text as a vocabulary and token ids, split for training and validation."""

import hashlib
import re
import sys
import unicodedata
from collections.abc import Iterator
from dataclasses import dataclass

import numpy as np
from numpy.typing import NDArray

from model.errors import ModelError

Tokens = NDArray[np.unsignedinteger]

VALIDATION_DIVISOR = 10
CHARACTERS_AT_ONCE = 1 << 20
ASCII = re.compile("[\x00-\x7f]")


@dataclass(frozen=True)
class Corpus:
    name: str
    characters: str  # a character's index here is its token id
    tokens: Tokens  # in the narrowest type that holds them: for most texts, one byte each
    digest: str  # a hash of the text, which does not depend on the file's encoding

    @property
    def training(self) -> Tokens:
        return self.tokens[: len(self.tokens) - len(self.validation)]

    @property
    def validation(self) -> Tokens:
        return self.tokens[len(self.tokens) * (VALIDATION_DIVISOR - 1) // VALIDATION_DIVISOR :]

    def require_window(self, context: int) -> None:
        if len(self.validation) > context:
            return
        fitting = len(self.validation) - 1
        remedy = f"add text, or pass --context {fitting} or less" if fitting > 1 else "add text"
        raise ModelError(
            f"{self.name} is too short: it has {len(self.tokens):,} characters, and a context of {context} needs "
            f"{VALIDATION_DIVISOR * context + 1:,}, as the last tenth is kept for validation; {remedy}"
        )


def corpus_of(text: str, name: str) -> Corpus:
    present = np.zeros(sys.maxunicode + 1, bool)
    digest, length = hashlib.sha256(), 0
    for code_points in _pieces(text):
        present[code_points] = True
        digest.update(code_points.data)
        length += len(code_points)
    characters = "".join(map(chr, np.flatnonzero(present)))
    if not characters.strip():
        raise ModelError(f"{name} is empty{' but for white space' if characters else ''}")

    token_of: Tokens = np.zeros(len(present), np.min_scalar_type(len(characters) - 1))
    token_of[present] = np.arange(len(characters))
    tokens = np.empty(length, token_of.dtype)
    filled = 0
    for code_points in _pieces(text):
        tokens[filled : filled + len(code_points)] = token_of[code_points]
        filled += len(code_points)
    return Corpus(name, characters, tokens, digest.hexdigest())


def _pieces(text: str) -> Iterator[NDArray[np.uint32]]:
    """Yields code points in pieces, because all of them at once would take several times the text's memory."""
    start = 0
    while start < len(text):
        cut = ASCII.search(text, start + CHARACTERS_AT_ONCE)  # so as not to part a letter from its accent
        end = cut.start() if cut else len(text)
        # Drop the byte-order marks left by joining files, and compose accents as a typed prompt has them.
        piece = unicodedata.normalize("NFC", text[start:end].replace("\ufeff", ""))
        yield np.frombuffer(piece.encode("utf-32-le"), "<u4")
        start = end
