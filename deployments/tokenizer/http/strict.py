"""The base of every request's fields: strict, frozen, and never deaf to a field that would change the result."""

from functools import cache
from typing import Annotated, ClassVar

from pydantic import BaseModel, ConfigDict, Discriminator, Tag, model_validator

from deployments.tokenizer.errors import bad_field

OTHER_SERVERS_FIELDS = {
    "bad_words_ids": "blocked_token_ids",
    "banned_tokens": "blocked_token_ids",
    "custom_token_bans": "blocked_token_ids",
    "suppress_tokens": "blocked_token_ids",
    "min_new_tokens": "min_tokens",
    "num_return_sequences": "n",
    "n_predict": "max_tokens",
    "repeat_penalty": "repetition_penalty",
    "functions": "tools",
    "function_call": "tools",
    "guided_choice": "structured_outputs",
    "guided_json": "structured_outputs",
    "guided_regex": "structured_outputs",
    "json_schema": "response_format",
}

# Unions are tagged, so that a mistake gets the message of the kind that was meant.
Text = Annotated[str, Tag("(text)")]
AS_LIST, AS_OBJECT = Tag("(list)"), Tag("(object)")
TEXT_OR_LIST = Discriminator(lambda given: "(list)" if isinstance(given, list) else "(text)")
TEXT_OR_OBJECT = Discriminator(lambda given: "(text)" if isinstance(given, str) else "(object)")


class Fields(BaseModel):
    # Only a string with a constraint is checked for lone surrogates, hence the least length.
    model_config = ConfigDict(extra="forbid", strict=True, frozen=True, allow_inf_nan=False, str_min_length=0)

    # Other servers' fields that cannot change the result.
    harmless: ClassVar[frozenset[str]] = frozenset()
    # Those that could and are not built, each with the values at which it does nothing.
    unbuilt: ClassVar[dict[str, tuple[object, ...]]] = {}

    @model_validator(mode="before")
    @classmethod
    def _drop_what_does_nothing(cls, given: object) -> object:
        known, harmless = names_of(cls), cls.harmless
        if not isinstance(given, dict) or (given.keys() <= known and None not in given.values()):
            return given
        kept = {name: value for name, value in given.items() if value is not None and name not in harmless}
        for name in sorted(kept.keys() & cls.unbuilt.keys() - known):
            if kept.pop(name) not in cls.unbuilt[name]:
                remedy = f"use {OTHER_SERVERS_FIELDS[name]}" if name in OTHER_SERVERS_FIELDS else "leave it out"
                raise bad_field(name, f"Bridle does not implement this, and it would change the result; {remedy}")
        # Only the first unknown field is reported, and pydantic would describe them all.
        unknown = next((name for name in kept if name not in known), None)
        return {name: value for name, value in kept.items() if name in known or name == unknown}


@cache
def names_of(kind: type[Fields]) -> frozenset[str]:
    aliases = (field.validation_alias or name for name, field in kind.model_fields.items())
    return frozenset(str(name) for each in aliases for name in getattr(each, "choices", [each]))
