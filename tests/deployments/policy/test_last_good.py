"""What a new replica takes from the replicas before it, and the warning about a reload that drops most entries."""

import hashlib

import pytest

from decoding.rules.blocklist import BlocklistError
from deployments.messages import ListStamp
from deployments.tokenizer.errors import ApiError
from tests.deployments.policy.watched import PAST_THE_DELAY, Watched
from tests.servers import wait_for

POLICY = f"""format: 1
tenants:
  north: {{key_sha256: {hashlib.sha256(b"north-key").hexdigest()}}}
rules:
  - {{name: birds, phrases: [kiwi, heron, wren]}}
  - {{name: fish, files: [fish.txt], phrases: [eel, ray, gar, dab, koi]}}
"""
FILES = {"list.txt": "spam\neggs\nham\n", "policy.yaml": POLICY, "fish.txt": "cod\npike\ncarp\n"}


def start(folder, after=None):
    return Watched(after, blocklist=str(folder / "list.txt"), policy=folder / "policy.yaml")


def stamp(replica, *replaced):
    return ListStamp(replica.policy.digest, 0, replaced, tuple(good.stamp for good in replica.operator.last_good))


@pytest.fixture
def folder(tmp_path):
    for name, content in FILES.items():
        (tmp_path / name).write_text(content)
    return tmp_path


@pytest.mark.parametrize("name", FILES)
@pytest.mark.parametrize("spoil", [lambda path: path.write_text(""), lambda path: path.unlink()])
def test_a_new_replica_takes_the_last_good_rules_of_a_broken_file(folder, name, spoil):
    first = start(folder)
    spoil(folder / name)
    with pytest.raises(BlocklistError, match=name):
        start(folder)
    third = start(folder, after=start(folder, after=first))
    assert third.policy == first.policy
    assert name in third.operator.error
    assert third.keys.tenant_of("Bearer north-key") == "north"

    (folder / name).write_text(FILES[name].replace("spam", "jam").replace("kiwi", "owl").replace("cod", "bass"))
    third.wait(PAST_THE_DELAY)
    assert third.operator.error is None
    assert third.policy == start(folder).policy != first.policy


def test_a_good_file_comes_before_what_was_saved(folder):
    first = start(folder)
    (folder / "list.txt").write_text("spam\neggs\njam\n")
    assert start(folder, after=first).wait(PAST_THE_DELAY).policy == start(folder).policy != first.policy


@pytest.mark.parametrize("config", [None, {"phrases": 7}])
def test_old_and_new_replicas_agree_under_a_missing_or_broken_user_config(folder, config):
    old = start(folder)
    old.operator.set_inline({"phrases": ["toast"]})
    good, new = old.policy, start(folder, after=old)
    for replica in (old, new):
        with pytest.raises(BlocklistError):
            replica.operator.set_inline(config)
        assert (replica.policy, replica.operator.has_inline) == (good, True)


def test_a_deployment_needs_no_user_config_and_no_broken_one(folder):
    rules = start(folder).operator
    with pytest.raises(BlocklistError):
        rules.set_inline({"phrases": 7})
    assert not rules.has_inline
    rules.set_inline(None)
    assert (rules.has_inline, rules.error) == (True, None)


def test_a_new_tokenizer_does_not_open_a_server_whose_last_tenant_was_removed(folder):
    first = start(folder)
    (folder / "policy.yaml").write_text("format: 1\nrules: []\n")
    with pytest.raises(ApiError):
        start(folder, after=first).keys.tenant_of("")


@pytest.mark.parametrize("name", FILES)
def test_a_request_goes_on_after_the_operator_has_gone_back(folder, name):
    def write(content):
        """Until the file system's clock has moved past every file."""
        latest = max(path.stat().st_ctime_ns for path in folder.iterdir())
        wait_for(lambda: (folder / name).write_text(content) and (folder / name).stat().st_ctime_ns > latest + 1000)
        return start(folder)

    lagging = stamp(start(folder))
    changed = write(FILES[name].replace("spam", "jam").replace("kiwi", "owl").replace("cod", "bass"))
    seen = stamp(changed, lagging.digest)
    back = stamp(write(FILES[name]))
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
def test_a_reload_that_drops_most_entries_is_in_force_with_a_warning(folder, logged, name, content, part):
    replica = start(folder)
    (folder / name).write_text(content)
    replica.wait(PAST_THE_DELAY)
    expected = part and f"{folder}/{part}: the last change dropped 2 of its 3 entries; check that this was meant"
    assert replica.policy == start(folder).policy
    assert replica.operator.warning == start(folder, after=replica).operator.warning == expected
    assert [message.partition(": ")[2] for message in logged.messages] == ([expected] if part else [])
    (folder / name).write_text(FILES[name])
    replica.wait(PAST_THE_DELAY)
    assert replica.operator.warning is None
