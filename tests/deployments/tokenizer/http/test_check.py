"""`POST /check`, which runs no model."""

import hashlib
import json

import pytest

POLICY = f"""
format: 1
tenants:
  support: {{key_sha256: {hashlib.sha256(b"support").hexdigest()}}}
rules:
  - {{name: personal data, kinds: [email], except_tools: [send]}}
  - {{name: refunds, phrases: [full refund], tenants: [support], action: stop, message: Ask a person.}}
  - {{name: keys, phrases: [hunter2], parts: [input], action: stop, message: No passwords.}}
"""


def no_model(tokens):
    raise AssertionError("the model was run")


def check(served, text, key="own", **fields):
    headers = {"Authorization": f"Bearer {key}", "X-Request-Id": "r1"}
    return served.run(served.client.post("/check", json={"text": text} | fields, headers=headers))


@pytest.fixture
def served(stage, tmp_path):
    (tmp_path / "policy.yaml").write_text(POLICY)
    files = {"policy": tmp_path / "policy.yaml", "audit_log": tmp_path / "hits.jsonl"}
    return stage(no_model, api_key="own", audit_context=True, **files)


def test_it_applies_the_tenants_rules_and_accounts_for_the_hits(served, tmp_path):
    hits = [{"at": 5, "rule": "personal data", "action": "redact"}]
    blocklist = {"version": served.translator.rules.policy.version, "hits": hits}
    reply = check(served, "Mail ada@example.org a full refund").json()
    assert reply == {"text": "Mail [redacted] a full refund", "stopped": False, "blocklist": blocklist}
    line = json.loads((tmp_path / "hits.jsonl").read_text())
    assert (line["request_id"], line["entry"], line["context"]) == ("r1", "email", reply["text"])
    assert [hit.rule for hit in served.recorder.hits] == ["personal data"]
    reply = check(served, "Yes. Full refunds for all", key="support").json()
    assert (reply["text"], reply["stopped"]) == ("Yes. Ask a person.", True)
    assert check(served, "a", key="wrong").status_code == 401


def test_parts_tools_and_a_requests_rules(served):
    reply = check(served, "Ana has hunter2", part="input", private_values={"NAME": ["Ana"]}).json()
    assert (reply["text"], reply["stopped"], reply["message"]) == ("[NAME] has ", True, "No passwords.")
    arguments = '{"to": "ada@example.org"}'
    assert check(served, arguments, part="arguments", tool="send").json()["text"] == arguments
    assert check(served, arguments, part="arguments").json()["text"] == '{"to": "[redacted]"}'


@pytest.mark.parametrize(
    "fields", [{"text": 1}, {"part": "output"}, {"blocked_token_ids": [1]}, {"blocked_phrases": [" "]}, {"n": 2}]
)
def test_a_bad_field_is_named(served, fields):
    response = check(served, **{"text": "a"} | fields)
    assert (response.status_code, [response.json()["error"]["param"]]) == (400, list(fields))


def test_it_applies_list_files_and_user_config_and_fails_closed_without_them(stage, tmp_path):
    def unanswered():
        raise LookupError

    served = stage(no_model, blocklist=[tmp_path / "list.txt"])
    rules, text = served.translator.rules, "Acme, Globex or Initech"
    rules.read_inline = unanswered
    assert "list.txt" in check(served, text).json()["error"]["message"]
    (tmp_path / "list.txt").write_text("Acme\n")
    assert check(served, text).status_code == 503
    rules.read_inline = lambda: {"phrases": ["Globex"]}
    assert check(served, text).json()["text"] == "[redacted], [redacted] or Initech"
    for config in ({"phrases": ["Initech"]}, {"phrases": [False]}):
        rules.read_inline = lambda config=config: config
        rules.follow_inline()
        rules.poll()
        assert check(served, text).json()["text"] == "[redacted], Globex or [redacted]"
