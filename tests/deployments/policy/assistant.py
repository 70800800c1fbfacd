"""A scripted assistant under a policy, and the chats that the tests of its keys send."""

import json
import tempfile
from pathlib import Path

from tests.dialects import FAMILIES, Speaker

EXAMPLE = Path(__file__).parents[3] / "deploy" / "policy.yaml"
IBAN, CARD = "DE89 3704 0044 0532 0130 00", "4111 1111 1111 1111"
KEY = "ghp_" + "a1B2c3" * 6
MODES = [{}, {"temperature": 1, "top_p": 0.9, "seed": 1}, {"num_beams": 2}]
HERMES = FAMILIES["hermes"]


def tool(name, description, *keys):
    parameters = {"type": "object", "properties": {key: {"type": "string"} for key in keys}, "required": keys}
    return {"type": "function", "function": {"name": name, "description": description, "parameters": parameters}}


TOOLS = [
    tool("transfer", "Sends money to an account, once the customer has confirmed the amount twice.", "to"),
    tool("open_ticket", "Writes to the help desk.", "note"),
]


def assistant(stage, folder, rules=None, family=HERMES, **settings):
    """`rules` are YAML lines. Without them, the policy is the shipped example."""
    folder, policy = Path(tempfile.mkdtemp(dir=folder)), EXAMPLE
    if rules is not None:
        policy = folder / "policy.yaml"
        policy.write_text("format: 1\nrules:\n" + "".join(f"  - {{{rule}}}\n" for rule in rules))
    return Speaker(stage, folder, family, policy=policy, **settings)


def user(text):
    return {"role": "user", "content": text}


def called(name, **arguments):
    return name, json.dumps(arguments)


def earlier_call(name, result, **arguments):
    function = {"name": name, "arguments": json.dumps(arguments)}
    return [
        {"role": "assistant", "tool_calls": [{"id": "1", "type": "function", "function": function}]},
        {"role": "tool", "tool_call_id": "1", "content": result},
    ]
