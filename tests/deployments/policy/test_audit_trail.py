"""The audit log, the file of changes beside it, and what `/info` and the metrics say."""

import json
import stat

import pytest

from deployments.audit import lines
from deployments.audit.changes import ChangeTrail
from deployments.policy.operator_policy import OperatorPolicy
from deployments.settings import Settings
from tests.deployments.policy.assistant import CARD, HERMES, TOOLS, assistant, called, user
from tests.deployments.policy.test_policy import POLICY, post, tenant
from tests.scripted import prefers


@pytest.fixture
def log(tmp_path):
    (tmp_path / "logs").mkdir()
    return tmp_path / "logs" / "hits.jsonl"


def read(path):
    return [json.loads(line) for line in path.read_text().splitlines()]


def test_a_line_has_its_part_and_its_replys_id_and_a_requests_entry_only_by_its_place(stage, tmp_path, log):
    model = assistant(stage, tmp_path, ["name: a, kinds: [card], parts: [input, arguments]"], audit_log=log)
    model.says(HERMES.reply("Ana", calls=[called("transfer", to=CARD)]))
    reply = model.post(messages=[user(CARD)], tools=TOOLS, blocked_phrases=["Bo", "Ana"]).json()
    assert [(each["part"], each["entry"], each["id"]) for each in read(log)] == [
        ("input", "card", reply["id"]),
        ("reasoning", "blocked_phrases[1]", reply["id"]),
        ("arguments", "card", reply["id"]),
    ]
    assert stat.S_IMODE(log.stat().st_mode) == 0o600


def test_the_context_is_60_characters_on_each_side_with_every_match_hidden(stage, tmp_path, log):
    rules = ["name: a, kinds: [card]", "name: b, phrases: [gold], action: report, parts: [input, content]"]
    model = assistant(stage, tmp_path, rules, audit_log=log, audit_context=True)
    model.says(f"{'x' * 70} {CARD} gold {'y' * 70}").post(messages=[user(f"gold for {CARD}")])
    assert [each["context"] for each in read(log)] == [
        "[redacted] for [redacted]",
        f"{'x' * 59} [redacted] [redacted] {'y' * 48}",
        f"{'x' * 48} [redacted] [redacted] {'y' * 59}",
    ]


def test_lines_wait_while_the_log_cannot_be_written_and_info_shows_that(stage, log, monkeypatch):
    monkeypatch.setattr(lines, "MOST_WAITING_BYTES", 300)
    served = stage(prefers("a cat"), audit_log=log)
    log.parent.rename(away := log.parent.with_name("away"))
    for _ in range(3):
        assert served.generate(blocked_phrases=["cat"])["text"] == "a [redacted]"
    status = served.run(served.client.get("/info")).json()["audit"]
    assert ("cannot be written" in status["error"], status["waiting"], status["lost"]) == (True, 2, 1)
    away.rename(log.parent)
    served.generate(blocked_phrases=["cat"])
    assert len(read(log)) == 3
    assert served.run(served.client.get("/info")).json()["audit"] == {"error": None, "waiting": 0, "lost": 1}


def test_each_change_and_each_failed_load_is_named(tmp_path, log, caplog):
    (tmp_path / "moons.txt").write_text("moon\n")
    (path := tmp_path / "policy.yaml").write_text(POLICY)
    now, settings = [0.0], Settings(policy=path, removal_delay=0)
    operator = OperatorPolicy(settings, lambda _: True, lambda: now[0], trail=ChangeTrail(log))

    def save(text):
        path.write_text(text)
        for _ in range(10):
            now[0] += 1
            operator.poll()

    changed = POLICY.replace("  - {name: mail, kinds: [email]}\n", "").replace("redact", "report", 1)
    save(changed.replace(tenant("south"), tenant("west").replace("west", "south")))
    save("rules: [")
    first, *_, last, failed = read(log.with_name("hits.changes.jsonl"))
    named = ["`cats` changed its `action` from redact to report", "`mail` was removed", "`south` changed its keys"]
    assert all(each in " ".join(last["changes"]) and each in caplog.text for each in named)
    assert "moons.txt" not in caplog.text
    assert (last["previous"], last["version"]) == (first["version"], operator.policy.version)
    assert [rule["name"] for rule in last["rules"]] == ["operator", "cats", "moons", "instructions"]
    assert (failed["event"], "policy.yaml, line " in failed["error"]) == ("failed load", True)


def test_a_tenant_has_two_keys_and_outcomes_of_its_own_and_sees_no_path(stage, tmp_path, log):
    keys = [tenant(name).split()[-1][:-1] for name in ("old", "new")]
    rules = "rules: [{name: a, phrases: [cat], action: stop}]"
    (path := tmp_path / "policy.yaml").write_text(f"format: 1\ntenants: {{north: {{key_sha256: {keys}}}}}\n{rules}")
    served = stage(prefers("a cat"), policy=path, audit_log=log, api_key="own-key")
    assert [served.run(post(served, name)).status_code for name in ("old", "new", "other")] == [200, 200, 401]
    assert served.recorder.outcomes == ["stopped", "stopped", "unauthorized"]
    log.parent.rename(log.parent.with_name("away"))
    served.run(post(served, "old"))
    seen = (served.client.get("/info", headers={"Authorization": f"Bearer {name}-key"}) for name in ("old", "own"))
    assert [str(log) in served.run(each).text for each in seen] == [False, True]
