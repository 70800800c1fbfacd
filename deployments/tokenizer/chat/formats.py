"""The ways in which models write tool calls.

In each, a call is a JSON object of a name and its arguments. Whitespace may stand between the markers and the calls.
"""

from typing import NamedTuple


class ToolFormat(NamedTuple):
    sign: str  # a regular expression that finds a call to `probe` in what a template wrote
    opener: str
    before: tuple[str, ...] = ()  # between the opener and the first call
    between: tuple[str, ...] | None = None  # None where a turn has only one call
    after: tuple[str, ...] = ()
    arguments_key: str = "arguments"
    may_be_bare: bool = False  # a call that begins the reply needs no opener
    id_length: int | None = None  # where a call may end with an id, and the template demands one of this length


HERMES = ToolFormat(
    r'<tool_call>\s*\{"name": "probe"', "<tool_call>", between=("</tool_call>", "<tool_call>"), after=("</tool_call>",)
)
LLAMA_3 = ToolFormat(
    r'\{"name": "probe", "parameters": \{"x"', "<|python_tag|>", arguments_key="parameters", may_be_bare=True
)
MISTRAL = ToolFormat(
    r'\[TOOL_CALLS\]\s*\[\{"name": "probe"', "[TOOL_CALLS]", before=("[",), between=(",",), after=("]",), id_length=9
)
FORMATS = {"hermes": HERMES, "llama3": LLAMA_3, "mistral": MISTRAL}
