"""What `allow` means for a kind: the very same value, and never one that only looks like it."""

import re
from collections.abc import Iterable, Iterator

from decoding.rules.blocklist import Kind

_WRITTEN: dict[Kind, str] = {
    "email": r"(?:\*|[^\s@*]+)@(?:\*\.)?[^\s@*]+|[^\s@*]+@\*",
    "phone": r"[\d\W]+(?:(?:x|ext\.?|extension) ?\d+)?|1\W8\d\d\W[\w-]+",
    "card": r"[\d\W]+",
    "us_ssn": r"[\d\W]+",
    "iban": r"[a-z]{2} ?\d\d[\w -]+",
    "secret": r"\S{16,}",
}
_TRUNK_OR_MARK = re.compile(r"\(0\)|[\W_]")
_EARLIER_DIGITS = re.compile(r"[\d ().-]*\Z")


class AllowedValues:
    def __init__(self, kinds: Iterable[Kind], entries: Iterable[str]) -> None:
        entries = list(entries)
        self._values = {kind: {each for entry in entries for each in values_of(kind, entry)} for kind in kinds}

    def has(self, kind: Kind, before: str, written: str) -> bool:
        if not (values := self._values[kind]):
            return False
        value = value_of(kind, written)
        if kind == "email":
            mailbox, _, domain = value.partition("@")
            parents = (f"*@*{domain[at:]}" for at, character in enumerate(domain) if character == ".")
            return not values.isdisjoint((value, f"*@{domain}", f"{mailbox}@*", *parents))
        # The end of an allowed number can be a match too, as `555-0199` is in `800 555-0199`.
        earlier = _EARLIER_DIGITS.search(before[-20:]) if value.isdecimal() else None
        digits = value_of(kind, earlier[0]) if earlier else ""
        return any(digits[at:] + value in values for at in range(len(digits) + 1))


def value_of(kind: Kind, written: str) -> str:
    """The form in which two values compare."""
    return written.lower() if kind in ("email", "secret") else _TRUNK_OR_MARK.sub("", written).lower()


def values_of(kind: Kind, entry: str) -> Iterator[str]:
    """The values that an entry allows wherever they stand. There are none if it holds other words too."""
    entry = entry.strip()
    if not re.fullmatch(_WRITTEN[kind], entry, re.IGNORECASE) or ("*" in entry and kind != "email"):
        return
    value = value_of(kind, entry)
    if kind not in ("email", "secret") and len(value) < 7:
        return
    yield value
    if kind == "phone" and value.isdecimal():
        from decoding.matching.kinds.phone import ways_to_dial

        yield from ways_to_dial(value, has_country="+" in entry)


def could_allow(kind: Kind, entry: str) -> bool:
    """Whether the entry is a value of the kind, or has something like one among its words."""
    has_value = {"email": r"[^\s*]@[^\s*]+\.[^\s*]", "secret": r"[\w-]{16}"}.get(kind, r"\d(?:\W*\w){6}")
    return any(values_of(kind, entry)) or ("*" not in entry and bool(re.search(has_value, entry)))


def holds(kind: Kind, entry: str, written: str) -> bool:
    """Whether a longer entry, such as `write to help@example.org`, has exactly this value among its words."""
    value = value_of(kind, written)
    if kind in ("email", "secret"):
        return bool(re.search(rf"(?<![\w.+-]){re.escape(value)}(?![.-]?\w)", entry.lower()))
    return value in value_of(kind, entry)
