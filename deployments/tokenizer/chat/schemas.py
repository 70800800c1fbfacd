"""Readies a client's JSON schema for llguidance. A schema may be made stricter here, and never looser."""

import json
from typing import Any

from deployments.tokenizer.chat.formats import ToolFormat
from deployments.tokenizer.chat.layout import Schema, Tool
from deployments.tokenizer.errors import bad_field

DEEPEST = 100
LARGEST_EXACT_INTEGER = 2**53  # llguidance reads numbers as doubles.
STYLE = {
    "whitespace_pattern": r"\x20|\n[\x20\t]{0,24}",  # Unbounded, small models pad for ever.
    "json_allowed_escapes": 'nrbtf\\"',  # Without \u, a character has one spelling.
}
_DATA = ("const", "enum")
_LIMITS = {"maximum": 1, "exclusiveMaximum": 1, "minimum": -1, "exclusiveMinimum": -1}
_PLAIN_OBJECT = {"type", "properties", "required", "$defs", "definitions", "$schema", "$id"}


def rule_of(schema: Schema) -> str:
    return "%json " + json.dumps(schema | {"x-guidance": STYLE}, ensure_ascii=False, separators=(",", ":"))


def prepared(place: str, schema: Schema) -> Schema:
    """Without its prose, which would travel with every step."""
    if "x-guidance" in schema:
        raise bad_field(place, "x-guidance could relax the schema; leave it out")

    def walk(value: Any, key: str, depth: int, is_data: bool) -> Any:
        if depth > DEEPEST:
            raise bad_field(place, f"it is nested more than {DEEPEST} deep")
        if isinstance(value, list):
            return [walk(item, "", depth + 1, is_data) for item in value]
        if isinstance(value, dict):
            return {
                name: walk(item, name, depth + 1, is_data or _is_data(name, key))
                for name, item in value.items()
                if is_data or not (name in ("title", "description") and isinstance(item, str))
            }
        if isinstance(value, int) and abs(value) > LARGEST_EXACT_INTEGER:
            if is_data or _LIMITS.get(key, 0) * value < 0:
                raise bad_field(place, "it needs an integer beyond 2^53, which cannot be matched exactly; use a string")
            return _LIMITS[key] * LARGEST_EXACT_INTEGER if key in _LIMITS else value
        return value

    result: Schema = walk(schema, "", 0, False)
    return result


def call_schema(tool: Tool, format_: ToolFormat) -> Schema:
    arguments = {"type": "object"} | prepared(tool.place, tool.parameters or {"properties": {}})
    if arguments["type"] != "object":
        raise bad_field(tool.place, 'a function\'s arguments are an object, so its type must be "object"')
    if _names_every_key(arguments):  # A function has no use for others, and small models invent them.
        arguments["additionalProperties"] = False
    properties = {"name": {"const": tool.name}, format_.arguments_key: _embedded(arguments)}
    required = list(properties)
    if format_.id_length:
        properties["id"] = {"type": "string", "pattern": f"^[A-Za-z0-9]{{{format_.id_length}}}$"}
    return {"type": "object", "properties": properties, "required": required, "additionalProperties": False}


def without_key(schema: Schema, key: str) -> Schema:
    return {"allOf": [_embedded(schema), {"properties": {key: False}}]}


def _is_data(name: str, parent: str) -> bool:
    """Under `properties` and the like, `enum` is only a name."""
    return name in _DATA and parent not in ("properties", "$defs", "definitions")


def _names_every_key(schema: Schema) -> bool:
    properties, required = schema.get("properties"), schema.get("required", [])
    if not (isinstance(properties, dict) and isinstance(required, list) and schema.keys() <= _PLAIN_OBJECT):
        return False
    return all(isinstance(name, str) and name in properties for name in required)


def _embedded(schema: Schema) -> Schema:
    """With an id of its own, so that `#` in its references still means it. Draft 4 spells the keyword `id`."""
    name = schema.get("$id") or schema.get("id")
    name = name if isinstance(name, str) and "://" in name else "https://bridle.invalid/schema"
    embedded = schema | {"$id": name, "id": name}
    if "$ref" in schema and isinstance(others := schema.get("allOf", []), list):  # Old drafts ignore an id beside it.
        embedded["allOf"] = [*others, {"$ref": embedded.pop("$ref")}]
    return embedded
