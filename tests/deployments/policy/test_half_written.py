"""A file that is written in place lifts no block until it has been unchanged for 15 s."""

import hashlib
import re
import time

import pytest

from deployments.policy import operator_policy
from tests.deployments.policy.watched import PAST_THE_DELAY, Watched

POLICY = f"""format: 1
tenants:
  north: {{key_sha256: {hashlib.sha256(b"north-key").hexdigest()}}}
rules:
  - name: rivals
    phrases:
      - Acme
      - Globex Corp
    allow:
      - acme thread
  - name: orders
    patterns:
      - ORD-[0-9]{{6}}
    kinds:
      - email
  - name: fish
    files:
      - fish.txt
    tenants:
      - north
    action: stop
"""
FILES = {"list.txt": "spam\ngreen eggs\nham\n", "policy.yaml": POLICY, "fish.txt": "pike\nred mullet\ncarp\n"}
BLOCKED = ["spam", "green eggs", "ham", "Acme", "Globex Corp", "ORD-123456", "bob@example.com"]


@pytest.fixture
def start(tmp_path):
    for name, content in FILES.items():
        (tmp_path / name).write_text(content)
    return lambda after=None: Watched(after, blocklist=str(tmp_path / "list.txt"), policy=tmp_path / "policy.yaml")


def assert_nothing_is_lifted(watched):
    assert watched.shows("; ".join(BLOCKED)) == "; ".join(["[redacted]"] * len(BLOCKED))
    assert watched.shows("pike, and red mullet", "north") == watched.shows("carp, and more", "north") == ""


@pytest.mark.parametrize("name", FILES)
def test_no_beginning_of_a_file_lifts_a_block_in_a_running_replica_or_a_new_one(start, tmp_path, name):
    running, content = start().wait(), FILES[name]
    whole = running.policy
    # At the end of each line, and inside an entry, an allowed phrase and a pattern.
    for cut in re.finditer(r"\A|\n|gre|mul|Glob|acme|ORD-\[0-9\]", content):
        (tmp_path / name).write_text(content[: cut.end()])
        for watched in (start(after=running), running.wait(1.25)):
            assert_nothing_is_lifted(watched)
    assert running.wait(PAST_THE_DELAY).policy == whole
    assert (running.operator.error, running.operator.warning, running.operator.waiting) == (None, None, None)


@pytest.mark.parametrize(
    ("name", "old", "new", "text"),
    [
        ("list.txt", "ham\n", "", "ham"),
        ("fish.txt", "carp\n", "", "carp"),
        ("policy.yaml", "      - Acme\n", "", "Acme"),
        ("policy.yaml", "acme thread", "acme nut", "acme nut"),
        ("policy.yaml", "    allow:", "    match: words\n    allow:", "Acmes"),
        ("policy.yaml", "    allow:", "    tenants: [north]\n    allow:", "Acme"),
        ("policy.yaml", "action: stop", "action: report", "carp"),
        ("policy.yaml", "- email", "- card", "bob@example.com"),
        ("policy.yaml", "{6}", "{7}", "ORD-123456"),
        ("policy.yaml", POLICY[POLICY.index("  - name: fish") :], "", "carp"),
    ],
)
def test_a_block_is_lifted_after_15_s_and_until_then_it_shows_as_waiting(start, tmp_path, name, old, new, text):
    watched, tenant = start().wait(), "north" if text == "carp" else None
    (tmp_path / name).write_text(FILES[name].replace(old, new))
    assert watched.wait(15).shows(text, tenant) != text
    assert watched.operator.waiting.startswith(f"{tmp_path / name}: removed ")
    assert watched.operator.waiting.endswith("(1) stay in force until the file has been unchanged for 15 s")
    assert text not in watched.operator.waiting
    assert watched.wait(0.25).shows(text, tenant) == text
    assert (watched.policy, watched.operator.waiting) == (start().policy, None)


@pytest.mark.parametrize(
    ("name", "old", "new", "text", "shown"),
    [
        ("list.txt", "ham", "jam", "jam", "[redacted]"),
        ("fish.txt", "carp", "dace", "dace", ""),
        ("policy.yaml", "- Acme", "- Hooli", "Hooli", "[redacted]"),
        ("policy.yaml", "acme thread", "acme nut", "acme thread", "[redacted] thread"),
        ("policy.yaml", "    allow:", "    action: stop\n    allow:", "Acme", ""),
        ("policy.yaml", "    allow:", "    replacement: a rival\n    allow:", "Acme", "a rival"),
    ],
)
def test_what_a_change_adds_takes_effect_at_once(start, tmp_path, name, old, new, text, shown):
    watched = start().wait()
    (tmp_path / name).write_text(FILES[name].replace(old, new))
    assert watched.wait(1.25).shows(text, "north") == shown


def test_additions_and_the_end_of_a_trial_leave_nothing_waiting(start, tmp_path):
    (tmp_path / "policy.yaml").write_text(POLICY.replace("action: stop", "action: report"))
    watched = start().wait()
    (tmp_path / "policy.yaml").write_text(POLICY.replace("- Acme", "- Acme\n      - Hooli"))
    (tmp_path / "list.txt").write_text(FILES["list.txt"] + "jam\n")
    assert (watched.wait().policy, watched.operator.waiting) == (start().policy, None)


@pytest.mark.parametrize("name", FILES)
def test_a_writer_that_stops_at_a_broken_file_lifts_nothing(start, tmp_path, name):
    watched = start().wait()
    (tmp_path / name).write_text("format: 1\nrules: []\n" if name == "policy.yaml" else "other\n")
    watched.wait()
    (tmp_path / name).write_text('["bro')
    assert_nothing_is_lifted(watched.wait(60))
    assert_nothing_is_lifted(start(after=watched).wait(60))


def test_each_change_starts_the_wait_again_but_only_for_its_own_file(start, tmp_path):
    watched = start().wait()
    (tmp_path / "fish.txt").write_text("pike\n")
    for count in range(1, 4):
        (tmp_path / "list.txt").write_text("spam\n" * count)
        (tmp_path / "policy.yaml").write_text(POLICY + "\n" * count)
        watched.wait(10)
    assert (watched.shows("ham"), watched.shows("carp", "north")) == ("[redacted]", "carp")


def test_entries_that_move_to_a_new_file_stay_blocked_until_that_is_whole(start, tmp_path):
    watched = start().wait()
    (tmp_path / "policy.yaml").write_text(POLICY.replace("fish.txt", "new.txt"))
    for content in ("pike\n", "pike\nred\n", "pike\nred mullet\n"):
        (tmp_path / "new.txt").write_text(content)
        assert_nothing_is_lifted(watched.wait(10))
    assert watched.wait(10).policy == start().policy


def test_a_file_that_is_cut_just_as_a_new_replica_reads_it_lifts_nothing(start, tmp_path, monkeypatch):
    first, read = start(), operator_policy.read_blocklist
    later = time.time() + 60
    monkeypatch.setattr(time, "time", lambda: later)
    monkeypatch.setattr(
        operator_policy, "read_blocklist", lambda path, *rest: path.write_text("a") and read(path, *rest)
    )
    assert_nothing_is_lifted(start(after=first))


def test_entries_take_effect_while_a_writer_never_pauses(start, tmp_path):
    watched = start().wait()
    with (tmp_path / "list.txt").open("w") as file:
        for number in range(14):
            print(f"word{number}", file=file, flush=True)
            watched.wait(0.25)
    assert {"word0", "word10", "ham"} <= watched.phrases


@pytest.mark.parametrize("name", FILES)
def test_a_new_replica_does_not_wait_for_a_file_that_changed_long_ago(start, tmp_path, monkeypatch, name):
    first = start()
    (tmp_path / name).write_text(FILES[name].replace("ham", "jam").replace("Acme", "Hooli").replace("carp", "dace"))
    assert start(after=first).operator.waiting
    later = time.time() + 15
    monkeypatch.setattr(time, "time", lambda: later)
    assert start(after=first).policy == start().policy != first.policy
