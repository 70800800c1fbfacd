"""Writes a layout as a grammar, in llguidance's form of Lark.

Each part of a reply is one unbroken run of the model's text, and no text follows a call. The parser therefore never
joins two pieces that the guard saw apart.
"""

import json
import re
from collections.abc import Iterable, Sequence
from itertools import groupby

from llguidance import regex_to_lark

from deployments.tokenizer.chat.checker import Checker
from deployments.tokenizer.chat.layout import Answer, Layout
from deployments.tokenizer.chat.schemas import call_schema, prepared, rule_of, without_key
from deployments.tokenizer.errors import bad_field
from model.chat import END_THINK, THINK

# With forcing, a literal would have one legal token, and blocking that token would be a dead end.
OPTIONS = '%llguidance {"no_forcing": true}'
ANY_TEXT = "/(?s:.*)/"


def grammar_of(layout: Layout, checker: Checker) -> str | None:
    """None where any text will do. Raises `ApiError` if the client's schemas cannot be followed."""
    # The guard does not see a special token, so there the grammar must put a gap between thinking and content.
    needs_a_gap = layout.thinking != "none" and END_THINK in layout.special_ids
    if not (layout.answer or layout.tools or needs_a_gap):
        return None
    calls = [(tool.place, rule_of(call_schema(tool, layout.format))) for tool in layout.tools]
    answers = [(layout.answer.place, _answer(layout, layout.answer))] if layout.answer else []
    checker.check(calls + answers)

    may_be_bare = bool(calls) and layout.format.may_be_bare
    reserved = [*_written_think(layout), *["{"] * may_be_bare]
    rules = {"TEXT": f"/{_not_beginning_with(reserved)}/", "GAP": r"/[ \n]{1,2}/"}
    bodies = [] if layout.must_call else [answers[0][1] if answers else "TEXT"]
    if calls:
        rules |= _call_rules(layout, [rule for _, rule in calls])
        bodies += ["opening calls", *["calls"] * may_be_bare]
    rules |= {f"body_{index}": body for index, body in enumerate(bodies)}
    rules["body"] = " | ".join(f"body_{index}" for index in range(len(bodies)))
    rules |= _thinking_rules(layout)
    return "\n".join([OPTIONS, *(f"{name}: {rule}" for name, rule in rules.items())])


def _answer(layout: Layout, answer: Answer) -> str:
    if answer.kind == "json":
        schema = prepared(answer.place, answer.value)
        is_like_a_call = layout.tools and layout.format.may_be_bare
        return rule_of(without_key(schema, layout.format.arguments_key) if is_like_a_call else schema)
    if layout.tools:
        raise bad_field(answer.place, "a reply to it could not be told from a tool call; use json, or send no tools")
    if answer.kind == "regex" and (len(answer.value) - len(answer.value.rstrip("\\"))) % 2:
        raise bad_field(answer.place, "it ends with a lone backslash")
    pattern = answer.value if answer.kind == "regex" else "|".join(map(_escaped, answer.value))
    lexeme = f"/{regex_to_lark(pattern, 'dw')}/"
    reserved = _written_think(layout)
    return f"ANSWER\nANSWER: {lexeme}" + (f" & /{_not_beginning_with(reserved)}/" if reserved else "")


def _call_rules(layout: Layout, calls: Sequence[str]) -> dict[str, str]:
    format_ = layout.format

    def spaced(markers: Iterable[str]) -> str:
        return " ".join(f"GAP? {_marker(layout, marker)}" for marker in markers)

    more = f"({spaced(format_.between)} GAP? call)*" if format_.between and layout.may_call_several else ""
    before = f"{spaced(format_.before)} GAP?" if format_.before else ""
    rules = {f"call_{index}": call for index, call in enumerate(calls)}
    rules["call"] = " | ".join(rules)
    rules["calls"] = f"{before} call {more} {spaced(format_.after)}"
    if layout.must_call or layout.answer:
        rules["opener"] = _marker(layout, format_.opener)
    else:
        rules |= _until("opener", "TEXT", layout, format_.opener)
    return rules | {"opening": "opener" if format_.before else "opener GAP?"}


def _thinking_rules(layout: Layout) -> dict[str, str]:
    if layout.thinking == "none":
        return {"start": "body"}
    thought = r'thought "\n\n"'
    start = f"{thought} body" if layout.thinking == "begun" else f"({_marker(layout, THINK)} {thought})? body"
    return {"start": start} | _until("thought", ANY_TEXT, layout, END_THINK)


def _until(name: str, text: str, layout: Layout, marker: str) -> dict[str, str]:
    """A rule for text up to the first such marker."""
    return {name if marker in layout.special_ids else f"{name}[lazy]": f"{text} {_marker(layout, marker)}"}


def _marker(layout: Layout, marker: str) -> str:
    return f"<[{layout.special_ids[marker]}]>" if marker in layout.special_ids else json.dumps(marker)


def _written_think(layout: Layout) -> list[str]:
    """What text may not begin with, since the parser would take it for thinking."""
    return [THINK] if layout.thinking == "optional" and THINK not in layout.special_ids else []


def _not_beginning_with(prefixes: Sequence[str]) -> str:
    if not prefixes:
        return "(?s:.*)"
    rests = {first: [each[1:] for each in group] for first, group in groupby(sorted(prefixes), lambda each: each[0])}
    branches = [_escaped(first) + _not_beginning_with(rest) for first, rest in rests.items() if "" not in rest]
    return "(" + "|".join([f"[^{_escaped(''.join(rests))}](?s:.*)", *branches]) + ")?"


def _escaped(text: str) -> str:
    return re.sub(r"[^\w ]", lambda found: f"\\x{{{ord(found[0]):x}}}", text)
