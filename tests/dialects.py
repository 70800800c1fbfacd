"""Scripted models that write tool calls and thinking, each with a small template in one family's format."""

import json
import random
from typing import NamedTuple

import numpy as np
from tokenizers import Tokenizer

from tests.scripted import END, SPELLINGS, TEXTLESS, write_vocabulary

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
    "{{ c.function | tojson }}#{{ c.id }}{% endfor %}]{% endif %}{{ '#' ~ m.tool_call_id if m.tool_call_id }}"
)
# Tokens that straddle the edges of markers and arguments.
STRADDLING = [".<", ">\n{", '": {"', '"}}', "}\n</", ">\n\n{", "}}]", '\\"}', ">\n<tool", "[{"]


class Family(NamedTuple):
    template: str
    text_tokens: tuple[str, ...] = ()
    special_tokens: tuple[str, ...] = ()
    opener: str = "<tool_call>\n"
    between: str | None = "\n</tool_call>\n<tool_call>\n"
    closer: str = "\n</tool_call>"
    call: str = '{{"name": "{}", "arguments": {}}}'

    def calls(self, *calls):
        return self.opener + (self.between or "").join(self.call.format(*call) for call in calls) + self.closer


HERMES_TEMPLATE = TOOLS + TURNS.replace("CALLS", HERMES_CALLS) + NO_THINKING
HERMES_TOKENS = ("<tool_call>", "</tool_call>", "<think>", "</think>")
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
    "mistral": Family(
        TOOLS + TURNS.replace("CALLS", MISTRAL_CALLS),
        special_tokens=("[TOOL_CALLS]",),
        opener="[TOOL_CALLS][",
        between=", ",
        closer="]",
        call='{{"name": "{}", "arguments": {}, "id": "abcdef123"}}',
    ),
}


class Speaker:
    """A stage whose model says the first of `texts` that it still can, in tokens that `seed` picks."""

    def __init__(self, stage, folder, family, **settings):
        self.family, self.texts, self.seed, self.prompt = family, (), 0, ""
        added = [*STRADDLING, *family.text_tokens, *family.special_tokens]
        write_vocabulary(folder, family.template, vocab_size=len(SPELLINGS) + len(added), n_positions=4096)
        tokenizer = Tokenizer.from_file(str(folder / "tokenizer.json"))
        tokenizer.add_tokens([*STRADDLING, *family.text_tokens])
        tokenizer.add_special_tokens(list(family.special_tokens))
        tokenizer.save(str(folder / "tokenizer.json"))
        config = {"chat_template": family.template, "chat_control_tokens": family.text_tokens}
        (folder / "tokenizer_config.json").write_text(json.dumps(config))
        self._names = [b"<s>", b"</s>", b"<pad>", *SPELLINGS[3:], *(name.encode() for name in added)]
        self.served = stage(self._script, folder=folder, **settings)

    def says(self, *texts, seed=0):
        self.texts, self.seed = texts, seed
        return self

    def post(self, path="/v1/chat/completions", **fields):
        chat = {"messages": [{"role": "user", "content": "hi"}]} if "chat" in path else {}
        return self.served.post(path, **{"temperature": 0, "max_tokens": 300} | chat | fields)

    def _script(self, tokens):
        start = len(tokens) - tokens[::-1].index(TEXTLESS)
        self.prompt = b"".join(self._names[token] for token in tokens[:start]).decode()
        said = b"".join(self._names[token] for token in tokens[start:])
        logits = np.full(len(self._names), -30, np.float32)
        logits[END] = -10
        for rank, text in reversed(list(enumerate(self.texts))):
            if (data := text.encode()).startswith(said):
                logits[self._next(data[len(said) :])] = 90 - 12 * rank
        return logits

    def _next(self, rest):
        specials = [name.encode() for name in self.family.special_tokens]
        room = min([rest.index(name) or len(name) for name in specials if name in rest], default=len(rest))
        fitting = [id_ for id_, name in enumerate(self._names) if id_ > TEXTLESS and rest[:room].startswith(name)]
        if any(rest.startswith(name) for name in specials):
            return self._names.index(rest[:room])
        return random.Random(f"{self.seed} {len(rest)}").choice(fitting) if rest else END


def named_events(text):
    """Of a stream from /v1/responses."""
    *frames, done, _ = text.split("\n\n")
    assert done == "data: [DONE]"
    events = [json.loads(frame.partition("\ndata: ")[2]) for frame in frames]
    assert [frame.partition("\n")[0] for frame in frames] == [f"event: {event['type']}" for event in events]
    return events
