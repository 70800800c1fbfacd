"""Turns a family's format into the splitter's table: in each mode, which markers may come and where they lead."""

import re
from functools import lru_cache
from typing import Literal, NamedTuple

import regex

from decoding.parts.formats import NAME_CHARACTERS, CallFormat, Pairs, Thinking

Kind = Literal["reasoning", "content", "name", "arguments"]

BACK, BY_TYPE = "back", "by type"
"""Two special targets: return to the mode on top of the stack, or choose a mode by the key that was just read."""

CONSTANTS = {"True": "true", "False": "false", "None": "null"}
SCALARS = {
    "null": "null|None",
    "boolean": "true|false|True|False",
    "integer": "-?(?:0|[1-9][0-9]{0,30})",
    "number": r"-?(?:0|[1-9][0-9]{0,30})(?:\.[0-9]{1,30})?(?:[eE][-+]?[0-9]{1,3})?",
}
CONTAINER_STARTS = {"array": r'\[[ \n\[\]{"0-9-]', "object": r'\{[ \n"}]'}
"""Where a value with no quotes may be a string or something else, these and `SCALARS` tell which it is."""

_GAP = r"[ \t\n]{0,64}"
_WILDCARDS = {"#": "[0-9]{1,4}", "@": "[A-Za-z0-9]{9}"}


class Exit(NamedTuple):
    pattern: str
    target: str
    shown: str | None = ""  # what the reader gets for the matched text; None for that text itself
    then: str = ""  # the mode to go back to from the target
    ahead: str = ""  # must follow the pattern, and is left for the target to read


class Mode(NamedTuple):
    kind: Kind | None  # of the part that it is in
    exits: tuple[Exit, ...]
    pattern: "regex.Pattern[str]"  # has a group for each exit
    text: Literal["plain", "trimmed", "raw"] | None  # how the text before an exit is shown; None where none may come
    otherwise: Exit  # taken where no text may come and no exit fits


def pattern_of(*alternatives: str) -> str:
    """A last gap is left to the next mode, since a match must not depend on how much text has come."""

    def one(piece: str) -> str:
        words = re.split(r"[\s~]+", piece.rstrip(" \n~"))
        return _GAP.join("".join(_WILDCARDS.get(each) or regex.escape(each) for each in word) for word in words)

    return f"(?:{'|'.join(map(one, alternatives))})"


class Modes(dict[str, Mode]):
    def __init__(self, thinking: Thinking | None, calls: CallFormat | None, has_fixed_answer: bool) -> None:
        self.calls = calls
        self._text("done", None, "plain")
        self._text("lost", None, "plain")  # The text has left the format, which a grammar never lets it do.
        if thinking:
            opener = Exit(pattern_of("~" + thinking.opener), "before thought")
            self._markup("may think", None, opener, otherwise="body")
            self._markup("before thought", None, Exit(r"\n+", "before thought"), otherwise="thought")
            self._text("thought", "reasoning", "trimmed", *_ends_of_thought(thinking, calls))
            self._markup("after thought", None, Exit(r"\n+", "after thought"), otherwise="body")
        self._add_body(thinking, calls, has_fixed_answer)
        if calls:
            self._add_calls(calls)
            self._add_json()
        if calls and calls.pairs:
            self._add_pairs(calls.pairs)

    def for_value(self, types: tuple[str, ...]) -> str:
        """The mode for a value that would have no quotes if it were a string."""
        assert self.calls and self.calls.pairs  # noqa: PT018
        if "string" not in types:
            return "value"
        if (name := f"value of {types}") not in self:
            end = _end_of_value(self.calls.pairs)
            others = [f"(?:{SCALARS[each]}){end}" for each in types if each in SCALARS]
            others += [CONTAINER_STARTS[each] for each in types if each in CONTAINER_STARTS]
            exits = (Exit("", "value", ahead=other) for other in others)
            self._markup(name, "arguments", *exits, otherwise=Exit("", "raw", '"'))
        return name

    def _add_body(self, thinking: Thinking | None, calls: CallFormat | None, has_fixed_answer: bool) -> None:
        answer_openers = thinking.answer_openers if thinking else ()
        exits = [Exit(pattern_of(*answer_openers), "content")] if answer_openers else []
        if calls:
            exits.append(Exit(pattern_of("~" + calls.opener), "calls"))
        if calls and calls.may_be_bare:
            head = f"{pattern_of(*calls.before_name)}[{NAME_CHARACTERS}]{{1,256}}{pattern_of(*calls.after_name)}"
            exits.append(Exit("", "calls", ahead=head))
        self._markup("body", None, *exits, otherwise="lost" if answer_openers else "content")
        more = [_next_message(thinking, answer_openers, "content")] if thinking and answer_openers else []
        if calls and not has_fixed_answer:
            ahead = pattern_of(*calls.before_name) if more else ""
            self._text("content", "content", "trimmed", *more, Exit(pattern_of(calls.opener), "calls", ahead=ahead))
        else:
            self._text("content", "content", "plain", *more)

    def _add_calls(self, calls: CallFormat) -> None:
        self._spaced("calls", None, _step(calls.before_first, "call"))
        self._spaced("call", None, Exit(_tight(*calls.before_name), "name"))
        after_name = pattern_of(*calls.after_name)
        ahead = "" if calls.after_name[0].strip("~") else f"[^{NAME_CHARACTERS}]"
        into = ("first pair", "{", "after call") if calls.pairs else ("before json", "", "")
        self._text("name", "name", "plain", Exit(after_name, *into, ahead=ahead))
        self._spaced("before json", None, Exit(r"\{", "json", None, then="after call"))
        self._spaced("after call", None, Exit(_tight(*calls.after_arguments), "next"))
        exits = [_step(calls.closer, "done")] if calls.closer else []
        if calls.between is not None and not calls.between.strip():
            self._spaced("next", None, *exits, otherwise="call")
        else:
            exits += [_step(calls.between, "call")] if calls.between else []
            self._spaced("next", None, *exits, otherwise="lost" if calls.closer else "done")

    def _add_json(self) -> None:
        self._text("json", "arguments", "plain", *_into_json("json"), Exit(r"[}\]]", BACK, None))
        self._text("string", "arguments", "plain", Exit(r'(?:\\.[^"\\]*)+', "string", None), Exit('"', BACK, None))

    def _add_pairs(self, pairs: Pairs) -> None:
        end, key = Exit(_tight(pairs.end), BACK, "}"), _step(pairs.before_key, "key")
        self._spaced("first pair", "arguments", end, otherwise=Exit("", "pair"))
        self._spaced("more pairs", "arguments", end, otherwise=Exit("", "between pairs"))
        self._spaced("between pairs", "arguments", Exit(_tight(pairs.between), "pair", ", "))
        self._spaced("pair", "arguments", key._replace(shown='"'))
        constants = [Exit(python, "value", json) for python, json in CONSTANTS.items()]
        if pairs.after_value:
            self._add_tags(pairs, constants)
            return
        starts = rf'[ \n]?(?:[-0-9{{\["]|{SCALARS["null"]}|{SCALARS["boolean"]}|{regex.escape(pairs.quote or "[")})'
        self._text("key", "arguments", "raw", Exit(pattern_of(pairs.after_key), "value", '": ', ahead=starts))
        over = Exit("", "more pairs", ahead=_tight(pairs.between, pairs.end))
        self._text("value", "arguments", "trimmed", *_into_inner(pairs, "value"), *constants, over)
        if pairs.quote:
            constants = [each._replace(target="items") for each in constants]
            self._text("items", "arguments", "plain", *_into_inner(pairs, "items"), *constants, Exit(r"\]", BACK, None))
            self._text("raw", "arguments", "raw", Exit(regex.escape(pairs.quote), BACK, '"'))

    def _add_tags(self, pairs: Pairs, constants: list[Exit]) -> None:
        exits = [Exit(pattern_of(pairs.after_key), "value" if pairs.after_string_key else "padding", '": ')]
        exits += [Exit(pattern_of(pairs.after_string_key), "raw", '": "')] if pairs.after_string_key else []
        self._text("key", "arguments", "raw", *exits)
        self._markup("padding", "arguments", Exit(pairs.padding, BY_TYPE), otherwise=BY_TYPE)
        over = Exit(pattern_of(pairs.after_value), "more pairs")
        self._text("value", "arguments", "trimmed", *_into_json("value"), *constants, over)
        self._text("raw", "arguments", "raw", Exit(_end_of_value(pairs), "more pairs", '"'))

    def _text(self, name: str, kind: Kind | None, text: Literal["plain", "trimmed", "raw"], *exits: Exit) -> None:
        self[name] = Mode(kind, exits, _any_exit(exits), text, Exit("", "lost"))

    def _markup(self, name: str, kind: Kind | None, *exits: Exit, otherwise: Exit | str = "lost") -> None:
        otherwise = Exit("", otherwise) if isinstance(otherwise, str) else otherwise
        self[name] = Mode(kind, exits, _any_exit(exits), None, otherwise)

    def _spaced(self, name: str, kind: Kind | None, *exits: Exit, otherwise: Exit | str = "lost") -> None:
        self._markup(name, kind, Exit(r"[ \t\n]+", name), *exits, otherwise=otherwise)


modes_of = lru_cache(64)(Modes)


def _any_exit(exits: tuple[Exit, ...]) -> "regex.Pattern[str]":
    either = "|".join(f"({each.pattern})(?:{each.ahead})" for each in exits)
    return regex.compile(either or r"\Z.", regex.DOTALL)


def _ends_of_thought(thinking: Thinking, calls: CallFormat | None) -> list[Exit]:
    end = Exit(pattern_of(thinking.closer), "after thought")
    if not thinking.answer_openers:
        return [end]
    headers = ("~" + each for each in (*thinking.answer_openers, *(calls.before_name if calls else ())))
    return [_next_message(thinking, (thinking.opener,), "thought"), end._replace(ahead=pattern_of(*headers))]


def _next_message(thinking: Thinking, headers: tuple[str, ...], mode: str) -> Exit:
    """It goes on in the same part, so the rules read the messages joined, as the reader will."""
    return Exit(pattern_of(*(f"{thinking.closer}~{each}" for each in headers)), mode, "\n\n")


def _tight(*alternatives: str) -> str:
    return pattern_of(*(each.lstrip(" \n~") for each in alternatives))


def _step(marker: str, target: str) -> Exit:
    return Exit(_tight(marker), target)


def _end_of_value(pairs: Pairs) -> str:
    return f"(?:{pairs.padding})?{pattern_of(pairs.after_value)}"


def _into_json(mode: str) -> list[Exit]:
    return [Exit('"', "string", None, mode), Exit(r"[{\[]", "json", None, mode)]


def _into_inner(pairs: Pairs, mode: str) -> list[Exit]:
    if not pairs.quote:
        return _into_json(mode)
    string = Exit(regex.escape(pairs.quote), "raw", '"', mode)
    return [string, Exit(r"\{", "first pair", None, mode), Exit(r"\[", "items", None, mode)]
