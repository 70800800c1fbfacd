"""The keys of the policy file, their JSON Schema, and the line that each fault is on."""

from collections.abc import Mapping, Sequence
from difflib import get_close_matches
from typing import Annotated, Any, Literal

import yaml
from pydantic import BaseModel, BeforeValidator, ConfigDict, Field, ValidationError, WithJsonSchema
from pydantic.fields import FieldInfo
from pydantic_core import ErrorDetails

from decoding.matching.spans import PartName
from decoding.rules.blocklist import Kind, Match
from decoding.rules.files.entries import EntryError
from decoding.rules.files.nodes import Node
from decoding.rules.rule import REPLY_PARTS, Action, Replaces

LONGEST_REPLACEMENT = 1000
MOST_KEPT_DIGITS = 4

Name = Annotated[str, Field(min_length=1, max_length=100, pattern=r"^\S(?:[^\x00-\x1f\x7f-\x9f]*\S)?$")]
Text = Annotated[str, Field(min_length=1)]
Shown = Annotated[str, Field(max_length=LONGEST_REPLACEMENT)]
Digest = Annotated[str, Field(pattern="^[0-9a-fA-F]{64}$")]
Tool = Annotated[str, Field(pattern=r"^[^\s,]+$")]
Typed = Annotated[str, WithJsonSchema({"type": ["string", "number", "boolean"]})]
"""An editor takes `007` for a number, and Bridle reads it as it was typed."""
Flag = Annotated[bool, Field(strict=False)]
Count = Annotated[int, Field(strict=False)]
_ANY_CASE = BeforeValidator(lambda it: it.strip().lower() if isinstance(it, str) else it)
_FOR_PEOPLE = "A note for people. It changes nothing."

_PROBLEMS = {
    "missing": "is missing",
    "list_type": "must be a list, such as [one, two]",
    "string_type": "must be text; put quotes around text that holds ': ' or brackets",
    "dict_type": "must hold keys, each with a colon and a space after it",
    "model_type": "must hold keys, each with a colon and a space after it",
    "bool_parsing": "must be true or false",
    "int_parsing": "must be a whole number",
    "too_short": "is empty; fill it, or leave it out",
    "string_too_short": "is empty; fill it, or leave it out",
}
_FORMS: dict[str | None, str] = {
    "key_sha256": "the key's SHA-256, as 64 hex digits",
    "except_tools": "a list with one tool's name in each item, such as [transfer, refund]",
}


class Strict(BaseModel):
    model_config = ConfigDict(extra="forbid", strict=True, frozen=True)


def _key(meaning: str, example: object, default: object = ..., **limits: Any) -> Any:
    """Editors show the meaning and the example, and so does the message for a mistake."""
    return Field(default, description=meaning, examples=[example], **limits)


def _listed(value: object) -> object:
    return [value] if isinstance(value, str) else value


class TenantFields(Strict):
    key_sha256: Annotated[list[Digest], BeforeValidator(_listed, json_schema_input_type=Digest | list[Digest])] = _key(
        "The SHA-256 of the tenant's key, or a list of them while you rotate keys.", "9f86…0a08", min_length=1
    )
    description: str = _key(_FOR_PEOPLE, "The help desk", "")


class FileFields(Strict):
    path: Text = _key("Relative to the policy.", "brands.csv")
    column: Text | None = _key("The column or key that holds the phrases: its name or its number.", "brand", None)
    encoding: Text | None = _key("If the file is not in UTF-8, UTF-16 or Windows-1252.", "cp1251", None)


def _as_file(value: object) -> object:
    return {"path": value} if isinstance(value, str) else value


File = Annotated[FileFields, BeforeValidator(_as_file, json_schema_input_type=str | FileFields)]


class RuleFields(Strict):
    name: Name = _key("Shown in replies, metrics and the audit log.", "rivals")
    description: str = _key(_FOR_PEOPLE, "Asked for by Legal", "")
    phrases: list[Typed] = _key("Words and phrases. A * at an end lets a word go on.", ["Acme", "full refund"], [])
    files: list[File] = _key("List files of more phrases.", ["brands.txt"], [])
    kinds: list[Annotated[Kind, _ANY_CASE]] = _key("Kinds of personal data and secrets.", ["email", "card"], [])
    patterns: list[Text] = _key("Regular expressions, in single quotes.", [r"ORD-\d{6}"], [])
    protect: Annotated[Literal["system"], _ANY_CASE] | None = _key(
        "Keeps a reply from repeating the system messages and the tools' descriptions.", "system", None
    )
    match: Annotated[Match, _ANY_CASE] = _key("`forms` adds plurals and split spellings to `words`.", "words", "forms")
    match_case: Flag = _key("Phrases match only in the letter case given.", True, False)
    group: Typed | None = _key("The group of each pattern that is replaced: its name or its number.", "date", None)
    allow: list[Typed] = _key("A match that lies within one of these phrases is no match.", ["acme thread"], [])
    allow_patterns: list[Text] = _key("The same for regular expressions.", [r"\w{1,40}@ourbank\.example"], [])
    parts: list[Annotated[PartName, _ANY_CASE]] = _key(
        "Where the rule applies.", ["input", "content"], list(REPLY_PARTS), min_length=1
    )
    except_tools: list[Tool] = _key("Tools whose arguments the rule leaves alone.", ["transfer"], [])
    tenants: list[Name] = _key("The tenants that the rule is for. Without it, everyone.", ["support"], [], min_length=1)
    action: Annotated[Action, _ANY_CASE] | None = _key("What happens at a match.", "redact", None)
    replaces: Annotated[Replaces, _ANY_CASE] = _key("What `redact` or `stop` takes out.", "sentence", "match")
    replacement: Shown | None = _key("What `redact` and `auto` write.", "another company", None)
    keep_last: Count = _key("How many of a redacted number's last digits stay.", 4, 0, ge=0, le=MOST_KEPT_DIGITS)
    message: Shown | None = _key("What `stop` writes.", "I can't help with that.", None)


class PolicyFields(Strict):
    model_config = ConfigDict(title="Bridle policy")

    format: Annotated[Literal["1"], WithJsonSchema({"enum": [1, "1"]})] = _key("The version of this format.", 1)
    description: str = _key(_FOR_PEOPLE, "The support assistant", "")
    tenants: dict[Name, TenantFields] | None = _key(
        "With tenants, every request needs a key.", {"support": {"key_sha256": "9f86…0a08"}}, None
    )
    rules: list[RuleFields] = _key("What to look for, and what happens then.", [{"name": "a", "phrases": ["Acme"]}])


_FIELDS = {
    key: field
    for kind in (FileFields, TenantFields, PolicyFields, RuleFields)
    for key, field in kind.model_fields.items()
}


def json_schema() -> dict[str, Any]:
    return {"$schema": "https://json-schema.org/draft/2020-12/schema", **PolicyFields.model_json_schema()}


def right_form(key: str, fields: Mapping[str, FieldInfo] = _FIELDS) -> str:
    example = {key: (fields[key].examples or [""])[0]}
    written = yaml.safe_dump(example, default_flow_style=True, allow_unicode=True, width=200, sort_keys=False)
    return f"the form is `{written.strip()[1:-1]}`"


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
    path = error["loc"]
    if error["type"] == "extra_forbidden":
        inner = TenantFields if path[0] == "tenants" else FileFields if "files" in path[:-1] else RuleFields
        keys = list((PolicyFields if len(path) == 1 else inner).model_fields)
        meant = get_close_matches(str(path[-1]).lower(), keys, 1)
        return "a key is unknown; " + (f"did you mean `{meant[0]}`?" if meant else f"here they are {', '.join(keys)}")
    name = next((str(step) for step in reversed(path) if step in _FIELDS), None)
    key = f"`{name}`" if name else "the file"
    if key == "`format`":
        return "the file must have `format: 1`, the only format that this version of Bridle reads"
    if error["type"] == "string_pattern_mismatch":
        return f"{key} must be {_FORMS.get(name, 'one line of plain text')}"
    subject = f"an item of {key}" if path and isinstance(path[-1], int) else key
    problem = _PROBLEMS.get(error["type"]) or error["msg"].removeprefix("Input ").removeprefix("String ")
    fields = PolicyFields.model_fields if (name,) == path[:1] else _FIELDS
    return f"{subject} {problem}; {right_form(name, fields)}" if name else f"{subject} {problem}"
