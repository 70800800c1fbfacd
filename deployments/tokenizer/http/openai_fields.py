"""The fields of the `/v1` routes. One that is neither built nor known to be harmless gets a 400."""

from typing import Annotated, ClassVar, Self, cast

from pydantic import Discriminator, Field, Tag, model_validator

from deployments.tokenizer.errors import bad_field
from deployments.tokenizer.http.fields import MOST_ROWS, Alternatives, Count, Decoding, Fields, Messages, TokenIds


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


class OpenAiFields(Decoding):
    harmless = frozenset(
        """cache_prompt continuous_usage_stats id_slot keep_alive metadata num_ctx parallel_tool_calls priority
        prompt_cache_key prompt_cache_retention request_id safety_identifier service_tier store timings_per_token
        user""".split()  # noqa: SIM905
    )
    unbuilt: ClassVar = {
        "add_generation_prompt": (True,),
        "allowed_token_ids": (),
        "audio": (),
        "continue_final_message": (False,),
        "do_sample": (),
        "dry_multiplier": (0,),
        "function_call": ("none", "auto"),
        "functions": ([],),
        "grammar": ("",),
        "guided_choice": (),
        "guided_grammar": (),
        "guided_json": (),
        "guided_regex": (),
        "include_stop_str_in_output": (False,),
        "json_schema": (),
        "mirostat": (0,),
        "modalities": (["text"],),
        "no_repeat_ngram_size": (0,),
        "prediction": (),
        "prompt_logprobs": (),
        "reasoning_effort": ("none",),
        "response_format": ({"type": "text"},),
        "skip_special_tokens": (True,),
        "structured_outputs": (),
        "suffix": ("",),
        "tool_choice": ("none", "auto"),
        "tools": ([],),
        "typical_p": (1,),
        "use_beam_search": (False,),
        "verbosity": (),
        "web_search_options": (),
    }
    length_names = (*Decoding.length_names, "max_completion_tokens")

    model: str | None = Field(None, description="The served model's name, if given.")
    max_completion_tokens: Count | None = Field(None, description="Another name for max_tokens.")
    stream_options: StreamOptions = StreamOptions()


class CompletionFields(OpenAiFields):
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
    unbuilt: ClassVar = OpenAiFields.unbuilt | {"echo": (False,), "best_of": (1,), "add_special_tokens": (False,)}

    messages: Messages
    logprobs: bool = False
    top_logprobs: Alternatives = 0
    chat_template_kwargs: dict[str, bool] = Field({}, description="The template's switches, such as enable_thinking.")

    @model_validator(mode="after")
    def _asks_for_logprobs(self) -> Self:
        if self.top_logprobs and not self.logprobs:
            raise bad_field("top_logprobs", "it needs logprobs to be true")
        if "add_generation_prompt" in self.chat_template_kwargs:
            raise bad_field("chat_template_kwargs", "add_generation_prompt is always true; leave it out")
        return self
