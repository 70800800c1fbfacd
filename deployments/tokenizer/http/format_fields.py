"""The fields that constrain a reply to JSON, a regular expression or one of several texts."""

import json
from collections.abc import Iterable
from typing import Annotated, Any, ClassVar, Literal, Self

from pydantic import Field, model_validator

from deployments.tokenizer.chat.layout import Answer, Schema
from deployments.tokenizer.errors import bad_field
from deployments.tokenizer.http.strict import AS_OBJECT, TEXT_OR_OBJECT, Fields, Text

MOST_SCHEMA_CHARACTERS = 400_000
MOST_SCHEMA_VALUES = 20_000
LONGEST_REGEX = 10_000
ANY_OBJECT = {"type": "object"}


def check_schema_size(place: str, values: Iterable[object]) -> None:
    """For values that pydantic has taken as they are."""
    waiting, count = list(values), 0
    everything = waiting.copy()
    while waiting:
        value = waiting.pop()
        if isinstance(value, dict | list):
            count += len(value)
            if count > MOST_SCHEMA_VALUES:
                raise bad_field(place, f"it has more than {MOST_SCHEMA_VALUES:,} values")
            waiting += value.values() if isinstance(value, dict) else value
    try:
        text = json.dumps(everything, ensure_ascii=False, allow_nan=False, separators=(",", ":"))
        text.encode()
    except (ValueError, RecursionError):
        raise bad_field(place, "it holds NaN, infinity or half of a surrogate pair, or is nested too deeply") from None
    if len(text) > MOST_SCHEMA_CHARACTERS:
        raise bad_field(place, f"it has more than {MOST_SCHEMA_CHARACTERS:,} characters")


class NamedSchema(Fields):
    harmless = frozenset({"name", "description"})

    schema_: Schema = Field(alias="schema")
    strict: bool = Field(True, description="If false, a schema that cannot be enforced in full is still taken.")


class ResponseFormat(Fields):
    type: Literal["text", "json_object", "json_schema"]
    json_schema: NamedSchema | None = None

    @model_validator(mode="after")
    def _has_its_schema(self) -> Self:
        if (self.type == "json_schema") != (self.json_schema is not None):
            raise bad_field("response_format", 'the type "json_schema" and the field json_schema go together')
        return self

    @property
    def answer(self) -> Answer | None:
        schema = self.json_schema.schema_ if self.json_schema else ANY_OBJECT
        is_strict = not self.json_schema or self.json_schema.strict
        return None if self.type == "text" else Answer("response_format", "json", schema, is_strict)


class StructuredOutputs(Fields):
    unbuilt: ClassVar = {
        "disable_additional_properties": (False,),
        "disable_any_whitespace": (False,),
        "disable_fallback": (False, True),
        "grammar": (),
        "json_object": (False,),
        "structural_tag": (),
        "whitespace_pattern": (),
    }

    json_: Annotated[Text | Annotated[Schema, AS_OBJECT], TEXT_OR_OBJECT] | None = Field(
        None, alias="json", description="A JSON schema, or its text."
    )
    regex: str | None = Field(None, min_length=1, max_length=LONGEST_REGEX, description="Matches the whole reply.")
    choice: Annotated[list[Annotated[str, Field(min_length=1)]], Field(fail_fast=True, min_length=1)] | None = None

    @property
    def answer(self) -> Answer:
        given: dict[Literal["json", "regex", "choice"], Any] = {
            "json": _parsed(self.json_) if isinstance(self.json_, str) else self.json_,
            "regex": self.regex,
            "choice": self.choice,
        }
        answers = [
            Answer(f"structured_outputs.{kind}", kind, value) for kind, value in given.items() if value is not None
        ]
        if len(answers) != 1:
            raise bad_field("structured_outputs", "send exactly one of json, regex and choice")
        return answers[0]


def _parsed(text: str) -> Schema:
    place = "structured_outputs.json"
    check_schema_size(place, [text])
    try:
        schema = json.loads(text)
    except (ValueError, RecursionError) as error:
        raise bad_field(place, f"it is not valid JSON: {error}") from None
    if not isinstance(schema, dict):
        raise bad_field(place, "a schema must be a JSON object")
    return schema
