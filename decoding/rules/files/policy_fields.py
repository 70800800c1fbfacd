"""The keys of the policy file, and the line that each fault is on."""

from collections.abc import Sequence
from difflib import get_close_matches
from typing import Annotated, Literal

from pydantic import BaseModel, BeforeValidator, ConfigDict, Field, ValidationError
from pydantic_core import ErrorDetails

from decoding.rules.blocklist import Kind, Match
from decoding.rules.files.entries import EntryError
from decoding.rules.files.nodes import Node
from decoding.rules.rule import Action

LONGEST_REPLACEMENT = 1000

Name = Annotated[str, Field(min_length=1, max_length=100, pattern=r"^\S(?:[^\p{Cc}]*\S)?$")]
Text = Annotated[str, Field(min_length=1)]
Shown = Annotated[str, Field(max_length=LONGEST_REPLACEMENT)]
_ANY_CASE = BeforeValidator(lambda it: it.strip().lower() if isinstance(it, str) else it)

_PROBLEMS = {
    "missing": "is missing",
    "list_type": "must be a list, such as [one, two]",
    "string_type": "must be text; put quotes around text that holds ': ' or brackets",
    "dict_type": "must hold keys, each with a colon and a space after it",
    "model_type": "must hold keys, each with a colon and a space after it",
    "too_short": "is empty; fill it, or leave it out",
    "string_too_short": "is empty; fill it, or leave it out",
}


class Strict(BaseModel):
    model_config = ConfigDict(extra="forbid", strict=True, frozen=True)


class TenantFields(Strict):
    key_sha256: str = Field(pattern="^[0-9a-fA-F]{64}$")


class FileFields(Strict):
    path: Text
    column: Text | None = None
    encoding: Text | None = None


class RuleFields(Strict):
    name: Name
    phrases: list[str] = []
    files: list[Annotated[FileFields, BeforeValidator(lambda it: {"path": it} if isinstance(it, str) else it)]] = []
    allow: list[str] = []
    match: Annotated[Match, _ANY_CASE] = "forms"
    kinds: list[Annotated[Kind, _ANY_CASE]] = []
    patterns: list[Text] = []
    protect: Annotated[Literal["system"], _ANY_CASE] | None = None
    action: Annotated[Action, _ANY_CASE] | None = None
    replacement: Shown | None = None
    message: Shown | None = None
    tenants: list[Name] = Field([], min_length=1)


class PolicyFields(Strict):
    format: Literal["1"]
    tenants: dict[Name, TenantFields] | None = None
    rules: list[RuleFields]


def validate(document: Node) -> PolicyFields:
    try:
        return PolicyFields.model_validate(_plain(document))
    except ValidationError as invalid:
        # A misspelt key is also a missing one, and the spelling is the cause.
        error = min(invalid.errors(), key=lambda error: error["type"] != "extra_forbidden")
        raise EntryError(line_of(document, error["loc"]), _explain(error)) from None


def line_of(node: Node, path: Sequence[int | str]) -> int:
    """The line of the value at this path, or of as much of the path as there is."""
    for step in path:
        if isinstance(node.value, dict) and step in node.value:
            node = node.value[str(step)]
        elif isinstance(node.value, list) and isinstance(step, int):
            node = node.value[step]
    return node.line


def _plain(node: Node) -> object:
    """Every value is text as it was typed, so `no` and `007` are never converted."""
    if isinstance(node.value, list):
        return [_plain(item) for item in node.value]
    if isinstance(node.value, dict):
        return {key: _plain(value) for key, value in node.value.items()}
    if node.is_bare and node.value in ("", "~", "null"):
        raise EntryError(node.line, 'a value is missing; fill it in, write [] or "" for none, or quote the word null')
    if node.is_bare and node.value.startswith(("“", "‘", "„")):
        raise EntryError(node.line, "YAML does not take curly quotes as quotes; use straight ones")
    return node.value


def _explain(error: ErrorDetails) -> str:
    """It names only the file's own keys, since anything else could be a secret entry."""
    known = [key for kind in (PolicyFields, TenantFields, RuleFields, FileFields) for key in kind.model_fields]
    path = error["loc"]
    if error["type"] == "extra_forbidden":
        inner = TenantFields if path[0] == "tenants" else FileFields if "files" in path[:-1] else RuleFields
        keys = list((PolicyFields if len(path) == 1 else inner).model_fields)
        meant = get_close_matches(str(path[-1]).lower(), keys, 1)
        return "a key is unknown; " + (f"did you mean `{meant[0]}`?" if meant else f"here they are {', '.join(keys)}")
    key = next((f"`{step}`" for step in reversed(path) if step in known), "the file")
    if key == "`format`":
        return "the file must have `format: 1`, the only format that this version of Bridle reads"
    if error["type"] == "string_pattern_mismatch":
        is_digest = key == "`key_sha256`"
        return f"{key} must be " + ("the key's SHA-256, as 64 hex digits" if is_digest else "one line of plain text")
    subject = f"an item of {key}" if path and isinstance(path[-1], int) else key
    return f"{subject} {_PROBLEMS.get(error['type']) or error['msg'].removeprefix('Input ').removeprefix('String ')}"
