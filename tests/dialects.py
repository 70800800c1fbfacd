"""Scripted models that write tool calls and thinking, each with a small template in one family's format."""

import json
import random
from typing import NamedTuple

import jinja2
import numpy as np
from openai.types.chat import ChatCompletion, ChatCompletionChunk
from tokenizers import Tokenizer

from deployments.tokenizer.http.body import validated
from deployments.tokenizer.http.chat import chat_job
from deployments.tokenizer.http.openai_fields import ChatFields
from tests.scripted import END, SPELLINGS, TEXTLESS, read_events, write_vocabulary

TOOLS = "{% for tool in tools or [] %}{{ tool | tojson }}{% endfor %}"
TURNS = "{% for m in messages %}<s>{{ m.role }}:{{ m.reasoning_content }}{{ m.content }}CALLS{% endfor %}<pad>"
NO_THINKING = "{{ '<think>\\n\\n</think>\\n\\n' if enable_thinking is false }}"
HERMES_CALLS = "{% for c in m.tool_calls %}<tool_call>\n{{ c.function | tojson }}\n</tool_call>{% endfor %}"
LLAMA_CALLS = (
    "{% if m.tool_calls %}{{ raise_exception('one call a turn') if m.tool_calls[1] }}"
    '{"name": "{{ m.tool_calls[0].function.name }}", "parameters": {{ m.tool_calls[0].function.arguments | tojson }}}'
    "{% endif %}"
)
MISTRAL_CALLS = (
    "{% if m.tool_calls %}[TOOL_CALLS][{% for c in m.tool_calls %}{{ raise_exception('bad id') if c.id | length != 9 }}"
    """{{ (c.function | tojson)[:-1] }}, "id": "{{ c.id }}"}{{ ', ' if not loop.last }}{% endfor %}]{% endif %}"""
    "{{ '#' ~ m.tool_call_id if m.tool_call_id }}"
)
# Tokens that straddle the edges of markers and arguments.
STRADDLING = [
    ".<",
    ">\n{",
    '": {"',
    '"}}',
    "}\n</",
    ">\n\n{",
    "}}]",
    '\\"}',
    ">\n<tool",
    "[{",
    '")',
    "e\n</",
    "2,",
    ">\nR",
]
EACH_CALL = "{% for c in m.tool_calls %}{% set f = c.function %}CALL{% endfor %}"
EACH_PAIR = "{% for k, v in f.arguments.items() %}PAIR{% endfor %}"
QUOTED = (
    "{% macro q(v) %}{% if v is string %}<|\"|>{{ v }}<|\"|>{% elif v is mapping %}{{ '{' }}{% for k in v %}"
    "{{ k }}:{{ q(v[k]) }}{{ ',' if not loop.last }}{% endfor %}}{% elif v is sequence %}[{% for each in v %}"
    "{{ q(each) }}{{ ',' if not loop.last }}{% endfor %}]{% else %}{{ v | tojson }}{% endif %}{% endmacro %}"
)


class Family(NamedTuple):
    template: str
    text_tokens: tuple[str, ...] = ()
    special_tokens: tuple[str, ...] = ()
    opener: str = "<tool_call>\n"
    between: str | None = "\n</tool_call>\n<tool_call>\n"
    closer: str = "\n</tool_call>"
    call: str = '{{"name": "{}", "arguments": {}}}'
    snippet: str = ""  # With this Jinja, the calls are written as the template writes them.
    thought: str = "<think>\n{}\n</think>\n\n"
    answer: str = "{}"
    lead: str = "{}"  # text before calls
    end_tokens: tuple[str, ...] = ()

    def calls(self, *calls):
        if not self.snippet:
            return self.opener + (self.between or "").join(self.call.format(*call) for call in calls) + self.closer
        parsed = [
            {"id": "abcdef123", "function": {"name": name, "arguments": json.loads(text)}} for name, text in calls
        ]
        return _JINJA.from_string(self.snippet).render(m={"tool_calls": parsed})

    @property
    def thinks(self):
        return self.thought.partition("{}")[2].strip() in self.template

    def reply(self, thought="", text="", calls=()):
        body = (self.lead.format(text) if text else "") + self.calls(*calls) if calls else self.answer.format(text)
        return (self.thought.format(thought) if thought else "") + body


_JINJA = jinja2.Environment()
_JINJA.filters["tojson"] = lambda value: json.dumps(value, ensure_ascii=False)


def writing(call, pair="", around="CALLS", ending="", **fields):
    """A family whose template writes each call, and each of its arguments, in this way."""
    calls = EACH_CALL.replace("CALL", call.replace("PAIRS", EACH_PAIR.replace("PAIR", pair)))
    snippet = QUOTED + "{% if m.tool_calls %}" + around.replace("CALLS", calls) + "{% endif %}"
    return Family(TOOLS + TURNS.replace("CALLS", snippet) + ending, snippet=snippet, **fields)


HERMES_TEMPLATE = TOOLS + TURNS.replace("CALLS", HERMES_CALLS) + NO_THINKING
HERMES_TOKENS = ("<tool_call>", "</tool_call>", "<think>", "</think>")
HARMONY_CALL = " to=functions.{{ f.name }}<|channel|>commentary json<|message|>{{ f.arguments | tojson }}"
NEXT_MESSAGE = "<|end|><|start|>assistant"
FAMILIES = {
    "hermes": Family(HERMES_TEMPLATE, text_tokens=HERMES_TOKENS),
    "hermes with special tokens": Family(HERMES_TEMPLATE, special_tokens=HERMES_TOKENS),
    "no tools": Family(TURNS.replace("CALLS", "")),
    "llama": Family(
        TOOLS + TURNS.replace("CALLS", LLAMA_CALLS),
        special_tokens=("<|python_tag|>",),
        opener="<|python_tag|>",
        between=None,
        closer="",
        call='{{"name": "{}", "parameters": {}}}',
    ),
    "mistral-nemo": Family(
        TOOLS + TURNS.replace("CALLS", MISTRAL_CALLS),
        special_tokens=("[TOOL_CALLS]",),
        opener="[TOOL_CALLS][",
        between=", ",
        closer="]",
        call='{{"name": "{}", "arguments": {}, "id": "abcdef123"}}',
    ),
    "mistral": writing(
        "[TOOL_CALLS]{{ f.name }}[CALL_ID]{{ c.id }}[ARGS]{{ f.arguments | tojson }}",
        special_tokens=("[TOOL_CALLS]", "[CALL_ID]", "[ARGS]"),
    ),
    "kimi": writing(
        "<|tool_call_begin|>functions.{{ f.name }}:{{ loop.index0 }}"
        "<|tool_call_argument_begin|>{{ f.arguments | tojson }}<|tool_call_end|>",
        around="<|tool_calls_section_begin|>CALLS<|tool_calls_section_end|>",
        text_tokens=("<|tool_calls_section_begin|>", "<|tool_call_begin|>", "<|tool_call_end|>"),
    ),
    "qwen-xml": writing(
        "{{ '\n' if not loop.first }}<tool_call>\n<function={{ f.name }}>\nPAIRS</function>\n</tool_call>",
        "<parameter={{ k }}>\n{{ v | tojson if v is mapping or (v is sequence and v is not string) else v }}"
        "\n</parameter>\n",
        ending=NO_THINKING,
        text_tokens=HERMES_TOKENS,
    ),
    "glm": writing(
        "<tool_call>{{ f.name }}PAIRS</tool_call>",
        "<arg_key>{{ k }}</arg_key><arg_value>{{ v if v is string else v | tojson }}</arg_value>",
        ending=NO_THINKING,
        text_tokens=HERMES_TOKENS,
        special_tokens=("<arg_key>", "</arg_key>", "<arg_value>", "</arg_value>"),
        thought="<think>{}</think>",
    ),
    "deepseek": writing(
        '<｜DSML｜invoke name="{{ f.name }}">\nPAIRS</｜DSML｜invoke>\n',
        '<｜DSML｜parameter name="{{ k }}" string="{{ (v is string) | tojson }}">'
        "{{ v if v is string else v | tojson }}</｜DSML｜parameter>\n",
        around="{{ '\n\n' }}<｜DSML｜function_calls>\nCALLS</｜DSML｜function_calls>",
        special_tokens=("｜DSML｜",),
    ),
    "gemma4": writing(
        "<|tool_call>call:{{ f.name }}{{ q(f.arguments) }}<tool_call|>",
        ending="{{ '<|channel>thought\\n<channel|>' if enable_thinking is false }}",
        special_tokens=("<|tool_call>", "<tool_call|>", '<|"|>', "<|channel>", "<channel|>"),
        thought="<|channel>thought\n{}\n<channel|>",
    ),
    "olmo": writing(
        "{{ '\n' if not loop.first }}{{ f.name }}(PAIRS)",
        "{{ ', ' if not loop.first }}{{ k }}={{ v | tojson }}",
        around="<function_calls>CALLS</function_calls>",
    ),
    "harmony": writing(
        "{% if loop.first %}" + HARMONY_CALL + "{% endif %}",
        ending="{# <|channel|>analysis<|message|>" + NEXT_MESSAGE + " #}",
        special_tokens=("<|channel|>", "<|message|>", "<|end|>", "<|start|>", "<|constrain|>"),
        between=None,
        thought="<|channel|>analysis<|message|>{}" + NEXT_MESSAGE,
        answer="<|channel|>final<|message|>{}",
        lead="<|channel|>commentary<|message|>{}" + NEXT_MESSAGE,
    ),
}


class Speaker:
    """A stage whose model says the first of `texts` that it still can, in tokens that `seed` picks."""

    def __init__(self, stage, folder, family, context=4096, tokenizer_config=None, **settings):
        self.family, self.texts, self.seed, self.prompt, self._start = family, (), 0, "", 0
        added = [*STRADDLING, *family.text_tokens, *family.special_tokens]
        self._names = [b"<s>", b"</s>", b"<pad>", *SPELLINGS[3:], *(name.encode() for name in added)]
        ends = [END, *(self._names.index(name.encode()) for name in family.end_tokens)]
        write_vocabulary(folder, family.template, vocab_size=len(self._names), n_positions=context, eos_token_id=ends)
        tokenizer = Tokenizer.from_file(str(folder / "tokenizer.json"))
        tokenizer.add_tokens([*STRADDLING, *family.text_tokens])
        tokenizer.add_special_tokens(list(family.special_tokens))
        tokenizer.save(str(folder / "tokenizer.json"))
        config = {"chat_template": family.template, "chat_control_tokens": family.text_tokens}
        (folder / "tokenizer_config.json").write_text(json.dumps(config | (tokenizer_config or {})))
        self._ids = {name: id_ for id_, name in enumerate(self._names) if id_ > TEXTLESS}
        self.served = stage(self._script, folder=folder, **settings)
        route = self.served.route
        self.served.route = lambda job: self._hear(next(iter(job.tasks.values())).prompt) or route(job)

    def says(self, *texts, seed=0):
        self.texts, self.seed = texts, seed
        return self

    def post(self, path="/v1/chat/completions", **fields):
        chat = {"messages": [{"role": "user", "content": "hi"}]} if "chat" in path else {}
        return self.served.post(path, **{"temperature": 0, "max_tokens": 300} | chat | fields)

    def reads(self, **fields):
        """The prompt for a chat, with no reply."""
        job = chat_job(
            self.served.translator, validated({"messages": [{"role": "user", "content": "hi"}]} | fields, ChatFields)
        )
        return self._spell(job.tasks[0].prompt).decode()

    def _spell(self, tokens):
        return b"".join(self._names[token] for token in tokens)

    def _hear(self, prompt):
        """What a template writes after its `<pad>` counts as said."""
        self._start = len(prompt) - (prompt[::-1].index(TEXTLESS) if TEXTLESS in prompt else 0)
        self.prompt = self._spell(prompt[: self._start]).decode(errors="replace")

    def _script(self, tokens):
        said = self._spell(tokens[self._start :])
        logits = np.full(len(self._names), -30, np.float32)
        logits[END] = -10
        for rank, text in reversed(list(enumerate(self.texts))):
            if (data := text.encode()).startswith(said):
                logits[self._next(data[len(said) :])] = 90 - 12 * rank
        return logits

    def _next(self, rest):
        specials = [name.encode() for name in (*self.family.special_tokens, *self.family.end_tokens)]
        room = min([rest.index(name) or len(name) for name in specials if name in rest], default=len(rest))
        if any(rest.startswith(name) for name in specials):
            return self._names.index(rest[:room])
        fitting = [self._ids[rest[:size]] for size in range(1, min(room, 40) + 1) if rest[:size] in self._ids]
        return random.Random(f"{self.seed} {len(rest)}").choice(fitting) if rest else END


def ask(model, **fields):
    """The reply's thinking, content, calls and finish reason, once its stream is seen to say the same."""
    response = model.post(**fields)
    assert response.status_code == 200, response.text
    (choice,) = ChatCompletion.model_validate(response.json()).choices
    message = choice.message
    calls = [(call.function.name, call.function.arguments) for call in message.tool_calls or []]
    whole = getattr(message, "reasoning_content", ""), message.content or "", calls, choice.finish_reason

    chunks = [ChatCompletionChunk.model_validate(each) for each in read_events(model.post(**fields, stream=True).text)]
    deltas, streamed = [chunk.choices[0].delta for chunk in chunks], []
    for call in (call for delta in deltas for call in delta.tool_calls or []):
        assert (call.index == len(streamed)) == bool(call.id) == bool(call.function.name)
        streamed += [(call.function.name, "")] if call.id else []
        streamed[call.index] = streamed[call.index][0], streamed[call.index][1] + call.function.arguments
    reasoning = "".join(getattr(delta, "reasoning_content", "") for delta in deltas)
    content = "".join(delta.content or "" for delta in deltas)
    assert (reasoning, content, streamed, chunks[-1].choices[0].finish_reason) == whole
    assert chunks[-1].blocklist == response.json()["blocklist"]
    model.hits = response.json()["blocklist"]["hits"]
    return whole


def named_events(text):
    """Of a stream from /v1/responses."""
    *frames, done, _ = text.split("\n\n")
    assert done == "data: [DONE]"
    events = [json.loads(frame.partition("\ndata: ")[2]) for frame in frames]
    assert [frame.partition("\n")[0] for frame in frames] == [f"event: {event['type']}" for event in events]
    return events
