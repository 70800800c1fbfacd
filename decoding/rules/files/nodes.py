"""The tree that JSON and YAML are both parsed into. Each value keeps its spelling and its line number."""

from typing import NamedTuple

from decoding.rules.files.entries import EntryError

_MOST_NODES = 4_000_000
_DEEPEST = 20


class Node(NamedTuple):
    value: "str | list[Node] | dict[str, Node]"  # A missing value is "".
    line: int
    is_bare: bool = False  # The value had no quotes, so it may be meant as a number.


class TreeBuilder:
    """Builds a tree from a parser's values, which arrive in the order of the file."""

    def __init__(self) -> None:
        self.documents: list[Node] = []
        self._open: list[list[Node] | dict[str, Node]] = [self.documents]
        self._key: str | None = None
        self._keys: dict[str, str] = {}  # Objects repeat the same few keys, so they share one copy of each.
        self._count = 0

    def add(self, node: Node) -> None:
        """A list or object stays open, and takes the values that follow, until `close`."""
        self._count += 1
        if self._count > _MOST_NODES or len(self._open) > _DEEPEST:
            raise EntryError(node.line, "the file holds too much besides its entries; save the phrases alone")
        parent = self._open[-1]
        if isinstance(parent, list):
            parent.append(node)
        elif self._key is not None:
            parent[self._key], self._key = node, None
        elif not isinstance(node.value, str):
            raise EntryError(node.line, "a key is not plain text; put quotes around an entry that holds brackets")
        elif node.value in parent:
            raise EntryError(node.line, "a key is repeated, which would hide its first value; join the two")
        else:
            self._key = self._keys.setdefault(node.value, node.value)
        if not isinstance(node.value, str):
            self._open.append(node.value)

    def close(self) -> None:
        self._open.pop()
