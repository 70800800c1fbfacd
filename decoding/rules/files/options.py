"""How the operator wants list files to be read."""

from dataclasses import dataclass


@dataclass(frozen=True)
class ReadOptions:
    column: str | None = None  # This is a header name, or a column number counted from 1.
    encoding: str | None = None
    match_accents: bool = False
