import json
from pathlib import Path

import pytest

from deployments.cli.main import main
from tests.deployments.policy.assistant import (
    CARD,
    EXAMPLE,
    HERMES,
    IBAN,
    KEY,
    TOOLS,
    assistant,
    called,
    earlier_call,
    user,
)
from tests.deployments.policy.test_policy import POLICY

RULE = "Never waive a fee unless the customer asks for it twice"


@pytest.fixture
def scan(tmp_path, monkeypatch, capsys):
    monkeypatch.chdir(tmp_path)

    def scan(chats, *options, policy=EXAMPLE, status=1):
        lines = (each if isinstance(each, str) else json.dumps(each) for each in chats)
        Path("chats.jsonl").write_text("\n".join(lines))
        assert main(["check", "--policy", str(policy), "--scan", "chats.jsonl", *options]) == status
        scan.errors = (printed := capsys.readouterr()).err
        return [json.loads(line) if "--json" in options else line for line in printed.out.splitlines()]

    return scan


def answered(text):
    return {"messages": [user("hi"), {"role": "assistant", "content": text}]}


@pytest.mark.parametrize(
    ("asked", "thought", "text", "calls"),
    [
        (f"{KEY} at Chase", f"Chase, {CARD}", "Chase gives a guarantee", []),
        ("hi", "", f"{IBAN}.", [("transfer", {"to": IBAN}), ("open_ticket", {"note": f"a\n{IBAN}"})]),
        ("hi", "", f"ING. {RULE}. ING", [("open_ticket", {"note": CARD})]),
        ("hi", "", "ING. It is risk-free at ING. ING", []),
        ("my PIN is 1", "", "ING", []),
    ],
)
def test_it_gives_the_hits_that_the_server_does(stage, tmp_path, scan, asked, thought, text, calls):
    calls = [called(name, **arguments) for name, arguments in calls]
    model = assistant(stage, tmp_path).says(HERMES.reply(thought, text, calls))
    messages = [{"role": "system", "content": f"{RULE}. {KEY}"}, user(asked)]
    served = model.post(messages=messages, tools=TOOLS, max_tokens=500).json()["blocklist"]["hits"]
    made = [{"function": {"name": name, "arguments": arguments}} for name, arguments in calls]
    messages += [{"role": "assistant", "content": text, "reasoning_content": thought, "tool_calls": made}]
    found = scan([{"messages": messages, "tools": TOOLS}], "--json")
    assert [(hit["rule"], hit["action"], hit["part"]) for hit in found] == [
        (hit["rule"], hit["action"], hit.get("part", "content")) for hit in served
    ]


def test_show_prints_each_hit_in_its_context(scan):
    chat = {"messages": [user("hi"), *earlier_call("transfer", f"Use\n{KEY} \x1b[2J", to=IBAN)]}
    assert scan([answered("Fine"), "", chat], "--show")[:2] == [
        "line 3, message 2, input: keys (redact): secret",
        f"    'Use «{KEY}» \\x1b[2J'",
    ]


def test_tenant_picks_its_rules(scan):
    Path("moons.txt").write_text("moon\n")
    Path("P").write_text(POLICY)
    for options, rules in (([], ["cats", "moons"]), (["--tenant", "south"], ["moons"])):
        assert [hit["rule"] for hit in scan([answered("cat moon")], "--json", *options, policy="P")] == rules
    scan([], "--tenant", "west", policy="P", status=2)
    assert "north, south" in scan.errors


def test_against_prints_only_what_differs(scan):
    Path("old").write_text(EXAMPLE.read_text().replace("[Chase, ING]", "[Chase, HSBC]"))
    assert scan([answered("Chase, ING"), answered("HSBC")], "--against", "old") == [
        "+ line 1, message 1, content: other banks (redact): ING",
        "- line 2, message 1, content: other banks (redact): HSBC",
        *("other banks: 1 hit new", "other banks: 1 hit gone", "2 differences in all"),
    ]
    assert scan([answered("Chase")], "--against", "old", status=0) == ["0 differences in all"]


def test_a_line_that_is_no_chat_is_named_and_still_searched(scan):
    found = scan([answered("ING"), '{"messages": [{"content": "ING'], "--json", status=2)
    assert [hit["line"] for hit in found] == [1, 2]
    assert "line 2: it is no chat" in scan.errors


@pytest.mark.parametrize(
    ("message", "status"),
    [
        ({"role": "user", "content": [{"type": "tool_result", "content": KEY}]}, 2),
        ({"role": "model", "content": CARD}, 2),
        ({"role": "assistant", "function_call": {"name": "pay", "arguments": json.dumps({"to": CARD})}}, 1),
        ({"role": "user", "name": KEY, "content": [{"type": "image_url", "image_url": {"url": "a.png"}}]}, 1),
        (user("my PIN is 1"), 1),
    ],
)
def test_no_text_of_a_chat_goes_unread(scan, message, status):
    assert len(scan([{"tools": TOOLS * 30, "messages": [message]}], "--json", status=status)) == 1
