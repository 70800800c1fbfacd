"""Reads a client's JSON schema. A strict one may be made stricter here, and never looser."""

import json
from collections.abc import Iterator
from typing import Any
from urllib.parse import unquote

from deployments.tokenizer.chat.layout import Schema, Tool
from deployments.tokenizer.errors import bad_field

DEEPEST = 100
MOST_BRANCHES = 256
LARGEST_EXACT_INTEGER = 2**53  # llguidance reads numbers as doubles.
STYLE = {
    "whitespace_pattern": r"\x20|\n[\x20\t]{0,24}",  # Unbounded, small models pad for ever.
    "json_allowed_escapes": 'nrbtf\\"',  # Without \u, a character has one spelling.
}
_NUMBER_KEYWORDS = ("minimum", "maximum", "exclusiveMinimum", "exclusiveMaximum", "multipleOf")
KEYWORDS = {
    "object": ("properties", "required", "additionalProperties", "patternProperties", "minProperties", "maxProperties"),
    "array": ("items", "prefixItems", "additionalItems", "minItems", "maxItems"),
    "string": ("minLength", "maxLength", "pattern", "format"),
    "number": _NUMBER_KEYWORDS,
    "integer": _NUMBER_KEYWORDS,
    "boolean": (),
    "null": (),
}
"""Those that can be enforced on each type, besides `enum`."""

_ENFORCED = {"type", "enum", *(keyword for keywords in KEYWORDS.values() for keyword in keywords)}
_TYPES = {dict: "object", list: "array", str: "string", float: "number", int: "integer", bool: "boolean"}
_FORMS: dict[str, type] = {
    **dict.fromkeys(("properties", "patternProperties"), dict),
    **dict.fromkeys(("enum", "prefixItems"), list),
    **dict.fromkeys(("pattern", "format"), str),
    **dict.fromkeys(("minItems", "maxItems", "minLength", "maxLength"), int),
}
_CONDITIONAL = {"then", "else", "dependentSchemas", "dependencies"}
_DATA = ("const", "enum")
_LIMITS = {"maximum": 1, "exclusiveMaximum": 1, "minimum": -1, "exclusiveMinimum": -1}


class InexactError(Exception):
    """Bridle's own rules cannot enforce all of a strict schema. The argument says what is in the way."""


def rule_of(schema: Schema, is_strict: bool = True) -> str:
    style = STYLE if is_strict else STYLE | {"lenient": True}
    return "%json " + json.dumps(schema | {"x-guidance": style}, ensure_ascii=False, separators=(",", ":"))


def prepared(place: str, schema: Schema, is_strict: bool) -> Schema:
    """Without its prose, which would travel with every step."""
    if is_strict and "x-guidance" in schema:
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
            is_needed = is_data or _LIMITS.get(key, 0) * value < 0
            if is_needed and is_strict:
                raise bad_field(place, "it needs an integer beyond 2^53, which cannot be matched exactly; use a string")
            return _LIMITS[key] * LARGEST_EXACT_INTEGER if key in _LIMITS and not is_needed else value
        return value

    result: Schema = walk(schema, "", 0, False)
    return result


def arguments_schema(tool: Tool) -> Schema:
    schema = {"type": "object"} | prepared(tool.place, tool.parameters or {"properties": {}}, tool.is_strict)
    if "object" not in (_listed(schema["type"]) or [schema["type"]]):
        raise bad_field(tool.place, 'a function\'s arguments are an object, so its type must be "object"')
    return schema | {"type": "object"}


def closed(branch: Schema) -> Schema:
    """A function that only lists its arguments has no use for others, and small models invent them."""
    if "properties" not in branch or branch.keys() & {"additionalProperties", "patternProperties"}:
        return branch
    properties = branch["properties"] | {key: _of_key(branch, key) for key in branch.get("required", ())}
    return branch | {"properties": properties, "additionalProperties": False}


def without_key(schema: Schema, key: str) -> Schema:
    others = schema.get("allOf", [])
    return schema | {"allOf": [*others, {"properties": {key: False}}]} if isinstance(others, list) else schema


def without_patterns(value: Any) -> Any:
    if isinstance(value, dict):
        kept = (name for name, item in value.items() if not (name == "pattern" and isinstance(item, str)))
        return {name: without_patterns(value[name]) for name in kept}
    return list(map(without_patterns, value)) if isinstance(value, list) else value


def has_optional_keys(value: Any) -> bool:
    if not isinstance(value, dict):
        return isinstance(value, list) and any(map(has_optional_keys, value))
    properties, required = value.get("properties"), value.get("required")
    is_optional = isinstance(properties, dict) and not all(key in _listed(required) for key in properties)
    return is_optional or any(map(has_optional_keys, value.values()))


def target_of(reference: Any, root: Schema) -> Any:
    """None unless the reference is a path within the schema."""
    if not isinstance(reference, str) or not (reference == "#" or reference.startswith("#/")):
        return None
    target: Any = root
    for name in unquote(reference).split("/")[1:]:
        members = {str(at): item for at, item in enumerate(target)} if isinstance(target, list) else target
        target = members.get(name.replace("~1", "/").replace("~0", "~")) if isinstance(members, dict) else None
    return target


class Branches:
    """Rewrites a schema as alternatives that each have one type, and no `$ref`, `allOf`, `anyOf` or `oneOf`."""

    def __init__(self, root: Schema, is_strict: bool) -> None:
        self._root, self._is_strict, self._work = root, is_strict, 0

    def __call__(self, schema: Any) -> list[Schema]:
        return [branch for each in self._flat(schema, ()) for branch in _by_type(each)]

    def give_up(self, what: str) -> None:
        """A schema that is not strict goes on without what cannot be enforced."""
        if self._is_strict:
            raise InexactError(what)

    def _flat(self, schema: Any, references: tuple[str, ...]) -> list[Schema]:
        if not isinstance(schema, dict):
            return [] if schema is False else [{}]
        self._spend(1)
        factors = [self._flat(each, references) for each in _listed(schema.get("allOf"))]
        for keyword in ("anyOf", "oneOf"):  # llguidance has seen that a strict schema's `oneOf` cannot overlap.
            if choices := _listed(schema.get(keyword)):
                factors.append([branch for each in choices for branch in self._flat(each, references)])
        if "$id" in schema and schema is not self._root:
            self.give_up("a schema with its own $id")
        if (reference := schema.get("$ref")) is not None:
            if reference in references or (target := target_of(reference, self._root)) is None:
                self.give_up(f"the reference {reference!r:.100}")
            else:
                factors.append(self._flat(target, (*references, reference)))
        if "const" in schema:
            factors.append([{"enum": [schema["const"]]}])
        branches = [_well_formed(schema)]
        for factor in factors:
            if len(branches) * len(factor) > MOST_BRANCHES and len(branches) > 1:
                self.give_up("so many alternatives")
            else:
                branches = [self._both(first, second) for first in branches for second in factor]
        is_nullable = schema.get("nullable") is True and not self._is_strict  # OpenAPI's, unknown to JSON Schema
        return [*branches, {"type": ["null"]}] if is_nullable else branches

    def _both(self, first: Schema, second: Schema) -> Schema:
        both = first | second
        for keyword in (keyword for keyword in first if first[keyword] != both[keyword]):
            ours, theirs = first[keyword], second[keyword]
            if keyword == "type":
                both[keyword] = [each for each in KEYWORDS if _has_type(ours, each) and _has_type(theirs, each)]
            elif keyword == "enum":
                self._spend(len(ours) * len(theirs) // 100)
                both[keyword] = [each for each in ours if each in theirs]
            elif keyword == "required":
                both[keyword] = list(dict.fromkeys(ours + theirs))
            elif keyword in ("items", "additionalProperties"):
                both[keyword] = _all_of(ours, theirs)
            elif keyword != "properties":
                self.give_up(f"two values of {keyword}")
        if first and second and both.keys() & {"patternProperties", "prefixItems"}:
            self.give_up("patternProperties or prefixItems in a combination of schemas")
        if first and second and (keys := first.get("properties", {}) | second.get("properties", {})):
            self._spend(len(keys))
            both["properties"] = {key: _all_of(_of_key(first, key), _of_key(second, key)) for key in keys}
        return both

    def _spend(self, work: int) -> None:
        self._work += work
        if self._work > 20_000:
            raise RecursionError


def _well_formed(schema: Schema) -> Schema:
    """Its enforceable keywords. One that has the wrong form is left out; llguidance has refused it if it is strict."""
    kept = {keyword: value for keyword, value in schema.items() if keyword in _ENFORCED}
    if isinstance(kept.get("items"), list):  # The older drafts' way to write a tuple.
        kept |= {"prefixItems": kept["items"], "items": kept.get("additionalItems", True)}
    kept.pop("additionalItems", None)
    if schema.keys() & _CONDITIONAL:  # These may ask for keys that `properties` does not list.
        kept.setdefault("additionalProperties", True)
    kept = {keyword: value for keyword, value in kept.items() if isinstance(value, _FORMS.get(keyword, object))}
    if "required" in kept:
        kept["required"] = [key for key in _listed(kept["required"]) if isinstance(key, str)]
    named = [kept.get("type")] if isinstance(kept.get("type"), str) else _listed(kept.get("type"))
    kept["type"] = [each for each in KEYWORDS if each in named]
    return {keyword: value for keyword, value in kept.items() if keyword != "type" or value}


def _by_type(schema: Schema) -> Iterator[Schema]:
    types = schema.get("type", ["object"] if "properties" in schema else list(KEYWORDS))
    for type_ in types:
        branch = {"type": type_} | {keyword: schema[keyword] for keyword in KEYWORDS[type_] if keyword in schema}
        if type_ == "integer" and "number" in types:
            continue
        if "enum" not in schema:
            yield branch
        elif values := [each for each in schema["enum"] if _has_type([type_], _TYPES.get(type(each), "null"))]:
            yield from map(_only, values) if type_ in ("object", "array") else [branch | {"enum": values}]


def _only(value: Any) -> Schema:
    if isinstance(value, list):
        items = [{"const": each} for each in value]
        return {"type": "array", "prefixItems": items, "items": False, "minItems": len(value)}
    properties = {key: {"const": each} for key, each in value.items()}
    return {"type": "object", "properties": properties, "required": list(value), "additionalProperties": False}


def _has_type(types: list[str], type_: str) -> bool:
    return type_ in types or (type_ == "integer" and "number" in types)


def _of_key(schema: Schema, key: str) -> Any:
    return schema.get("properties", {}).get(key, schema.get("additionalProperties", True))


def _all_of(first: Any, second: Any) -> Any:
    if first is False or second is False:
        return False
    return first if second in (True, {}, first) else second if first in (True, {}) else {"allOf": [first, second]}


def _listed(value: Any) -> list[Any]:
    return value if isinstance(value, list) else []


def _is_data(name: str, parent: str) -> bool:
    """Under `properties` and the like, `enum` is only a name."""
    return name in _DATA and parent not in ("properties", "$defs", "definitions")
