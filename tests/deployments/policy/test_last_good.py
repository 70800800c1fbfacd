"""What a new replica takes from the replicas before it, and the warning about a reload that drops most entries."""

import hashlib
import logging

import pytest

from decoding.rules.blocklist import BlocklistError
from deployments.messages import ListStamp
from deployments.policy import operator_list, operator_policy
from deployments.policy.operator_policy import OperatorPolicy
from deployments.settings import Settings
from deployments.tokenizer.errors import ApiError
from deployments.tokenizer.keys import Keys
from tests.scripted import pickled
from tests.servers import wait_for

POLICY = f"""format: 1
tenants:
  north: {{key_sha256: {hashlib.sha256(b"north-key").hexdigest()}}}
rules:
  - {{name: birds, phrases: [kiwi, heron, wren]}}
  - {{name: fish, files: [fish.txt], phrases: [eel, ray, gar, dab, koi]}}
"""
FILES = {"list.txt": "spam\neggs\nham\n", "policy.yaml": POLICY, "fish.txt": "cod\npike\ncarp\n"}


class Replica:
    def __init__(self, folder, after=None):
        self.now = 0.0
        settings = Settings(blocklist=str(folder / "list.txt"), policy=folder / "policy.yaml")
        saved = pickled({good.stamp.name: good for good in after.rules.last_good}) if after else {}
        self.rules = OperatorPolicy(settings, bool, lambda: self.now, saved.get)
        self.keys = Keys(None, settings.policy, lambda: self.now, after and pickled(after.keys.tenants))

    def wait(self):
        for _ in range(12):
            self.now += 0.25
            self.rules.poll()
            self.keys.poll()

    def stamp(self, *replaced):
        return ListStamp(self.rules.policy.digest, 0, replaced, tuple(good.stamp for good in self.rules.last_good))


@pytest.fixture
def folder(tmp_path):
    for name, content in FILES.items():
        (tmp_path / name).write_text(content)
    return tmp_path


@pytest.mark.parametrize("name", FILES)
@pytest.mark.parametrize("spoil", [lambda path: path.write_text(""), lambda path: path.unlink()])
def test_a_new_replica_takes_the_last_good_rules_of_a_broken_file(folder, name, spoil):
    first = Replica(folder)
    spoil(folder / name)
    with pytest.raises(BlocklistError, match=name):
        Replica(folder)
    third = Replica(folder, after=Replica(folder, after=first))
    assert third.rules.policy == first.rules.policy
    assert name in third.rules.error
    assert third.keys.tenant_of("Bearer north-key") == "north"

    (folder / name).write_text(FILES[name].replace("spam", "jam").replace("kiwi", "owl").replace("cod", "bass"))
    third.wait()
    assert third.rules.error is None
    assert third.rules.policy == Replica(folder).rules.policy != first.rules.policy


def test_a_good_file_comes_before_what_was_saved(folder):
    first = Replica(folder)
    (folder / "list.txt").write_text("spam\neggs\njam\n")
    assert Replica(folder, after=first).rules.policy == Replica(folder).rules.policy != first.rules.policy


@pytest.mark.parametrize("config", [None, {"phrases": 7}])
def test_old_and_new_replicas_agree_under_a_missing_or_broken_user_config(folder, config):
    old = Replica(folder)
    old.rules.set_inline({"phrases": ["toast"]})
    good, new = old.rules.policy, Replica(folder, after=old)
    for replica in (old, new):
        with pytest.raises(BlocklistError):
            replica.rules.set_inline(config)
        assert (replica.rules.policy, replica.rules.has_inline) == (good, True)


def test_a_deployment_needs_no_user_config_and_no_broken_one(folder):
    rules = Replica(folder).rules
    with pytest.raises(BlocklistError):
        rules.set_inline({"phrases": 7})
    assert not rules.has_inline
    rules.set_inline(None)
    assert (rules.has_inline, rules.error) == (True, None)


def test_a_new_tokenizer_does_not_open_a_server_whose_last_tenant_was_removed(folder):
    first = Replica(folder)
    (folder / "policy.yaml").write_text("format: 1\nrules: []\n")
    with pytest.raises(ApiError):
        Replica(folder, after=first).keys.tenant_of("")


@pytest.mark.parametrize("name", FILES)
def test_a_request_goes_on_after_the_operator_has_gone_back(folder, name):
    def write(content):
        """Until the file system's clock has moved past every file."""
        latest = max(path.stat().st_ctime_ns for path in folder.iterdir())
        wait_for(lambda: (folder / name).write_text(content) and (folder / name).stat().st_ctime_ns > latest + 1000)
        return Replica(folder)

    lagging = Replica(folder).stamp()
    seen = write(FILES[name].replace("spam", "jam").replace("kiwi", "owl").replace("cod", "bass")).stamp(lagging.digest)
    back = write(FILES[name]).stamp()
    assert back.digest == lagging.digest
    assert lagging.is_behind(seen)
    assert not back.is_behind(seen)


@pytest.mark.parametrize(
    ("name", "content", "part"),
    [
        ("list.txt", "spam\n", "list.txt"),
        ("fish.txt", "cod\n", "fish.txt"),
        ("policy.yaml", POLICY.replace("kiwi, heron, ", ""), "policy.yaml, rule `birds`"),
        ("list.txt", "spam\neggs\n", None),
        ("policy.yaml", POLICY.replace("birds", "fowl"), None),
    ],
)
def test_a_reload_that_drops_most_entries_is_in_force_with_a_warning(folder, monkeypatch, caplog, name, content, part):
    for module in (operator_list, operator_policy):
        monkeypatch.setattr(module, "logger", logging.getLogger("rules"))
    replica = Replica(folder)
    (folder / name).write_text(content)
    replica.wait()
    expected = part and f"{folder}/{part}: the last change dropped 2 of its 3 entries; check that this was meant"
    assert replica.rules.policy == Replica(folder).rules.policy
    assert replica.rules.warning == Replica(folder, after=replica).rules.warning == expected
    assert [message.partition(": ")[2] for message in caplog.messages] == ([expected] if part else [])
    (folder / name).write_text(FILES[name])
    replica.wait()
    assert replica.rules.warning is None
