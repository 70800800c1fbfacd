"""The texts that a grammar forces into every reply. If one is blocked, the reply can end before it begins."""

import json
from collections.abc import Iterator
from contextlib import suppress
from itertools import islice
from typing import Any

from deployments.tokenizer.chat.layout import Layout, Schema
from deployments.tokenizer.chat.schemas import target_of

MOST_REQUIREMENTS, MOST_OPTIONS = 256, 64
"""They travel with every step. Any that is left out is still found, as a dead end."""


def requirements_of(layout: Layout) -> tuple[tuple[str, ...], ...]:
    """Every reply holds one text from each of these."""
    options: list[list[Any]] = []
    schema = layout.answer.value if layout.answer and layout.answer.kind == "json" and not layout.tools else {}
    if layout.must_call:
        options = [[tool.name for tool in layout.tools]]
        schema = {"type": "object"} | layout.tools[0].parameters if len(layout.tools) == 1 else {}
    with suppress(TypeError, AttributeError):  # A schema that is not strict may be malformed.
        options += islice(_required(schema, schema, set()), MOST_REQUIREMENTS)
    return tuple(
        tuple(json.dumps(text, ensure_ascii=False) for text in texts)
        for texts in options
        if 0 < len(texts) <= MOST_OPTIONS and all(isinstance(text, str) for text in texts)
    )


def _required(schema: Any, root: Schema, seen: set[str]) -> Iterator[list[Any]]:
    if not isinstance(schema, dict):
        return
    if isinstance(reference := schema.get("$ref"), str):
        if reference not in seen and len(seen) < MOST_OPTIONS:
            seen.add(reference)
            yield from _required(target_of(reference, root), root, seen)
        return
    if "const" in schema or "enum" in schema:
        yield [schema["const"]] if "const" in schema else list(schema["enum"])
        return
    parts = list(schema.get("allOf", ()))
    if schema.get("type") == "object":
        yield from ([key] for key in schema.get("required", ()))
        parts += [schema.get("properties", {}).get(key) for key in schema.get("required", ())]
    if schema.get("type") == "array" and schema.get("minItems") and "prefixItems" not in schema:
        parts.append(schema.get("items"))
    for part in parts:
        yield from _required(part, root, seen)
