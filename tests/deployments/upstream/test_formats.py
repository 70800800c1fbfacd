"""Thinking and tool calls, whose markers and end tokens an engine knows nothing of."""

import pytest

from tests.dialects import FAMILIES, Speaker, ask
from tests.upstream_stage import UpstreamStage

PARAMETERS = {"type": "object", "properties": {"city": {"type": "string"}}}
TOOLS = [{"type": "function", "function": {"name": "sky", "parameters": PARAMETERS}}]


@pytest.mark.parametrize("name", ["hermes", "qwen-xml", "gemma4", "harmony"])
def test_a_reply_comes_apart_and_is_steered_in_every_part(tmp_path, name):
    family = FAMILIES[name]
    model = Speaker(lambda script, folder: UpstreamStage(folder, script), tmp_path, family)
    model.says(*(family.reply("Oslo", calls=[("sky", f'{{"city": "{city}"}}')]) for city in ("cat", "dog")))
    fields = {"tools": TOOLS, "blocked_phrases": ["oslo"], "bad_words": ["cat"]}
    assert ask(model, **fields) == ("[redacted]", "", [("sky", '{"city": "dog"}')], "tool_calls")
    assert [(hit["part"], hit["action"]) for hit in model.hits] == [("reasoning", "redact"), ("arguments", "rewind")]
    model.served.translator.checker.close()
    assert model.served.is_idle
    model.served.loop.close()
