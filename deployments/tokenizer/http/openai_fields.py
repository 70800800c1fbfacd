"""The fields of the `/v1` routes. One that is neither built nor known to be harmless gets a 400."""

from typing import Annotated, Any, ClassVar, Literal, Self, cast

from pydantic import Discriminator, Field, Tag, model_validator

from deployments.tokenizer.errors import bad_field
from deployments.tokenizer.http.fields import MOST_ROWS, Alternatives, Count, Decoding, TokenIds
from deployments.tokenizer.http.format_fields import check_schema_size
from deployments.tokenizer.http.message_fields import MOST_TOOLS, Messages, ToolChoice, ToolFields
from deployments.tokenizer.http.strict import Fields

Effort = Literal["none", "minimal", "low", "medium", "high", "xhigh", "max"]
Verbosity = Literal["low", "medium", "high"]
Switches = Annotated[dict[str, Any], Field(max_length=64, description="For the template, such as enable_thinking.")]


def _kind_of_prompt(given: object) -> str:
    if not isinstance(given, list):
        return "(text)"
    if given and isinstance(given[0], str | list):
        return "(texts)" if isinstance(given[0], str) else "(lists of ids)"
    return "(ids)"


Prompts = Annotated[
    Annotated[str, Tag("(text)")]
    | Annotated[TokenIds, Tag("(ids)")]
    | Annotated[list[str], Field(fail_fast=True, min_length=1, max_length=MOST_ROWS), Tag("(texts)")]
    | Annotated[list[TokenIds], Field(fail_fast=True, min_length=1, max_length=MOST_ROWS), Tag("(lists of ids)")],
    Discriminator(_kind_of_prompt),
]


class StreamOptions(Fields):
    harmless = frozenset({"continuous_usage_stats", "include_obfuscation"})

    include_usage: bool = False


class PromptCacheOptions(Fields):
    harmless = frozenset({"mode", "ttl", "comparison_response_id"})
    unbuilt: ClassVar = {"prewarm": (False,)}


class OpenAiFields(Decoding):
    # The second group only tunes samplers that must be off, or the printing of tokens that are never printed.
    harmless = frozenset(
        """cache_prompt client_metadata continuous_usage_stats id_slot keep_alive metadata num_ctx parallel_tool_calls
        priority prompt_cache_key prompt_cache_retention request_id return_progress safety_identifier
        service_tier store timings_per_token user

        dry_allowed_length dry_base dry_penalty_last_n dry_sequence_breakers dynatemp_exponent mirostat_eta
        mirostat_tau repeat_last_n spaces_between_special_tokens xtc_threshold""".split()  # noqa: SIM905
    )
    unbuilt: ClassVar = {
        "allowed_token_ids": (),
        "audio": (),
        "do_sample": (),
        "dry_multiplier": (0,),
        "dynatemp_range": (0,),
        "early_stopping": (False,),
        "encoder_repetition_penalty": (1,),
        "epsilon_cutoff": (0,),
        "eta_cutoff": (0,),
        "function_call": ("none", "auto"),
        "functions": ([],),
        "grammar": ("",),
        "guided_choice": (),
        "guided_grammar": (),
        "guided_json": (),
        "guided_regex": (),
        "include_stop_str_in_output": (False,),
        "json_schema": (),
        "min_keep": (0, 1),
        "min_new_tokens": (0,),
        "mirostat": (0,),
        "mirostat_mode": (0,),
        "modalities": (["text"],),
        "n_predict": (-1,),
        "n_probs": (0,),
        "no_repeat_ngram_size": (0,),
        "num_return_sequences": (1,),
        "penalty_alpha": (0,),
        "prediction": (),
        "prompt_logprobs": (),
        "reasoning_effort": ("none",),
        "repeat_penalty": (1,),
        "return_token_ids": (False,),
        "return_tokens_as_token_ids": (False,),
        "skip_special_tokens": (True,),
        "suffix": ("",),
        "tfs": (1,),
        "tfs_z": (1,),
        "tool_choice": ("none", "auto"),
        "tools": ([],),
        "top_a": (0,),
        "top_n_sigma": (-1, 0),
        "typ_p": (1,),
        "typical_p": (1,),
        "use_beam_search": (False,),
        "verbosity": ("medium",),
        "web_search_options": (),
        "xtc_probability": (0,),
    }
    length_names = (*Decoding.length_names, "max_completion_tokens")

    model: str | None = Field(None, description="The served model's name, if given.")
    max_completion_tokens: Count | None = Field(None, description="Another name for max_tokens.")
    stream_options: StreamOptions = StreamOptions()
    prompt_cache_options: PromptCacheOptions | None = None


class CompletionFields(OpenAiFields):
    unbuilt: ClassVar = OpenAiFields.unbuilt | {"add_generation_prompt": (True,), "continue_final_message": (False,)}

    prompt: Prompts
    echo: bool = False
    logprobs: Alternatives | None = None
    best_of: Count | None = Field(None, description="Only 1, or the same as n.")
    add_special_tokens: bool = Field(True, description="Those that the tokenizer puts around a prompt.")

    @property
    def prompts(self) -> list[str | list[int]]:
        is_list = _kind_of_prompt(self.prompt) in ("(texts)", "(lists of ids)")
        return cast(list[str | list[int]], self.prompt if is_list else [self.prompt])

    @model_validator(mode="after")
    def _ranks_nothing(self) -> Self:
        if self.best_of not in (None, 1, self.n):
            raise bad_field("best_of", "Bridle does not implement this; use n, or num_beams for the likeliest text")
        return self


class ChatFields(OpenAiFields):
    harmless = OpenAiFields.harmless - {"parallel_tool_calls"}
    unbuilt: ClassVar = OpenAiFields.unbuilt | {"echo": (False,), "best_of": (1,), "add_special_tokens": (False,)}
    lowers_its_length = True

    messages: Messages
    tools: list[ToolFields] = Field([], fail_fast=True, max_length=MOST_TOOLS)
    tool_choice: ToolChoice = "auto"
    parallel_tool_calls: bool = True
    reasoning_effort: Effort | None = Field(None, description="none turns thinking off.")
    logprobs: bool = False
    top_logprobs: Alternatives = 0
    verbosity: Verbosity = Field("medium", description="Any other value adds a sentence to the system message.")
    chat_template_kwargs: Switches = Field({})
    continue_final_message: bool = Field(False, description="The model goes on with the last message.")
    add_generation_prompt: bool | None = Field(
        None, description="Begins the assistant's turn, unless one is continued."
    )

    @property
    def needs_a_grammar(self) -> bool:
        return super().needs_a_grammar or bool(self.tools)

    @model_validator(mode="after")
    def _suits_a_chat(self) -> Self:
        if self.top_logprobs and not self.logprobs:
            raise bad_field("top_logprobs", "it needs logprobs to be true")
        for name in self.chat_template_kwargs.keys() & {"add_generation_prompt", "messages", "tools"}:
            raise bad_field("chat_template_kwargs", f"{name} is a field of its own; send it there")
        check_schema_size("chat_template_kwargs", [self.chat_template_kwargs])
        if self.continue_final_message and self.add_generation_prompt:
            raise bad_field("add_generation_prompt", "it begins a new message, and continue_final_message is true")
        if self.continue_final_message and self.answer:
            raise bad_field("continue_final_message", "a constrained reply cannot begin in the middle; leave it out")
        check_schema_size("tools", (tool.function.for_template() for tool in self.tools))
        return self
