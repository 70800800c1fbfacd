from typing import Literal

import openai
import pytest
from openai.types import Completion, Model
from openai.types.chat import ChatCompletion, ChatCompletionChunk
from openai.types.responses import Response
from pydantic import BaseModel

from tests.checkpoints import SMOL
from tests.served.conftest import KEY

QUESTION = [{"role": "developer", "content": "Be brief."}, {"role": "user", "content": "What is France's capital?"}]


@pytest.fixture(scope="module")
def api(running):
    return openai.OpenAI(base_url=f"{running.url}/v1", api_key=KEY, max_retries=0)


def checked(kind, reply):
    """The client builds its replies without validating them."""
    return kind.model_validate(reply.to_dict(), strict=True)


def test_models(api):
    assert [checked(Model, model).id for model in api.models.list()] == [SMOL]
    assert api.models.retrieve(SMOL).id == SMOL


@pytest.mark.filterwarnings("ignore:deprecated:DeprecationWarning")  # The package calls this route so.
def test_a_completion_plain_and_streamed(api):
    fields = {"model": SMOL, "prompt": ["1, 2,", "a, b,"], "n": 2, "seed": 3, "max_tokens": 6, "logprobs": 2}
    plain = checked(Completion, api.completions.create(**fields))
    *chunks, last = api.completions.create(**fields, stream=True, stream_options={"include_usage": True})
    assert checked(Completion, last).usage == plain.usage
    texts = [""] * 4
    for chunk in chunks:
        (choice,) = chunk.choices
        texts[choice.index] += choice.text
        choice.finish_reason = choice.finish_reason or "stop"  # The package's type has no null here.
        checked(Completion, chunk)
    assert texts == [choice.text for choice in plain.choices]


def test_a_chat_plain_streamed_and_blocked(api):
    fields = {"model": SMOL, "messages": QUESTION, "temperature": 0, "max_completion_tokens": 12}
    plain = checked(ChatCompletion, api.chat.completions.create(**fields, logprobs=True, top_logprobs=2))
    assert "Paris" in plain.choices[0].message.content
    chunks = [checked(ChatCompletionChunk, chunk) for chunk in api.chat.completions.create(**fields, stream=True)]
    assert "".join(chunk.choices[0].delta.content or "" for chunk in chunks) == plain.choices[0].message.content

    with api.chat.completions.stream(
        **fields | {"stop": "."}, extra_body={"bad_words": ["paris"], "num_beams": 2}
    ) as s:
        assert "Paris" not in "".join(event.delta for event in s if event.type == "content.delta")


def test_a_second_turn_is_found_in_the_cache(api):
    first = api.chat.completions.create(model=SMOL, messages=QUESTION, temperature=0, max_tokens=8)
    messages = [*QUESTION, first.choices[0].message, {"role": "user", "content": "And Spain's?"}]
    second = api.chat.completions.create(model=SMOL, messages=messages, max_tokens=1)
    assert first.usage.total_tokens - 16 <= second.usage.prompt_tokens_details.cached_tokens <= first.usage.total_tokens


@pytest.mark.parametrize("stream", [False, True])
def test_errors_arrive_as_the_packages_types(api, stream):
    fields = {"model": SMOL, "messages": QUESTION, "stream": stream}
    with pytest.raises(openai.BadRequestError) as raised:
        api.chat.completions.create(**fields, top_p=2)
    assert raised.value.param == "top_p"
    with pytest.raises(openai.NotFoundError):
        api.chat.completions.create(**fields | {"model": "gpt-4"})
    with pytest.raises(openai.AuthenticationError):
        api.with_options(api_key="wrong").chat.completions.create(**fields)


class Capital(BaseModel):
    city: Literal["Paris", "Rome"]
    is_large: bool


TOOL = openai.pydantic_function_tool(Capital, name="look_up", description="Looks a capital up.")
SHORT = {"model": SMOL, "temperature": 0}


def test_parse_and_stream_give_typed_output(api):
    chat = SHORT | {"messages": QUESTION, "response_format": Capital, "max_tokens": 40}
    responses = SHORT | {"input": QUESTION, "text_format": Capital, "max_output_tokens": 40}
    capital = api.chat.completions.parse(**chat).choices[0].message.parsed
    assert capital.city == "Paris"
    assert checked(Response, api.responses.parse(**responses)).status == "completed"
    with api.responses.stream(**responses) as stream:
        assert stream.get_final_response().output_parsed == capital
    with api.chat.completions.stream(**chat, extra_body={"bad_words": ["Paris"]}) as stream:
        assert stream.get_final_completion().choices[0].message.parsed.city == "Rome"
    with pytest.raises(openai.ContentFilterFinishReasonError):
        api.chat.completions.parse(**chat, extra_body={"blocked_phrases": ["Paris"]})


def test_a_tool_round_trip_on_chat(api):
    fields = SHORT | {"tools": [TOOL], "parallel_tool_calls": False}
    with api.chat.completions.stream(**fields, messages=QUESTION, tool_choice="required", max_tokens=80) as stream:
        (choice,) = stream.get_final_completion().choices
    (call,) = choice.message.tool_calls
    assert (choice.finish_reason, call.function.name) == ("tool_calls", "look_up")
    assert isinstance(call.function.parsed_arguments, Capital)
    history = [*QUESTION, choice.message, {"role": "tool", "tool_call_id": call.id, "content": "It is Paris."}]
    reply = api.chat.completions.create(**fields, messages=history, tool_choice="none", max_tokens=24)
    assert checked(ChatCompletion, reply).choices[0].message.content


def test_a_tool_round_trip_on_responses(api):
    fields = SHORT | {"tools": [TOOL], "parallel_tool_calls": False}
    with api.responses.stream(**fields, input=QUESTION, tool_choice="required", max_output_tokens=80) as stream:
        arguments = "".join(event.delta for event in stream if event.type == "response.function_call_arguments.delta")
        (call,) = stream.get_final_response().output
    assert call.parsed_arguments == Capital.model_validate_json(arguments)
    history = [*QUESTION, call, {"type": "function_call_output", "call_id": call.call_id, "output": "It is Paris."}]
    assert api.responses.parse(**fields, input=history, tool_choice="none", max_output_tokens=24).output_text
    with pytest.raises(openai.BadRequestError, match="send the whole history"):
        api.responses.create(model=SMOL, input="And Spain's?", previous_response_id="resp_1")
