"""Writes tool calls as a family's model would, for a template that does not write them itself."""

import json
import re
from collections.abc import Sequence
from typing import Any

from decoding.parts.formats import CallFormat, Pairs
from model.chat import Turn


def written_calls(calls: Sequence[Turn], format_: CallFormat, follows_text: bool = False) -> str:
    """Each call has an `id`, and a `function` whose `arguments` are parsed."""

    def one(number: int, call: Turn) -> str:
        name, arguments = call["function"]["name"], call["function"]["arguments"]
        if not format_.pairs:
            written = _json(arguments)
        else:
            written = _pairs(arguments if isinstance(arguments, dict) else {"arguments": arguments}, format_.pairs)
        before, after, end = (
            re.sub("[#@]", lambda found: str(number) if found[0] == "#" else call["id"], _spelt(pieces[0]))
            for pieces in (format_.before_name, format_.after_name, format_.after_arguments)
        )
        return f"{before}{name}{after}{written}{end}"

    opener = "" if format_.may_be_bare and not follows_text else format_.opener
    every = _spelt(format_.between or "").join(one(*each) for each in enumerate(calls))
    return opener + _spelt(format_.before_first) + every + _spelt(format_.closer)


def _pairs(arguments: dict[str, Any], pairs: Pairs) -> str:
    def pair(key: str, value: Any) -> str:
        is_raw = isinstance(value, str) and pairs.after_value
        after_key = _spelt((is_raw and pairs.after_string_key) or pairs.after_key)
        written = value if is_raw else _quoted(value, pairs) if pairs.quote else _json(value)
        return pairs.before_key + key + after_key + pairs.padding + written + pairs.padding + pairs.after_value

    return _spelt(pairs.between).join(pair(*each) for each in arguments.items()) + _spelt(pairs.end)


def _quoted(value: Any, pairs: Pairs) -> str:
    if isinstance(value, dict):
        return "{" + _pairs(value, pairs)
    if isinstance(value, list):
        return "[" + ",".join(_quoted(each, pairs) for each in value) + "]"
    return pairs.quote + value + pairs.quote if isinstance(value, str) else _json(value)


def _json(value: Any) -> str:
    return json.dumps(value, ensure_ascii=False)


def _spelt(piece: str) -> str:
    return piece.replace("~", "")
