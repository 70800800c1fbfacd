"""Prints users' text safely."""

import sys
from contextlib import suppress

from tqdm import tqdm


def counted(number: int, noun: str) -> str:
    return f"{number:,} {noun}{'' if number == 1 else 's'}"


def visible(text: str) -> str:
    """Invisible characters are spelled out, and control codes never reach the terminal."""
    return text if text.isprintable() else repr(text)


def show(text: str) -> None:
    encoding = sys.stdout.encoding or "utf-8"
    with suppress(BrokenPipeError), tqdm.external_write_mode():  # as with `| head`; the warnings still matter
        print(text.encode(encoding, "backslashreplace").decode(encoding), flush=True)


def warn(command: str, text: str) -> None:
    tqdm.write(f"bridle {command}: {visible(text)}", file=sys.stderr)
