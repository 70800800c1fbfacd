"""Writes a schema as rules that take an object's keys in any order, each once, in JSON or in a family's own notation.

llguidance's JSON keeps the schema's order, so a model that began with a later key could never write an earlier one.
Here, it is left only the values that hold no object.
"""

import json
from collections.abc import Callable, Iterator
from typing import Any, NamedTuple

from decoding.parts.formats import Pairs
from decoding.parts.modes import CONSTANTS, CONTAINER_STARTS, SCALARS
from deployments.tokenizer.chat.lark import ANY_BYTES, Rules, either, quoted, sequence, until
from deployments.tokenizer.chat.layout import Schema
from deployments.tokenizer.chat.raw_strings import raw_string
from deployments.tokenizer.chat.schemas import Branches, InexactError, closed, rule_of, without_patterns

MOST_TRACKED_KEYS = 64  # A rule's parameter has a bit for each key that has been written. Later keys could repeat.

_JSON_KEY = r'/"([^"\\\x00-\x1f]|\\["\\bfnrt])*"/'
_BARE_KEY = r"/[\w$@.+\/-]+( [\w$@.+\/-]+)*/"


class Members(NamedTuple):
    """How an object's keys and values are written."""

    spell: Callable[[str], str]  # a key
    any_key: str
    pair: Callable[[str, Any], str]  # from the key's lexeme and the value's schema
    separator: str


class Values:
    """The rules for one schema. With `keeps_order`, keys that are all required come in the schema's order."""

    def __init__(
        self, rules: Rules, place: str, root: Schema, is_strict: bool, pairs: Pairs | None, keeps_order: bool = False
    ) -> None:
        self._rules, self._place, self._root, self._is_strict = rules, place, root, is_strict
        self._pairs, self._keeps_order = pairs, keeps_order
        self._quote = pairs.quote if pairs else ""
        self.branches = Branches(root, is_strict)
        self._names: dict[str, str] = {}
        self._colon, self._comma = rules.add(sequence("~:~")), rules.add(sequence("~,~"))
        self._json = Members(_as_json, _JSON_KEY, self._json_pair, self._comma)

    def objects(self) -> list[Schema]:
        """The forms that a function's arguments may have."""
        objects = [closed(each) for each in self.branches(self._root) if each["type"] == "object"]
        return objects or [{"type": "object"}]

    def arguments(self) -> str:
        """In a family's notation, this ends before `Pairs.end`."""
        if not self._pairs:
            return either(map(self._object, self.objects()))
        return either(self._members(each, self._notation(self._pairs)) for each in self.objects())

    def value(self, schema: Any) -> str:
        text = json.dumps(schema)
        if name := self._names.get(text):
            return name
        if '"$ref"' in text or text in ("{}", "true"):  # It may hold itself, so it needs its name first.
            self._names[text] = name = self._rules.new()
            self._rules.bodies[name] = self._any_of(self.branches(schema))
            return name
        try:
            self._names[text] = self._rules.add(self._any_of(self.branches(schema)))
        except InexactError:
            if self._quote:
                raise
            self._names[text] = self._leaf(schema)
        return self._names[text]

    def _any_of(self, branches: list[Schema]) -> str:
        if not branches:
            self.branches.give_up("a value that nothing can satisfy")
            return self.value({})
        return either(map(self._branch, branches))

    def _branch(self, branch: Schema) -> str:
        if not self._quote:
            text = json.dumps(branch)
            if not any(keyword in text for keyword in ('"properties"', '"$ref"', '"nullable"')):
                return self._leaf(branch)
        if branch["type"] == "object":
            return self._object(branch)
        if branch["type"] == "array":
            return self._array(branch)
        if branch["type"] == "string" and self._quote:
            return f"{sequence(self._quote)} {self._raw(branch, self._quote)}"
        return either([self._leaf(branch), *_constants(branch)])

    def _leaf(self, schema: Schema) -> str:
        if self._is_strict:
            return self._rules.tried(self._place, rule_of(schema))
        looser = (schema, without_patterns(schema), {"type": schema["type"]})
        return self._rules.tried(self._place, *(rule_of(each, is_strict=False) for each in looser))

    def _object(self, branch: Schema) -> str:
        members = self._notation(self._pairs) if self._pairs and self._quote else self._json
        return f'"{{" gap {self._members(branch, members)} gap "}}"'

    def _array(self, branch: Schema) -> str:
        first, rest = branch.get("prefixItems", []), branch.get("items", True)
        most = branch.get("maxItems") if self.branches(rest) else min(len(first), branch.get("maxItems", len(first)))
        items = [self.value(each) for each in first[:most]]
        least = max(branch.get("minItems", 0), len(items))
        if most is not None and most < least:
            self.branches.give_up("an array that nothing can satisfy")
            least = most = max(most, len(items))
        if most is not None and most <= len(items):
            return f'"[" gap {f" {self._comma} ".join(items)} gap "]"'
        items = items or [self.value(rest)]
        counts = max(least - len(items), 0), "" if most is None else most - len(items)
        more = f"({self._comma} {self.value(rest)}){{{counts[0]},{counts[1]}}}" if counts[1] != 0 else ""
        return f'"[" gap ({f" {self._comma} ".join(items)} {more} gap){"" if least else "?"} "]"'

    def _members(self, branch: Schema, members: Members) -> str:
        for keyword in branch.keys() & {"patternProperties", "minProperties", "maxProperties"}:
            self.branches.give_up(keyword)
        listed, others = branch.get("properties", {}), schema_of_other_keys(branch)
        required = list(dict.fromkeys(branch.get("required", ())))
        if len(required) > MOST_TRACKED_KEYS:
            self.branches.give_up(f"more than {MOST_TRACKED_KEYS} required keys")
        optional = [key for key in listed if key not in required and self.branches(listed[key])]
        is_in_order = self._keeps_order and not optional
        keys = list(dict.fromkeys([*filter(required.__contains__, listed), *required, *optional]))
        pairs = [members.pair(quoted(members.spell(key)), listed.get(key, others)) for key in keys]
        pairs, repeatable = (pairs, []) if is_in_order else (pairs[:MOST_TRACKED_KEYS], pairs[MOST_TRACKED_KEYS:])
        if self.branches(others):
            taken = either(quoted(members.spell(key)) for key in (*listed, *required))
            other_key = self._rules.lexeme(f"{members.any_key} & ~{taken}" if listed or required else members.any_key)
            repeatable.append(members.pair(other_key, others))
        extra = self._rules.add(either(repeatable)) if repeatable else ""
        more = self._rules.add(f"({members.separator} {extra})*") if extra else '""'
        if is_in_order and pairs:
            return f"{f' {members.separator} '.join(pairs)} {more}"
        return self._in_any_order(pairs, min(len(required), MOST_TRACKED_KEYS), members.separator, extra, more)

    def _in_any_order(self, pairs: list[str], required: int, separator: str, extra: str, more: str) -> str:
        """The required pairs are listed first."""
        if not pairs:
            return f"({extra} {more})?" if extra else '""'
        # A rule's parameter has a bit for each pair that has been written.
        one, rest = self._rules.new(is_parametric=True), self._rules.new(is_parametric=True)
        ways = (f"{pair} {rest}::set_bit({bit}) %if bit_clear({bit})" for bit, pair in enumerate(pairs))
        self._rules.bodies[one] = " | ".join(ways)
        may_end = f"%if is_ones([0:{required}])" if required else ""
        self._rules.bodies[rest] = f"{more} {may_end} | {more} {separator} {one}::_ %if not(is_ones([0:{len(pairs)}]))"
        firsts = [f"{one}::0x0", *[f"{extra} {rest}::0x0"] * bool(extra), *['""'] * (not required)]
        return self._rules.add(" | ".join(firsts))

    def _json_pair(self, key: str, schema: Any) -> str:
        return self._rules.add(f"{key} {self._colon} {self.value(schema)}")

    def _notation(self, pairs: Pairs) -> Members:
        def pair(key: str, schema: Any) -> str:
            if pairs.after_value:
                tagged = self._rules.add(self._tagged(schema, pairs))
                return self._rules.add(f"{sequence(pairs.before_key)} {key} {tagged}")
            values = [self.value(schema), *(each for branch in self.branches(schema) for each in _constants(branch))]
            return self._rules.add(f'{key} {sequence(pairs.after_key)} " "? {either(values)}')

        return Members(str, _BARE_KEY, pair, self._rules.add(sequence(pairs.between)))

    def _tagged(self, schema: Any, pairs: Pairs) -> str:
        """A value between two tags, with the end of its key's tag."""
        branches = self.branches(schema)
        if not branches:
            self.branches.give_up("a value that nothing can satisfy")
            branches = self.branches({})
        strings = [each for each in branches if each["type"] == "string"]
        others = [each for each in branches if each["type"] != "string"]
        scalars, excluded = list[str](), ""
        if strings and not pairs.after_string_key:  # The lexer could not tell these from a string, so they join it.
            scalars = [self._scalar(each) for each in others if each["type"] in SCALARS]
            others = [each for each in others if each["type"] in CONTAINER_STARTS]
            excluded = "".join(f" & ~(/{CONTAINER_STARTS[each['type']]}/ {ANY_BYTES})" for each in others)
        raw = [self._raw(each, pairs.after_value, pairs.padding, scalars, excluded) for each in strings]
        values = [text for each in others for text in (self._branch(each), *_constants(each))]
        ways = [f"{self._after_key(pairs.after_string_key or pairs.after_key)} {either(raw)}"] if raw else []
        if values:
            ways.append(f"{self._after_key(pairs.after_key)} {either(values)} {sequence('~' + pairs.after_value)}")
        return " | ".join(ways)

    def _after_key(self, marker: str) -> str:
        padding = self._pairs.padding if self._pairs else ""
        return self._rules.lexeme(f"{quoted(marker)} {quoted(padding)}?") if padding else sequence(marker)

    def _scalar(self, branch: Schema) -> str:
        if len(branch) > 1:
            self.branches.give_up("a value that may be a string or a limited number")
        return f"/{SCALARS[branch['type']]}/"

    def _raw(
        self, branch: Schema, marker: str, padding: str = "", scalars: list[str] | None = None, excluded: str = ""
    ) -> str:
        def ended(schema: Schema) -> tuple[str, str]:
            text = either([f"{raw_string(schema)}{excluded}", *(scalars or ())])
            return until(text, marker, padding * (len(schema) > 1))  # Free text takes in the padding.

        looser = [branch] if self._is_strict else [branch, without_patterns(branch), {"type": "string"}]
        return f"{self._rules.tried(self._place, *(ended(each)[0] for each in looser))} {ended(branch)[1]}"


def schema_of_other_keys(branch: Schema) -> Any:
    others = branch.get("additionalProperties", True)
    return {"anyOf": [*branch["patternProperties"].values(), others]} if "patternProperties" in branch else others


def _as_json(key: str) -> str:
    return json.dumps(key, ensure_ascii=False)


def _constants(branch: Schema) -> Iterator[str]:
    """Templates that print a value as Python does have taught their models `True` and `None`."""
    allowed = branch.get("enum", {"boolean": [True, False], "null": [None]}.get(branch["type"], []))
    is_constant = branch["type"] in ("boolean", "null")
    return (quoted(name) for name, text in CONSTANTS.items() if is_constant and json.loads(text) in allowed)
