"""A large list is read, sent and compiled once, whatever changes beside it."""

import json
from collections import Counter
from pathlib import Path

import pytest

from decoding.rules.files import joining, reader
from deployments.cli.main import main
from deployments.sampler import lists
from deployments.sampler.local import LocalSampler
from tests.deployments.policy.watched import PAST_THE_DELAY, Watched
from tests.scripted import prefers

POLICY = """format: 1
rules:
  - {name: animals, files: [large.txt, small.txt], phrases: [cat], action: redact, replacement: pet}
"""
FILES = {"policy.yaml": POLICY, "large.txt": "dog\nfox\nowl\nelk\n", "small.txt": "ant\n"}
FILES |= {"long.txt": "oak\nelm\nash\nyew\n", "short.txt": "fir\n"}
SETTINGS = {"policy": "policy.yaml", "blocklist": ["long.txt", "short.txt"]}


@pytest.fixture(autouse=True)
def _files(tmp_path, monkeypatch):
    monkeypatch.setattr(joining, "LARGE_LIST", 4)
    monkeypatch.chdir(tmp_path)
    for name, content in FILES.items():
        Path(name).write_text(content)


@pytest.mark.parametrize(
    ("name", "content", "text"),
    [
        ("policy.yaml", POLICY + "  - {name: more, phrases: [moon], action: redact}\n", "a pet, a cow, a [redacted]"),
        ("policy.yaml", POLICY.replace("[cat]", "[cow]"), "a pet, a pet, a moon"),
        ("policy.yaml", POLICY.replace("pet", "beast"), "a beast, a cow, a moon"),
        ("small.txt", "cow\n", "a pet, a pet, a moon"),
        ("short.txt", "moon\n", "a pet, a cow, a [redacted]"),
    ],
)
def test_a_change_beside_a_large_list_leaves_it_alone(stage, monkeypatch, name, content, text):
    watched, work = Watched(**SETTINGS, on_block="redact").wait(), Counter()
    served = stage(prefers("a dog, a cow, a moon"), operator=watched.policy)
    served.run(served.model.adopt(watched.policy))
    told, untold = served.sampler, LocalSampler(served.translator.vocabulary, False)
    served.sample = untold
    assert served.generate()["text"] == "a pet, a cow, a moon"

    def counted(work_of, function):
        return lambda first, *rest: work.update(work_of(first)) or function(first, *rest)

    def large(kind, *blocklists):
        return [kind for each in blocklists if len(each.phrases) == 4]

    def sent(call):
        return large("sent", *call.lists)

    monkeypatch.setattr(reader, "read_bytes", counted(lambda path: {path.name} - {name}, reader.read_bytes))
    monkeypatch.setattr(lists, "CompiledList", counted(lambda each: large("compiled", each), lists.CompiledList))
    Path(name).write_text(content)
    for seconds in (2, PAST_THE_DELAY):
        served.sample = counted(sent, told)
        served.run(served.model.adopt(watched.wait(seconds).policy))
        for sampler in (told, untold):  # Only one replica of the sampler hears of a change in advance.
            served.sample = counted(sent, sampler)
            assert served.generate()["text"] == text
    assert not work


def test_a_new_allowed_phrase_does_not_compile_the_rules_lists_again(stage, monkeypatch):
    watched = Watched(policy="policy.yaml")
    served = stage(prefers("a dog, a hot dog"), operator=watched.policy)
    served.run(served.model.adopt(watched.policy))
    monkeypatch.delattr(lists, "CompiledList")
    Path("policy.yaml").write_text(POLICY.replace("[cat]", "[cat], allow: [hot dog]"))
    for seconds, text in ((2, "a pet, a hot pet"), (PAST_THE_DELAY, "a pet, a hot dog")):
        served.run(served.model.adopt(watched.wait(seconds).policy))
        assert served.generate()["text"] == text


def test_check_shows_a_rule_with_a_large_list_whole_and_with_the_servers_version(capsys):
    assert main(["check", "long.txt", "--policy", "policy.yaml", "--json"]) == 0
    shown = json.loads(capsys.readouterr().out)
    assert [rule["phrases"] for rule in shown["rules"]] == [["cat", "ant", "dog", "fox", "owl", "elk"]]
    assert shown["version"] == Watched(policy="policy.yaml", blocklist="long.txt").policy.version
