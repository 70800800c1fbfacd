"""How each family of models writes its thinking and its tool calls. The grammar and the splitter both come from here.

In these texts, whitespace and `~` are gaps, where a model may write a little whitespace or none. The family's own
template writes nothing at a `~`. `#` is a call's number, and `@` is an id of nine letters and digits.
"""

from itertools import product
from typing import Literal, NamedTuple

NAME_CHARACTERS = r"\w.:/-"


class Thinking(NamedTuple):
    opener: str
    closer: str
    early_end: str = ""  # put into the prompt after the opener, so that the model does not think
    answer_openers: tuple[str, ...] = ()  # where the answer has a header too


class Pairs(NamedTuple):
    """Arguments that are not one JSON object. A value that is not a string is JSON, or a constant such as `True`."""

    before_key: str
    after_key: str
    end: str
    between: str = "~"
    after_value: str = ""  # With this, strings are raw: they have no quotes and no escapes.
    after_string_key: str = ""  # where the key says that its value is a string
    padding: str = ""  # on both sides of a value
    quote: str = ""  # With this, strings are raw between two of these, and inner objects are written as pairs too.


class CallFormat(NamedTuple):
    opener: str  # ends the content, and begins the calls
    before_name: tuple[str, ...]  # Each tuple lists alternatives, and the first is the template's own.
    after_name: tuple[str, ...]
    pairs: Pairs | None = None
    after_arguments: tuple[str, ...] = ("",)
    before_first: str = ""
    between: str | None = None  # None where a turn has only one call
    closer: str = ""
    may_be_bare: bool = False  # calls with no content before them need no opener
    ids: Literal["any", "short", "numbered"] = "any"  # what the template needs for the ids of earlier calls

    @property
    def has_written_ids(self) -> bool:
        """Whether the model chooses some of a marker's text."""
        return any("@" in piece or "#" in piece for piece in (*self.after_name, *self.after_arguments))


_NEXT_MESSAGE = "<|end|><|start|>assistant"
_JSON_TYPES = (" json", " <|constrain|>json", "")

THINKING = (
    Thinking(
        "<|channel|>analysis<|message|>",
        _NEXT_MESSAGE,
        answer_openers=(
            "<|channel|>final<|message|>",
            "<|channel|>final <|constrain|>json<|message|>",
            "<|channel|>commentary<|message|>",
        ),
    ),
    Thinking("<|channel>thought", "<channel|>", "<channel|>"),
    Thinking("<think>", "</think>", "\n</think>\n\n"),
    Thinking("[THINK]", "[/THINK]", "[/THINK]"),
)

HERMES = CallFormat(
    "<tool_call>",
    ('\n{~"name"~: "',),
    ('"~, "arguments"~: ',),
    after_arguments=("~}\n</tool_call>",),
    between="\n<tool_call>",
)

FORMATS = {
    "hermes": HERMES,
    "qwen-xml": CallFormat(
        "<tool_call>",
        ("\n<function=",),
        (">\n",),
        Pairs("<parameter=", ">", "\n</function>", "\n", after_value="</parameter>", padding="\n"),
        after_arguments=("\n</tool_call>",),
        between="\n<tool_call>",
    ),
    "glm": CallFormat(
        "<tool_call>",
        ("~",),
        ("~",),
        Pairs("<arg_key>", "</arg_key>~<arg_value>", "~</tool_call>", after_value="</arg_value>"),
        between="~<tool_call>",
    ),
    "deepseek": CallFormat(
        "<｜DSML｜function_calls>",
        ('\n<｜DSML｜invoke name="',),
        ('">\n',),
        Pairs(
            '<｜DSML｜parameter name="',
            '" string="false">',
            "\n</｜DSML｜invoke>",
            "\n",
            after_value="</｜DSML｜parameter>",
            after_string_key='" string="true">',
        ),
        between="",
        closer="\n</｜DSML｜function_calls>",
    ),
    "harmony": CallFormat(
        _NEXT_MESSAGE,
        (" to=functions.", "<|channel|>commentary to=functions.", "<|channel|>analysis to=functions."),
        tuple(f"{channel}{type_}<|message|>" for channel, type_ in product(("<|channel|>commentary", ""), _JSON_TYPES)),
        may_be_bare=True,
    ),
    "gemma4": CallFormat(
        "<|tool_call>",
        ("call:",),
        ("{~",),
        Pairs("", ":", "~}", "~,~", quote='<|"|>'),
        after_arguments=("<tool_call|>",),
        between="~<|tool_call>",
    ),
    "kimi": CallFormat(
        "<|tool_calls_section_begin|>",
        ("~<|tool_call_begin|>~functions.",),
        (":#~<|tool_call_argument_begin|>~",),
        after_arguments=("~<|tool_call_end|>",),
        between="",
        closer="~<|tool_calls_section_end|>",
        ids="numbered",
    ),
    "llama3": CallFormat(
        "<|python_tag|>", ('~{~"name"~: "',), ('"~, "parameters"~: ',), after_arguments=("~}",), may_be_bare=True
    ),
    "mistral": CallFormat("[TOOL_CALLS]", ("",), ("[CALL_ID]@[ARGS]", "[ARGS]"), between="[TOOL_CALLS]", ids="short"),
    "mistral-nemo": CallFormat(
        "[TOOL_CALLS]",
        ('~{~"name"~: "',),
        ('"~, "arguments"~: ',),
        after_arguments=('~, "id"~: "@"~}', "~}"),
        before_first="~[",
        between="~, ",
        closer="~]",
        ids="short",
    ),
    "olmo": CallFormat(
        "<function_calls>", ("~",), ("(~",), Pairs("", "=", "~)", "~, "), between="\n", closer="~</function_calls>"
    ),
}
