"""The fields that every generating route takes, and those of the native routes."""

from typing import Annotated, ClassVar, Self

from pydantic import Field, model_validator

from decoding.matching.spans import PartName
from decoding.rules.blocklist import Kind
from decoding.rules.request import ONE_OR_MORE, PLAIN_LABELS, RuleFields
from decoding.rules.rule import DEFAULT_REPLACEMENT
from deployments.tokenizer.chat.layout import Answer
from deployments.tokenizer.errors import bad_field
from deployments.tokenizer.http.format_fields import ResponseFormat, StructuredOutputs, check_schema_size
from deployments.tokenizer.http.message_fields import MOST_TOOLS, Messages
from deployments.tokenizer.http.strict import AS_LIST, TEXT_OR_LIST, Fields, Text

MOST_CHOICES = 16
MOST_ROWS = 128
MOST_STOPS = 16
MOST_PHRASES = 10_000
LONGEST_ENTRY = 200
MOST_ALTERNATIVES = 20
MOST_PHRASE_CHARACTERS = 400_000
MOST_PROTECTED_CHARACTERS = 200_000
MOST_DIFFERENT_CHARACTERS = 20_000
MOST_LABELS = 32

Count = Annotated[int, Field(ge=0, lt=2**31)]
Positive = Annotated[int, Field(ge=1, lt=2**31)]
TokenIds = Annotated[list[Count], Field(fail_fast=True)]
Entry = Annotated[str, Field(min_length=1, max_length=LONGEST_ENTRY)]
Phrases = Annotated[list[Entry], Field(fail_fast=True, max_length=MOST_PHRASES)]
PrivateValues = Annotated[dict[str, Annotated[Phrases, ONE_OR_MORE]], Field(max_length=MOST_LABELS), PLAIN_LABELS]
Alternatives = Annotated[int, Field(ge=0, le=MOST_ALTERNATIVES)]
Bias = Annotated[float, Field(ge=-100, le=100)]

Prompt = Annotated[Text | Annotated[TokenIds, AS_LIST], TEXT_OR_LIST]
Stops = Annotated[Text | Annotated[list[Entry], Field(max_length=MOST_STOPS), AS_LIST], TEXT_OR_LIST]
ProtectedText = Annotated[Text | Annotated[list[str], Field(fail_fast=True, max_length=256), AS_LIST], TEXT_OR_LIST]


class Blocking(Fields, RuleFields):
    """The rule fields, with the limits of a request."""

    blocked_phrases: Phrases = Field([], description="Added to the operator's list.")
    bad_words: Phrases = Field([], description="As blocked_phrases, but by default with rewind and words.")
    banned_strings: Phrases = Field([], description="Another name for bad_words.")
    allowed_phrases: Phrases = Field([], description="Exceptions to the request's own entries.")
    blocked_kinds: list[Kind] = Field(
        [], fail_fast=True, max_length=16, description="Redacted, unless on_block is stop or report."
    )
    protected_text: ProtectedText = Field([], description="The reply repeats no 8 words in a row of any of these.")
    private_values: PrivateValues = Field({}, description="Each value is redacted as its [LABEL], and never logged.")
    private_except_tools: list[Entry] = Field(
        [], fail_fast=True, max_length=MOST_TOOLS, description="Tools whose arguments still get the private values."
    )
    replacement: str = Field(DEFAULT_REPLACEMENT, max_length=LONGEST_ENTRY, description="What redact writes.")


class CheckFields(Blocking):
    text: str
    part: PartName = Field("content", description="Which part of a chat the text is. A rule's `parts` name these.")
    tool: str = Field("", description="The tool whose arguments it is, for a rule's `except_tools`.")


class Decoding(Blocking):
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
    stop: Stops = Field([], description="The reply ends before any of these.")
    ignore_eos: bool = False
    truncate_prompt_tokens: Positive | None = Field(None, description="Keeps only the prompt's last tokens.")
    blocked_token_ids: TokenIds = Field([], description="Added to the operator's list.")
    response_format: ResponseFormat | None = Field(None, description="Makes the reply JSON, as in OpenAI's API.")
    structured_outputs: StructuredOutputs | None = Field(None, description="Constrains the reply, as in vLLM's API.")
    stream: bool = False

    length_names: ClassVar[tuple[str, ...]] = ("max_tokens", "max_new_tokens")
    lowers_its_length: ClassVar[bool] = (
        False  # Agents ask for far more tokens than they expect or a model has room for.
    )

    @property
    def lengths(self) -> dict[str, int]:
        return {name: getattr(self, name) for name in self.length_names if getattr(self, name) is not None}

    @property
    def stops(self) -> tuple[str, ...]:
        return (self.stop,) if isinstance(self.stop, str) else tuple(self.stop)

    @property
    def answer(self) -> Answer | None:
        answer = self.response_format.answer if self.response_format else None
        if self.structured_outputs:
            if answer:
                raise bad_field("structured_outputs", "response_format also constrains the reply; send one of them")
            answer = self.structured_outputs.answer
        if answer:
            check_schema_size(answer.place, [answer.value])
        return answer

    @property
    def needs_a_grammar(self) -> bool:
        return bool(self.structured_outputs or (self.response_format and self.response_format.type != "text"))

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
