import os

import pytest

from decoding.rules.blocklist import Blocklist, BlocklistError
from deployments.policy import operator_policy
from tests.deployments.policy.watched import Watched


def watch(*paths):
    """Removals do not wait here. test_half_written.py has those that do."""
    return Watched(blocklist=paths, removal_delay=0).wait()


@pytest.fixture
def path(tmp_path):
    path = tmp_path / "list.txt"
    path.write_text("spam\n")
    return path


def replace_with_pipe(path):
    path.unlink()
    os.mkfifo(path)


FAULTS = {
    "emptied": (lambda path: path.write_text(""), "no entries"),
    "deleted": (lambda path: path.unlink(), "cannot be read"),
    "broken": (lambda path: path.write_text('["spam", "eg'), "JSON is broken"),
    "zeroed": (lambda path: path.write_bytes(bytes(64)), "not a text file"),
    "failed download": (lambda path: path.write_text("404: Not Found"), "web server's error"),
    "unknown token": (lambda path: path.write_text("token_ids: [100]"), "no token with this id"),
    "pipe": (replace_with_pipe, "pipe"),
}


@pytest.mark.parametrize(("spoil", "reason"), FAULTS.values(), ids=FAULTS)
def test_a_spoiled_file_keeps_the_last_good_list_until_it_is_mended(path, logged, spoil, reason):
    watched = watch(path)
    spoil(path)
    watched.wait(5)
    assert watched.phrases == {"spam"}
    assert reason in watched.operator.error
    assert watched.operator.error.startswith(str(path))
    assert logged.messages == [f"The last good rules stay in force. {watched.operator.error}"]

    path.unlink(missing_ok=True)
    path.write_text("eggs\n")
    watched.wait(1.25)
    assert (watched.phrases, watched.operator.error) == ({"eggs"}, None)


@pytest.mark.parametrize(("spoil", "reason"), FAULTS.values(), ids=FAULTS)
def test_a_spoiled_file_prevents_the_start(path, spoil, reason):
    spoil(path)
    with pytest.raises(BlocklistError, match=reason):
        watch(path)


def test_a_slow_write_is_loaded_once_it_has_been_still_for_a_second(path):
    watched = watch(path)
    with path.open("w") as file:
        for word in ("eggs", "ham", "jam"):
            print(word, file=file, flush=True)
            watched.wait(1)
            assert (watched.phrases, watched.operator.error) == ({"spam"}, None)
    watched.wait(0.25)
    assert watched.phrases == {"eggs", "ham", "jam"}


def test_a_rename_is_noticed_even_with_the_same_size_and_time(path):
    watched = watch(path)
    new = path.with_name("new")
    new.write_text("eggs\n")
    os.utime(new, ns=(path.stat().st_atime_ns, path.stat().st_mtime_ns))
    new.replace(path)
    watched.wait(1)
    assert watched.phrases == {"spam"}
    watched.wait(0.25)
    assert watched.phrases == {"eggs"}


def test_a_link_swapped_as_in_a_config_map_is_followed(tmp_path):
    for word in ("spam", "eggs"):
        (tmp_path / word).mkdir()
        (tmp_path / word / "list.txt").write_text(word)
    (tmp_path / "..data").symlink_to("spam")
    (tmp_path / "list.txt").symlink_to("..data/list.txt")
    watched = watch(tmp_path / "list.txt")
    (tmp_path / "..new").symlink_to("eggs")
    (tmp_path / "..new").replace(tmp_path / "..data")
    watched.wait(1)
    assert watched.phrases == {"spam"}
    watched.wait(0.25)
    assert watched.phrases == {"eggs"}


def test_a_file_that_changes_while_it_is_read_is_read_again(path, monkeypatch):
    read_blocklist = operator_policy.read_blocklist

    def read_as_the_writer_goes_on(*arguments):
        listed = read_blocklist(*arguments)
        if path.read_text() == "eg":
            path.write_text("eggs\nham\n")
        return listed

    monkeypatch.setattr(operator_policy, "read_blocklist", read_as_the_writer_goes_on)
    watched = watch(path)
    path.write_text("eg")
    watched.wait(1.25)
    assert watched.phrases == {"spam"}
    watched.wait(1)
    assert watched.phrases == {"eggs", "ham"}


def test_saving_the_same_entries_again_changes_nothing(path):
    watched = watch(path)
    before = watched.policy
    path.write_text("# Food\nspam\n")
    watched.wait(2)
    assert watched.policy is before


def test_an_explicit_empty_list_opens_the_gate(path):
    watched = watch(path)
    path.write_text("phrases: []\n")
    watched.wait(1.25)
    assert (watched.policy.lists, watched.operator.error) == ({}, None)


def test_sources_add_up_and_a_broken_one_holds_back_no_other(path):
    other = path.with_name("other.txt")
    other.write_text("eggs\n")
    watched = watch(path, other)
    watched.operator.set_inline({"phrases": ["ham"], "token_ids": [7]})
    path.write_text("")
    other.write_text("toast\n")
    watched.wait(1.25)
    assert watched.policy.digest == Blocklist.of(["spam", "toast", "ham"], [7], match="forms").digest
    watched.operator.set_inline({"phrases": []})
    assert watched.phrases == {"spam", "toast"}
    assert "no entries" in watched.operator.error


@pytest.mark.parametrize(
    ("config", "reason"),
    [
        (None, "the only keys"),
        ({"phrase": ["eggs"]}, "the only keys"),
        ({}, "no entries"),
        ({"token_ids": []}, "no entries"),
        ({"phrases": None}, "not a list"),
        ({"phrases": "eggs"}, "not a list"),
        ({"phrases": ["eggs", False]}, "entry 2: .*put quotes"),
        ({"phrases": [7]}, "put quotes"),
        ({"phrases": ["eggs *"]}, "does not touch"),
        ({"token_ids": [True]}, "whole number"),
        ({"token_ids": [-1]}, "no token"),
        ({"token_ids": [100]}, "no token"),
    ],
)
def test_a_bad_user_config_keeps_the_last_good_one(config, reason):
    watched = watch()
    watched.operator.set_inline({"phrases": ["spam"]})
    with pytest.raises(BlocklistError, match=reason) as refusal:
        watched.operator.set_inline(config)
    assert (watched.phrases, watched.operator.error) == ({"spam"}, str(refusal.value))
    assert "eggs" not in watched.operator.error


def test_a_warning_is_logged_once_and_quotes_no_entry(path, logged):
    path.write_text("spam|eggs\n")
    watched = watch(path)
    watched.operator.set_inline({"phrases": ["spam, eggs"]})
    watched.wait(2)
    from_file, from_config = logged.messages
    assert f"{path}, line 1: the entry looks like a pattern" in from_file
    assert "user_config, `phrases` entry 1: the entry holds a comma" in from_config
    assert "eggs" not in from_file + from_config
