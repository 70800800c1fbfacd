"""The pipeline's two properties for chats, whose rules differ by part and by tool."""

import json
import random

import pytest

from decoding.rules.blocklist import Blocklist
from decoding.rules.policy import Policy
from decoding.rules.rule import REPLY_PARTS, Rule
from tests.decoding.guard import offline
from tests.deployments.policy.assistant import MODES, TOOLS, called
from tests.dialects import FAMILIES, Speaker

WORDS = ["cat", "catalog", "blue", "moon", "dog", "ok. So", "SECRET", "SECRET"]
PHRASES = ["cat", "blue moon", "dog", "moon*"]
NUMBER = r"\bk\d{3}\b"
ORDER = ("reasoning", "content", "arguments")


def made_up_rule(rng, name):
    parts, tools = tuple(rng.sample(REPLY_PARTS, rng.randint(1, 3))), ("transfer",) * rng.randint(0, 1)
    twin = offline.Rule("redact", "#", tuple(rng.sample(PHRASES, 2)), replaces=rng.choice(["match", "sentence"]))
    listed = Blocklist.of(twin.phrases)
    return Rule(name, listed, "redact", "#", parts=parts, except_tools=tools, replaces=twin.replaces), twin


def shown(reply):
    """The reply without the ids and the time that differ between any two."""
    for call in reply["choices"][0]["message"].get("tool_calls", ()):
        del call["id"]
    usage = reply["usage"]["completion_tokens"]
    return reply["choices"], reply["blocklist"], usage


@pytest.mark.parametrize("family", ["hermes", "qwen-xml", "harmony"])
def test_each_part_is_an_offline_edit_and_a_hidden_secret_changes_nothing(stage, tmp_path, family):
    model = Speaker(stage, tmp_path, FAMILIES[family])
    for seed in range(8):
        rng = random.Random(f"{family} {seed}")
        rules = [made_up_rule(rng, name) for name in "ab"]
        rules += [
            (
                Rule("secrets", Blocklist.of(patterns=[NUMBER]), "redact", "#"),
                offline.Rule("redact", "#", (), (NUMBER,)),
            )
        ]
        model.served.run(model.served.model.adopt(Policy.of(rules=[rule for rule, _ in rules])))
        texts = {part: " ".join(rng.choices(WORDS, k=4)) for part in REPLY_PARTS}
        (tool, key), mode, replies = rng.choice([("transfer", "to"), ("open_ticket", "note")]), rng.choice(MODES), []
        for secret in ("k123", "k931"):
            thought, text, argument = written = [texts[part].replace("SECRET", secret) for part in ORDER]
            model.says(model.family.reply(thought, text, [called(tool, **{key: argument})]), seed=seed)
            replies.append(model.post(tools=TOOLS, **mode).json())
        message = replies[-1]["choices"][0]["message"]
        arguments = json.loads(message["tool_calls"][0]["function"]["arguments"])
        for part, own, read in zip(
            ORDER, written, (message["reasoning"], message["content"], arguments[key]), strict=True
        ):
            twins = [
                twin
                for rule, twin in rules
                if part in rule.parts and (part != "arguments" or tool not in rule.except_tools)
            ]
            assert read == offline.reply(own, len(own), twins, [], "")[0], (seed, part)
        assert shown(replies[0]) == shown(replies[1]), seed
