"""Writes a layout as a grammar.

Each part of a reply is one unbroken run of the model's text, and no text follows a call. So the reader is never given
two pieces joined that the rules saw apart.
"""

import json
from collections.abc import Iterator
from hashlib import sha256
from threading import Lock
from typing import NamedTuple

from cachetools import LRUCache

from decoding.parts.formats import NAME_CHARACTERS, CallFormat, Thinking
from decoding.parts.syntax import Syntax, ValueTypes
from deployments.tokenizer.chat.checker import TOO_COSTLY, Checker
from deployments.tokenizer.chat.lark import (
    ANY_BYTES,
    ANY_TEXT,
    GAP,
    Ladder,
    Rules,
    either,
    quoted,
    sequence,
    until,
    without,
)
from deployments.tokenizer.chat.layout import Answer, Layout, Schema, Tool
from deployments.tokenizer.chat.raw_strings import lexeme_of
from deployments.tokenizer.chat.requirements import requirements_of
from deployments.tokenizer.chat.schemas import (
    InexactError,
    arguments_schema,
    has_optional_keys,
    prepared,
    rule_of,
    without_key,
)
from deployments.tokenizer.chat.values import Values, schema_of_other_keys
from deployments.tokenizer.errors import bad_field

CHARACTERS_KEPT = 2**24
_SPACE = r"/[ \t\n]*/"


class Structure(NamedTuple):
    """What the sampler is told of a layout."""

    grammar: str | None  # None where any text will do
    required: tuple[tuple[str, ...], ...]
    syntax: Syntax | None  # None where the whole reply is content


class Structures:
    """Remembers its results, since an agent sends the same tools on every turn."""

    def __init__(self, checker: Checker) -> None:
        self._checker, self._lock = checker, Lock()
        self._kept: LRUCache[bytes, Structure] = LRUCache(CHARACTERS_KEPT, lambda each: 4096 + len(each.grammar or ""))

    def __call__(self, layout: Layout) -> Structure:
        """Raises `ApiError` if the client's schemas cannot be followed."""
        syntax = layout.syntax
        if not (layout.answer or syntax.calls or (syntax.thinking and syntax.thinking.answer_openers)):
            return Structure(None, (), syntax if syntax.thinking else None)
        key = sha256(json.dumps(list(vars(layout).values())).encode()).digest()
        with self._lock:
            structure = self._kept.get(key)
        if structure is None:
            structure = self._written(layout)
            with self._lock:
                self._kept[key] = structure
        return structure

    def _written(self, layout: Layout) -> Structure:
        strict = [Ladder(each.place, (rule_of(arguments_schema(each)),)) for each in layout.tools if each.is_strict]
        if (answer := layout.answer) and answer.kind == "json" and answer.is_strict:
            strict.append(Ladder(answer.place, (rule_of(prepared(answer.place, answer.value, True)),)))
        self._checker.check(strict)
        try:
            return _Reply(layout, in_schemas_order=False).structure(self._checker)
        except InexactError:
            return _Reply(layout, in_schemas_order=True).structure(self._checker)


class _Reply:
    """With `in_schemas_order`, strict JSON is left to llguidance, which can enforce more but fixes the keys' order."""

    def __init__(self, layout: Layout, in_schemas_order: bool) -> None:
        self._layout, self._in_schemas_order, self._rules = layout, in_schemas_order, Rules()
        self._thinking, self._calls = layout.syntax.thinking, layout.syntax.calls
        self._value_types: list[ValueTypes] = []

    def structure(self, checker: Checker) -> Structure:
        layout, rules = self._layout, self._rules
        rules.bodies["start"] = self._start(self._body())
        verdicts = checker.climb(list(rules.ladders.values()))
        for (name, ladder), (step, problem) in zip(rules.ladders.items(), verdicts, strict=True):
            if problem:
                raise bad_field(ladder.place, problem) if self._in_schemas_order else InexactError(problem)
            rules.bodies[name] = ladder.steps[step]
        if layout.tools or (layout.answer and layout.answer.kind == "json"):
            checker.check_whole(layout.answer.place if layout.answer else "tools", rules.source())
        syntax = layout.syntax._replace(
            calls=self._calls if layout.tools else None,
            has_fixed_answer=layout.answer is not None,
            value_types=tuple(self._value_types),
        )
        return Structure(rules.source(), requirements_of(layout), syntax if syntax.thinking or syntax.calls else None)

    def _start(self, body: str) -> str:
        thinking, start = self._thinking, self._layout.syntax.start
        if not thinking or start in ("body", "content"):
            return body
        thought = f"{self._ended(ANY_TEXT, thinking.closer)} /\\n{{1,3}}/?"
        if thinking.answer_openers:
            thought += f" ({sequence(thinking.opener)} {thought})*"
        return f"({self._spaced(thinking.opener)} {thought})? {body}" if start == "may think" else f"{thought} {body}"

    def _body(self) -> str:
        layout, calls, is_begun = self._layout, self._calls, self._layout.syntax.start == "content"
        if self._thinking and self._thinking.answer_openers:
            return self._messages(self._thinking)
        text, ways = self._free_text(), []
        if layout.answer and not layout.must_call:
            ways.append(self._answer(layout.answer))
        elif not layout.must_call:
            ways.append(self._rules.lexeme(without(text, calls.opener) if calls else text))
        if calls and layout.tools:
            every_call = self._rules.add(self._every_call(calls))
            ways += [every_call] * (calls.may_be_bare and not is_begun)
            is_free = not (layout.must_call or layout.answer)
            ways.append(f"{self._ended(text, calls.opener) if is_free else self._spaced(calls.opener)} {every_call}")
        return self._rules.add(either(ways))

    def _messages(self, thinking: Thinking) -> str:
        """Where each message has a header. No header that the model begins for text may have to end as a call's."""
        layout, calls, start = self._layout, self._calls, self._layout.syntax.start
        header, call, early_calls = either(map(sequence, thinking.answer_openers)), list[str](), list[str]()
        if calls and layout.tools:
            rest = self._rules.add(self._every_call(calls._replace(before_name=("",))))
            for each in calls.before_name:
                is_like_thinking = thinking.opener.startswith(each.partition(" ")[0] or each)
                (early_calls if is_like_thinking else call).append(f"{sequence(each)} {rest}")
        early_calls *= start not in ("body", "content")
        if layout.must_call:
            ways = [f"{self._spaced(thinking.closer)} {either(call)}"] if start == "content" else call
        elif layout.answer:
            answer = self._answer(layout.answer)
            ways = [answer] if start == "content" else [f"{header} {answer}", *call]
        else:
            text, lead = self._rules.lexeme(without(ANY_TEXT, thinking.closer)), self._ended(ANY_TEXT, thinking.closer)
            messages = f"({sequence(thinking.answer_openers[-1])} {lead})* {either([f'{header} {text}', *call])}"
            ways = [text, f"{lead} {messages}"] if start == "content" else [messages]
        return self._rules.add(either([*ways, *early_calls]))

    def _free_text(self) -> str:
        """It may not begin with what the splitter would take for thinking or for a call."""
        calls, reserved = self._calls, self._reserved_for_thinking()
        if calls and calls.may_be_bare and "{" in calls.before_name[0] and self._layout.syntax.start != "content":
            name = lexeme_of(f"[{NAME_CHARACTERS}]+")
            head = f"{sequence(calls.before_name[0])} {name} {sequence(calls.after_name[0])}"
            reserved.append('"{"' if self._layout.tools else head.replace("gap", _SPACE))
        return " & ".join([ANY_TEXT, *(f"~({_SPACE} {each} {ANY_BYTES})" for each in reserved)])

    def _reserved_for_thinking(self) -> list[str]:
        opener = self._thinking.opener if self._thinking and self._layout.syntax.start == "may think" else ""
        return [quoted(opener)] if opener and opener.isascii() else []

    def _ended(self, text: str, marker: str) -> str:
        lexeme, rest = until(text, marker)
        return f"{self._rules.lexeme(lexeme)} {rest}"

    def _spaced(self, marker: str) -> str:
        """A gap and a marker, as one lexeme. The lexer could not go back to a gap that began like free text."""
        return self._ended(f"{GAP}?", marker)

    def _answer(self, answer: Answer) -> str:
        if answer.kind == "json":
            return self._json_answer(answer)
        if self._layout.tools:
            raise bad_field(
                answer.place, "a reply to it could not be told from a tool call; use json, or send no tools"
            )
        if answer.kind == "regex" and (len(answer.value) - len(answer.value.rstrip("\\"))) % 2:
            raise bad_field(answer.place, "it ends with a lone backslash")
        lexeme = lexeme_of(answer.value) if answer.kind == "regex" else either(map(quoted, answer.value))
        reserved = (f" & ~({_SPACE} {each} {ANY_BYTES})" for each in self._reserved_for_thinking())
        return self._rules.tried(answer.place, lexeme + "".join(reserved))

    def _json_answer(self, answer: Answer) -> str:
        schema = prepared(answer.place, answer.value, answer.is_strict)
        needs_order = answer.is_strict and (self._in_schemas_order or not has_optional_keys(schema))
        if self._layout.tools and self._calls and self._calls.may_be_bare:
            schema = without_key(schema, "parameters") if "{" in self._calls.before_name[0] else schema
        if needs_order:
            return self._rules.tried(answer.place, rule_of(schema))
        try:
            return Values(self._rules, answer.place, schema, answer.is_strict, None, keeps_order=True).value(schema)
        except RecursionError:
            raise InexactError(TOO_COSTLY) if answer.is_strict else bad_field(answer.place, TOO_COSTLY) from None

    def _every_call(self, calls: CallFormat) -> str:
        is_one_piece = len(calls.before_name) == len(calls.after_name) == 1
        before, after = (
            "" if is_one_piece else self._rules.add(either(map(sequence, pieces)))
            for pieces in (calls.before_name, calls.after_name)
        )
        around = (calls.before_name[0], calls.after_name[0]) if is_one_piece else ("", "")
        named = (
            f"{sequence(around[0], tool.name, around[1])} {after} {self._arguments(tool, calls)}"
            for tool in self._layout.tools
        )
        end = f"{sequence(calls.pairs.end) if calls.pairs else ''} {either(map(sequence, calls.after_arguments))}"
        call = self._rules.add(f"{before} {either(named)} {end}")
        is_repeated = calls.between is not None and self._layout.may_call_several
        more = f"({sequence(calls.between or '')} {call})*" if is_repeated else ""
        return f"{sequence(calls.before_first)} {call} {more} {sequence(calls.closer)}"

    def _arguments(self, tool: Tool, calls: CallFormat) -> str:
        schema = arguments_schema(tool)
        if tool.is_strict and self._in_schemas_order and not calls.pairs:
            return self._rules.tried(tool.place, rule_of(schema))
        values = Values(self._rules, tool.place, schema, tool.is_strict, calls.pairs)
        try:
            if calls.pairs and calls.pairs.after_value and not calls.pairs.after_string_key:
                self._value_types += _value_types(tool.name, values)
            return values.arguments()
        except (InexactError, RecursionError) as error:
            if tool.is_strict and not calls.pairs:
                raise InexactError from None
            cause = f"it is strict, and this model's way of writing calls cannot enforce {error}"
            raise bad_field(tool.place, cause if isinstance(error, InexactError) else TOO_COSTLY) from None


def _value_types(tool: str, values: Values) -> Iterator[ValueTypes]:
    objects = values.objects()

    def types_of(key: str | None) -> tuple[str, ...]:
        schemas: list[Schema] = [each.get("properties", {}).get(key, schema_of_other_keys(each)) for each in objects]
        branches = [branch for schema in schemas for branch in values.branches(schema)]
        return tuple(sorted({each["type"] for each in branches or values.branches({} if key else {"type": "string"})}))

    others = types_of(None)
    if others != ("string",):
        yield ValueTypes(tool, None, others)
    for key in dict.fromkeys(key for each in objects for key in each.get("properties", ())):
        if (types := types_of(key)) != others:
            yield ValueTypes(tool, key, types)
