"""`POST /v1/chat/completions`."""

import secrets
from collections.abc import Iterator, Sequence
from dataclasses import replace
from functools import partial

from decoding.state import HIDDEN, Delta, FinishReason, Token, listed
from deployments.messages import Job
from deployments.tokenizer.chat.fitting import ChatStyle
from deployments.tokenizer.chat.layout import Layout, Tool
from deployments.tokenizer.chat.parser import Parser, Part, Piece
from deployments.tokenizer.errors import bad_field
from deployments.tokenizer.http import shapes
from deployments.tokenizer.http.message_fields import Message
from deployments.tokenizer.http.openai_fields import ChatFields
from deployments.tokenizer.http.openai_writer import OpenAiWriter
from deployments.tokenizer.http.truncation import newest_that_fit
from deployments.tokenizer.jobs import Translator
from deployments.tokenizer.transcript import Choice, Transcript

VERBOSITIES = {"low": "Keep your answers brief.", "high": "Give thorough and detailed answers."}
SHARE_FOR_THE_REPLY = 4
"""Where earlier turns are dropped to fit a chat, the reply gets room for up to a quarter of the context."""


def chat_job(translator: Translator, fields: ChatFields, tenant: str | None = None, drops_turns: bool = False) -> Job:
    """With `drops_turns`, a chat that is too long for the context loses its oldest turns."""
    translator.check_model(fields.model)
    layout, effort = _with_tools(Layout(fields.answer), fields), fields.reasoning_effort
    thinking = {"enable_thinking": effort != "none", "reasoning_effort": effort} if effort else {}
    screen = translator.screen(tenant, drops_turns or fields.truncate_prompt_tokens is not None)
    style = ChatStyle(
        thinking | screen.variables(fields.chat_template_kwargs),
        [tool.function.for_template() for tool in fields.tools] if layout.tools else (),
        may_think=effort != "none",
        begins_turn=fields.add_generation_prompt is not False,
        continues=fields.continue_final_message,
    )
    messages = screen.messages(fields.messages)
    if sentence := VERBOSITIES.get(fields.verbosity):
        after_system = next((at for at, each in enumerate(messages) if not each.is_system), len(messages))
        messages.insert(after_system, Message.model_validate({"role": "system", "content": sentence}))
    prompt_of = partial(translator.chat_prompt, kept_tokens=fields.truncate_prompt_tokens, style=style)
    if drops_turns:
        context = translator.context_length
        wanted = next(iter(fields.lengths.values()), translator.settings.chat_tokens)
        prompt = newest_that_fit(
            messages, prompt_of, context - 1, context - min(wanted, context // SHARE_FOR_THE_REPLY)
        )
    else:
        prompt = prompt_of(messages)
    # With the call format and no tool to call, the grammar keeps a model that has seen calls from beginning one.
    knows_calls = bool(fields.tools) or any(each.tool_calls for each in messages)
    layout = replace(layout, syntax=translator.dialect.syntax(prompt.start, knows_calls))
    alternatives, prompts = fields.top_logprobs if fields.logprobs else None, [translator.fitted(prompt, fields)]
    return translator.job(fields, screen, prompts, translator.settings.chat_tokens, alternatives, layout=layout)


def _with_tools(layout: Layout, fields: ChatFields) -> Layout:
    tools: dict[str, Tool] = {}
    for index, function in enumerate(tool.function for tool in fields.tools):
        if function.name in tools:
            raise bad_field(f"tools[{index}]", f"an earlier tool is also named {function.name}")
        tools[function.name] = Tool(f"tools[{index}]", function.name, function.parameters, function.strict)
    choice, several = fields.tool_choice, fields.parallel_tool_calls
    if isinstance(choice, str):
        mode, names = choice, [] if choice == "none" else list(tools)
    elif choice.allowed_tools:
        mode, names = choice.allowed_tools.mode, [tool.function.name for tool in choice.allowed_tools.tools]
    else:
        assert choice.function
        mode, names, several = "required", [choice.function.name], False
    if unknown := [name for name in names if name not in tools]:
        raise bad_field("tool_choice", f"no tool in tools is named {unknown[0]!r:.200}")
    if mode == "required" and not names:
        raise bad_field("tool_choice", "it requires a call, and there is no tool to call")
    allowed = tuple(tool for tool in tools.values() if tool.name in names)
    return replace(layout, tools=allowed, must_call=mode == "required", may_call_several=several)


def parsed(transcript: Transcript, choice: Choice) -> Parser:
    parser = Parser(transcript)
    parser.feed(choice.whole)
    return parser


def blocklist_use_by_part(transcript: Transcript) -> shapes.BlocklistUse:
    """Each hit's place is counted in the part of the reply that has it."""
    use = shapes.blocklist_use_of(transcript)
    choices = (choice for choice in transcript.choices.values() if choice.hits)
    places = (place for each in choices for place in parsed(transcript, each).locate(hit.at for hit in each.hits))
    own = (hit for choice in transcript.choices.values() for hit in choice.hits)
    for detail, hit, (part, at) in zip(use["hits"][len(transcript.screened.hits) :], own, places, strict=True):
        detail["at"] = at
        if hit.action == "stop" and hit.part in ("reasoning", "arguments"):  # The reader may have none of that part.
            detail["part"] = hit.part
        elif part and part.kind in ("reasoning", "call"):
            detail["part"] = "reasoning" if part.kind == "reasoning" else "arguments"
        if part and part.kind == "call" and not part.is_held:
            detail["call"] = part.call
    return use


def count_reasoning_tokens(transcript: Transcript) -> int:
    syntax = transcript.options.syntax
    choices = transcript.choices.values() if syntax and syntax.thinking else ()
    return sum(parsed(transcript, choice).count_reasoning_tokens() for choice in choices)


def new_id(prefix: str) -> str:
    return f"{prefix}_{secrets.token_hex(12)}"


class ChatWriter(OpenAiWriter):
    id_prefix, chunk_object = "chatcmpl", "chat.completion.chunk"

    def __init__(self, translator: Translator, fields: ChatFields, transcript: Transcript) -> None:
        super().__init__(translator, fields, transcript)
        self._lists_tokens = fields.logprobs
        self._parsers: dict[int, Parser] = {}  # of the choices whose streams have begun

    def whole(self) -> shapes.ChatCompletion:
        choices = [self._choice(index, choice) for index, choice in self.transcript.choices.items()]
        return {**self._head, "object": "chat.completion", "choices": choices, **self._foot()}

    def events(self, index: int, delta: Delta) -> Iterator[object]:
        empty = {"index": index, "delta": {}, "logprobs": None, "finish_reason": None}
        if index not in self._parsers:
            self._parsers[index] = Parser(self.transcript)
            yield self._chunk(empty | {"delta": {"role": "assistant", "content": ""}}, is_last=False)
        parser = self._parsers[index]
        changes = [_change(piece) for piece in parser.feed(delta)]
        logprobs = self._logprobs(parser.tokens_to_list)
        for change in changes or [{"content": ""}] * (self._lists_tokens and bool(parser.tokens_to_list)):
            yield self._chunk(empty | {"delta": change, "logprobs": logprobs}, is_last=False)
            logprobs = None
        if delta.finish_reason:
            yield self._chunk(empty | {"finish_reason": _reason(parser, delta.finish_reason)}, is_last=True)

    def _blocklist_use(self) -> shapes.BlocklistUse:
        return blocklist_use_by_part(self.transcript)

    def _foot(self) -> shapes.OpenAiFoot:
        foot = super()._foot()
        foot["usage"]["completion_tokens_details"] = {"reasoning_tokens": count_reasoning_tokens(self.transcript)}
        return foot

    def _choice(self, index: int, choice: Choice) -> shapes.ChatChoice:
        parser = parsed(self.transcript, choice)
        content = parser.text_of("content") or (None if parser.calls else "")
        message: shapes.ChatMessage = {"role": "assistant", "content": content}
        if reasoning := parser.text_of("reasoning"):
            message["reasoning_content"] = message["reasoning"] = reasoning
        if refusal := parser.text_of("refusal"):
            message["refusal"] = refusal
        if parser.calls:
            message["tool_calls"] = [_call(part, part.text) for part in parser.calls]
        reason = _reason(parser, choice.finish_reason)
        logprobs = self._logprobs(parser.tokens_to_list)
        return {"index": index, "message": message, "logprobs": logprobs, "finish_reason": reason}

    def _logprobs(self, tokens: Sequence[Token]) -> shapes.ChatLogprobs | None:
        return {"content": [self._token(token) for token in listed(tokens)]} if self._lists_tokens else None

    def _token(self, token: Token) -> shapes.ChatToken:
        spelling = token.text.encode() if token.id == HIDDEN else self._translator.token_bytes[token.id]
        # A token of whole characters gives only what a stop string has left of it.
        is_whole = spelling.decode(errors="replace").encode() == spelling
        return {
            "token": token.text,
            "logprob": token.logprob,
            "bytes": list(token.text.encode() if is_whole and not token.pending_before else spelling),
            "top_logprobs": [self._alternative(*alternative) for alternative in token.alternatives],
        }

    def _alternative(self, token: int, logprob: float) -> shapes.ChatAlternative:
        spelling = self._translator.token_bytes[token]
        return {"token": spelling.decode(errors="replace"), "logprob": logprob, "bytes": list(spelling)}


def _reason(parser: Parser, reason: FinishReason | None) -> shapes.ChatFinishReason | None:
    return "tool_calls" if reason == "stop" and parser.calls else reason


def _call(part: Part, arguments: str) -> shapes.ToolCall:
    return {"id": new_id("call"), "type": "function", "function": {"name": part.name, "arguments": arguments}}


def _change(piece: Piece) -> dict[str, object]:
    part, text, is_first = piece
    if part.kind != "call":
        return {"reasoning_content": text, "reasoning": text} if part.kind == "reasoning" else {part.kind: text}
    return {
        "tool_calls": [{"index": part.call, **(_call(part, text) if is_first else {"function": {"arguments": text}})}]
    }
