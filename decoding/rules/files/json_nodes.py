"""Parses JSON and JSON Lines into nodes. Comments and trailing commas are allowed."""

import json
import re

from decoding.rules.files.entries import EntryError
from decoding.rules.files.nodes import Node, TreeBuilder

_STRING = r'"(?>(?:[^"\\\n]++|\\.)*)"'
_COMMENT = re.compile(rf"({_STRING})|//.*|(?m:^[ \t]*#.*)|/\*(?s:.*?)(?:\*/|\Z)")
_TRAILING_COMMA = re.compile(rf"({_STRING})|,(?=\s*+[\]}}])")
_TOKEN = re.compile(rf'{_STRING}|[\[\]{{}}\n]|[^\s\[\]{{}},:"]+')
_VALUE_START = re.compile(r"\S")


class NotJsonError(EntryError):
    pass


def parse_json(text: str) -> list[Node]:
    try:
        _validate(text)
    except NotJsonError:
        text = _COMMENT.sub(lambda match: match[1] or "\n" * match[0].count("\n"), text)
        text = _TRAILING_COMMA.sub(lambda match: match[1] or "", text)
        _validate(text)
    # The json module drops line numbers and the spelling of numbers, so the tree is built from the text itself.
    tree, line = TreeBuilder(), 1
    for match in _TOKEN.finditer(text):
        token = match[0]
        if token[0] == '"':
            tree.add(Node(json.loads(token) if "\\" in token else token[1:-1], line))
        elif token == "\n":
            line += 1
        elif token in "[{":
            tree.add(Node([] if token == "[" else {}, line))
        elif token in "]}":
            tree.close()
        else:
            tree.add(Node("" if token in ("null", "NaN") else token, line, is_bare=True))
    return tree.documents


def _validate(text: str) -> None:
    decoder = json.JSONDecoder(object_pairs_hook=len, parse_int=len, parse_float=len)  # `len` discards the values.
    end = 0
    try:
        while start := _VALUE_START.search(text, end):
            _, end = decoder.raw_decode(text, start.start())
    except json.JSONDecodeError as error:
        raise NotJsonError(
            error.lineno,
            f"the JSON is broken at column {error.colno} ({error.msg.removesuffix(' at')}); put each entry in double "
            "quotes with commas between and close every bracket, or use a .txt file with one entry a line",
        ) from None
    except RecursionError:
        raise NotJsonError(1, "the brackets are nested too deeply; save the phrases as one list") from None
