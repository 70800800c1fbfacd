"""Some templates rewrite a tool's schema in a notation of their own, and lose parts of it or fail on them."""

import json
import re
from collections.abc import Iterator, Sequence
from functools import lru_cache
from itertools import count
from typing import Any

from deployments.tokenizer.chat.probes import TOOL, Prober, sample
from model.chat import Turn

TOOLS_KEPT = 1024
LONGEST_KEPT = 2**14


class ToolLister:
    """What the template would lose of a tool is added to the tool's description, as JSON."""

    def __init__(self, prober: Prober) -> None:
        self._prober, self._kept = prober, lru_cache(TOOLS_KEPT)(self._completed)
        chat, parameters = prober.render(sample("user"), [TOOL]), TOOL["function"]["parameters"]  # type: ignore[index]
        self._is_verbatim = any(_bare(text) in _bare(chat) for text in (json.dumps(parameters), repr(parameters)))

    def __call__(self, tools: Sequence[Turn]) -> Sequence[Turn]:
        if self._is_verbatim:
            return tools
        return [(self._kept if len(text) <= LONGEST_KEPT else self._completed)(text) for text in map(json.dumps, tools)]

    def _completed(self, text: str) -> Turn:
        tool: Turn = json.loads(text)
        function, chat = tool["function"], self._prober.render(sample("user"), [tool])
        schema, properties = function["parameters"], function["parameters"].get("properties")
        labelled = _labelled(schema, count())
        if not chat or not isinstance(properties, dict):
            lost = schema if any(_telling_texts(labelled)) else {}
            function["parameters"] = {"type": "object", "properties": {}}
        else:
            chat = self._prober.render(sample("user"), [{**tool, "function": function | {"parameters": labelled}}])
            lost = {key: value for key, value in schema.items() if not _is_shown({key: labelled[key]}, chat)}
            if "properties" in lost:
                own = labelled["properties"].items()
                keys = (key for key, value in own if not _is_shown({"properties": {key: value}}, chat))
                lost["properties"] = {key: properties[key] for key in keys}
        if lost:
            more = json.dumps(lost, ensure_ascii=False, separators=(",", ":"))
            function["description"] = f"{function['description']} More on its parameters: {more}".lstrip()
        return tool


def _labelled(schema: Any, numbers: Iterator[int]) -> Any:
    """With labels for its descriptions and allowed values. A value such as `1` or `+` could be in a chat by chance."""
    if isinstance(schema, list):
        return [_labelled(each, numbers) for each in schema]
    if not isinstance(schema, dict):
        return schema
    labelled: dict[str, Any] = {}
    for keyword, value in schema.items():
        if keyword == "properties" and isinstance(value, dict):
            labelled[keyword] = {key: _labelled(each, numbers) for key, each in value.items()}
        elif keyword == "enum" and isinstance(value, list):
            labelled[keyword] = [f"Label{next(numbers)}x" for _ in value]
        elif keyword == "const" or (keyword == "description" and isinstance(value, str) and value):
            labelled[keyword] = f"Label{next(numbers)}x"
        else:
            labelled[keyword] = _labelled(value, numbers)
    return labelled


def _is_shown(labelled: Any, chat: str) -> bool:
    return all(word in chat for text in _telling_texts(labelled) for word in re.findall(r"\w+", text))


def _telling_texts(schema: Any) -> Iterator[str]:
    """Names of keys, descriptions and allowed values. The grammar sees to the rest, such as bounds."""
    if isinstance(schema, list):
        for each in schema:
            yield from _telling_texts(each)
    for keyword, value in schema.items() if isinstance(schema, dict) else ():
        if keyword == "properties" and isinstance(value, dict):
            yield from value
            yield from _telling_texts(list(value.values()))
        elif keyword == "description" and isinstance(value, str):
            yield value
        elif keyword in ("enum", "const"):
            yield from (each for each in (value if isinstance(value, list) else [value]) if isinstance(each, str))
        else:
            yield from _telling_texts(value)


def _bare(text: str) -> str:
    return "".join(text.split())
