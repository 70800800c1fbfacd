"""Some templates rewrite a tool's schema in a notation of their own, and lose parts of it or fail on them."""

import json
import re
from collections.abc import Iterator, Sequence
from functools import lru_cache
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
        tool = json.loads(text)
        function, chat = tool["function"], self._prober.render(sample("user"), [tool])
        schema, properties = function["parameters"], function["parameters"].get("properties")
        if not chat or not isinstance(properties, dict):
            lost, function["parameters"] = schema, {"type": "object", "properties": {}}
        else:
            lost = {key: value for key, value in schema.items() if not _is_shown({key: value}, chat)}
            if "properties" in lost:
                own = (key for key in properties if not _is_shown({"properties": {key: properties[key]}}, chat))
                lost["properties"] = {key: properties[key] for key in own}
        if any(_telling_texts(lost)):
            more = json.dumps(lost, ensure_ascii=False, separators=(",", ":"))
            function["description"] = f"{function['description']} More on its parameters: {more}".lstrip()
        result: Turn = tool
        return result


def _is_shown(schema: Any, chat: str) -> bool:
    return all(word in chat for text in _telling_texts(schema) for word in re.findall(r"[A-Za-z0-9]+", text))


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
