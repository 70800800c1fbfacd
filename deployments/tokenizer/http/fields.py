"""The fields that every generating route takes, and those of the native routes."""

from typing import Annotated, ClassVar, Literal, Self

from pydantic import BaseModel, ConfigDict, Discriminator, Field, Tag, model_validator

from decoding.blocklist import Kind, Match
from decoding.rules import DEFAULT_REPLACEMENT, Action
from deployments.tokenizer.errors import bad_field

MOST_CHOICES = 16
MOST_ROWS = 128
MOST_STOPS = 16
MOST_PHRASES = 10_000
LONGEST_ENTRY = 200
MOST_ALTERNATIVES = 20
MOST_PHRASE_CHARACTERS = 400_000
MOST_PROTECTED_CHARACTERS = 200_000
MOST_DIFFERENT_CHARACTERS = 20_000
MOST_MESSAGES = 4096

OTHER_SERVERS_FIELDS = {
    "bad_words_ids": "blocked_token_ids",
    "banned_tokens": "blocked_token_ids",
    "custom_token_bans": "blocked_token_ids",
    "suppress_tokens": "blocked_token_ids",
    "n_predict": "max_tokens",
    "repeat_penalty": "repetition_penalty",
}

Count = Annotated[int, Field(ge=0, lt=2**31)]
Positive = Annotated[int, Field(ge=1, lt=2**31)]
TokenIds = Annotated[list[Count], Field(fail_fast=True)]
Entry = Annotated[str, Field(min_length=1, max_length=LONGEST_ENTRY)]
Phrases = Annotated[list[Entry], Field(fail_fast=True, max_length=MOST_PHRASES)]
Alternatives = Annotated[int, Field(ge=0, le=MOST_ALTERNATIVES)]
Bias = Annotated[float, Field(ge=-100, le=100)]

# Unions are tagged, so that a mistake gets the message of the kind that was meant.
Text = Annotated[str, Tag("(text)")]
AS_LIST = Tag("(list)")
TEXT_OR_LIST = Discriminator(lambda given: "(list)" if isinstance(given, list) else "(text)")
Prompt = Annotated[Text | Annotated[TokenIds, AS_LIST], TEXT_OR_LIST]
Stops = Annotated[Text | Annotated[list[Entry], Field(max_length=MOST_STOPS), AS_LIST], TEXT_OR_LIST]
ProtectedText = Annotated[Text | Annotated[list[str], Field(fail_fast=True, max_length=256), AS_LIST], TEXT_OR_LIST]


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
        if not isinstance(given, dict) or (
            given.keys() <= cls.__pydantic_fields__.keys() and None not in given.values()
        ):
            return given
        harmless = cls.harmless
        kept = {name: value for name, value in given.items() if value is not None and name not in harmless}
        for name in sorted(kept.keys() & cls.unbuilt.keys()):
            if kept.pop(name) not in cls.unbuilt[name]:
                remedy = f"use {OTHER_SERVERS_FIELDS[name]}" if name in OTHER_SERVERS_FIELDS else "leave it out"
                raise bad_field(name, f"Bridle does not implement this, and it would change the result; {remedy}")
        # Only the first unknown field is reported, and pydantic would describe them all.
        known = cls.__pydantic_fields__
        unknown = next((name for name in kept if name not in known), None)
        return {name: value for name, value in kept.items() if name in known or name == unknown}


class TextPart(Fields):
    harmless = frozenset({"cache_control"})

    type: Literal["text"]
    text: str


class Message(Fields):
    harmless = frozenset({"annotations", "parsed", "id"})
    unbuilt: ClassVar = {"tool_calls": ([],), "function_call": (), "tool_call_id": (), "audio": (), "refusal": ("",)}

    role: Literal["system", "developer", "user", "assistant"]
    content: Annotated[Text | Annotated[list[TextPart], Field(fail_fast=True), AS_LIST], TEXT_OR_LIST] = ""
    name: str | None = None
    reasoning_content: str | None = Field(None, description="What the assistant thought before this message.")
    reasoning: str | None = Field(None, description="Another name for reasoning_content.")

    @model_validator(mode="after")
    def _suits_its_role(self) -> Self:
        if self.role != "assistant" and "content" not in self.model_fields_set:
            raise bad_field("messages", f"a {self.role} message needs content")
        return self

    @property
    def text(self) -> str:
        return self.content if isinstance(self.content, str) else "\n".join(part.text for part in self.content)

    def for_template(self) -> dict[str, str]:
        role = "system" if self.role == "developer" else self.role
        extras = {"name": self.name, "reasoning_content": self.reasoning_content or self.reasoning or None}
        return {"role": role, "content": self.text} | {key: text for key, text in extras.items() if text is not None}


Messages = Annotated[list[Message], Field(fail_fast=True, min_length=1, max_length=MOST_MESSAGES)]


class Decoding(Fields):
    max_tokens: Count | None = Field(None, description="The most new tokens.")
    max_new_tokens: Count | None = Field(None, description="Another name for max_tokens.")
    temperature: float = Field(1, ge=0, description="0 is greedy.")
    top_k: int = Field(0, ge=-1, lt=2**31, description="0 and -1 are off.")
    top_p: float = Field(1, ge=0, le=1)
    min_p: float = Field(0, ge=0, le=1)
    repetition_penalty: float = Field(1, ge=0.01, le=100)
    presence_penalty: float = Field(0, ge=-2, le=2)
    frequency_penalty: float = Field(0, ge=-2, le=2)
    logit_bias: dict[str, Bias] = Field(
        {}, fail_fast=True, max_length=1024, description="From a token id to what its logit gains."
    )
    min_tokens: Count = 0
    stop_token_ids: TokenIds = Field([], max_length=256)
    seed: int = Field(-1, ge=-(2**63), lt=2**64, description="-1 picks one, which the reply names.")
    n: int = Field(1, ge=1, le=MOST_CHOICES)
    num_beams: int = Field(1, ge=1, le=MOST_CHOICES)
    length_penalty: float = Field(1, ge=-10, le=10)
    stop: Stops = []
    ignore_eos: bool = False
    truncate_prompt_tokens: Positive | None = Field(None, description="Keeps only the prompt's last tokens.")
    blocked_token_ids: TokenIds = Field([], description="Added to the operator's list.")
    blocked_phrases: Phrases = Field([], description="Added to the operator's list.")
    bad_words: Phrases = Field([], description="Another name for blocked_phrases.")
    banned_strings: Phrases = Field([], description="Another name for blocked_phrases.")
    match: Match = Field("words", description="forms also takes plurals and joined, split or disguised spellings.")
    allowed_phrases: Phrases = Field([], description="Exceptions to the request's own entries.")
    blocked_kinds: list[Kind] = Field(
        [], fail_fast=True, max_length=16, description="Redacted, unless on_block is stop or report."
    )
    protected_text: ProtectedText = Field([], description="The reply repeats no 8 words in a row of any of these.")
    on_block: Action = Field("rewind", description="What happens where the request's own entries match.")
    replacement: str = Field(DEFAULT_REPLACEMENT, max_length=LONGEST_ENTRY, description="What redact writes.")
    stream: bool = False

    length_names: ClassVar[tuple[str, ...]] = ("max_tokens", "max_new_tokens")

    @property
    def lengths(self) -> dict[str, int]:
        return {name: getattr(self, name) for name in self.length_names if getattr(self, name) is not None}

    @property
    def stops(self) -> tuple[str, ...]:
        return (self.stop,) if isinstance(self.stop, str) else tuple(self.stop)

    @model_validator(mode="after")
    def _agree(self) -> Self:
        if len(set(self.lengths.values())) > 1:
            raise bad_field("max_tokens", f"{' and '.join(self.lengths)} name one limit and differ; send one")
        if isinstance(self.stop, str) and not 1 <= len(self.stop) <= LONGEST_ENTRY:
            raise bad_field("stop", f"it has {len(self.stop)} characters; send 1 to {LONGEST_ENTRY}")
        if self.num_beams > 1:
            for name, off in (("top_k", (0, -1)), ("top_p", (1,)), ("min_p", (0,)), ("temperature", (0, 1))):
                if getattr(self, name) not in off:
                    raise bad_field(name, f"beam search draws nothing; leave {name} out, or set num_beams to 1")
            if self.n > self.num_beams:
                raise bad_field("n", f"it is {self.n}, and beams give at most num_beams ({self.num_beams}) choices")
        return self


class GenerateFields(Decoding):
    prompt: Prompt | None = Field(None, description="Text, or token ids.")
    messages: Messages | None = Field(None, description="A chat, in place of the prompt.")
    logprobs: Alternatives | None = Field(None, description="Lists each token, with this many alternatives.")


class TokenizeFields(Fields):
    model: str | None = None
    prompt: str | None = None
    content: str | None = Field(None, description="Another name for prompt.")
    messages: Messages | None = Field(None, description="A chat, in place of the prompt.")
    add_special_tokens: bool = Field(True, description="Those that the tokenizer puts around a prompt.")


class DetokenizeFields(Fields):
    model: str | None = None
    tokens: TokenIds
