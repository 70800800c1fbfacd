import logging
import os

import pytest

from decoding.rules.blocklist import Blocklist, BlocklistError
from decoding.rules.files.options import ReadOptions
from deployments.policy import operator_list
from deployments.policy.operator_list import OperatorList


class Watched:
    """An operator's list that is polled as the server polls it, on a clock that the test moves."""

    def __init__(self, *paths):
        self.now = 0.0
        self.list = OperatorList(paths, ReadOptions(), lambda token_id: token_id < 100, lambda: self.now)
        self.wait(2)

    def wait(self, seconds):
        for _ in range(round(seconds * 4)):
            self.now += 0.25
            self.list.poll()

    @property
    def phrases(self):
        return self.list.blocklist.phrases


@pytest.fixture
def path(tmp_path):
    path = tmp_path / "list.txt"
    path.write_text("spam\n")
    return path


@pytest.fixture
def logged(caplog):
    """Ray's logger does not pass its records up, once Ray has been imported."""
    records = []
    handler = logging.Handler()
    handler.emit = lambda record: records.append(record.getMessage())
    operator_list.logger.addHandler(handler)
    with caplog.at_level(logging.WARNING, operator_list.logger.name):
        yield records
    operator_list.logger.removeHandler(handler)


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
    watched = Watched(path)
    spoil(path)
    watched.wait(5)
    assert watched.phrases == ("spam",)
    assert reason in watched.list.error
    assert watched.list.error.startswith(str(path))
    assert logged == [f"The last good blocklist stays in force. {watched.list.error}"]

    path.unlink(missing_ok=True)
    path.write_text("eggs\n")
    watched.wait(1.25)
    assert (watched.phrases, watched.list.error) == (("eggs",), None)


@pytest.mark.parametrize(("spoil", "reason"), FAULTS.values(), ids=FAULTS)
def test_a_spoiled_file_prevents_the_start(path, spoil, reason):
    spoil(path)
    with pytest.raises(BlocklistError, match=reason):
        Watched(path)


def test_a_slow_write_is_loaded_once_it_has_been_still_for_a_second(path):
    watched = Watched(path)
    with path.open("w") as file:
        for word in ("eggs", "ham", "jam"):
            print(word, file=file, flush=True)
            watched.wait(1)
            assert (watched.phrases, watched.list.error) == (("spam",), None)
    watched.wait(0.25)
    assert watched.phrases == ("eggs", "ham", "jam")


def test_a_rename_is_noticed_even_with_the_same_size_and_time(path):
    watched = Watched(path)
    new = path.with_name("new")
    new.write_text("eggs\n")
    os.utime(new, ns=(path.stat().st_atime_ns, path.stat().st_mtime_ns))
    new.replace(path)
    watched.wait(1)
    assert watched.phrases == ("spam",)
    watched.wait(0.25)
    assert watched.phrases == ("eggs",)


def test_a_link_swapped_as_in_a_config_map_is_followed(tmp_path):
    for word in ("spam", "eggs"):
        (tmp_path / word).mkdir()
        (tmp_path / word / "list.txt").write_text(word)
    (tmp_path / "..data").symlink_to("spam")
    (tmp_path / "list.txt").symlink_to("..data/list.txt")
    watched = Watched(tmp_path / "list.txt")
    (tmp_path / "..new").symlink_to("eggs")
    (tmp_path / "..new").replace(tmp_path / "..data")
    watched.wait(1)
    assert watched.phrases == ("spam",)
    watched.wait(0.25)
    assert watched.phrases == ("eggs",)


def test_a_file_that_changes_while_it_is_read_is_read_again(path, monkeypatch):
    watched = Watched(path)
    read_blocklist = operator_list.read_blocklist

    def read_as_the_writer_goes_on(*arguments):
        listed = read_blocklist(*arguments)
        path.write_text("eggs\nham\n")
        monkeypatch.undo()
        return listed

    monkeypatch.setattr(operator_list, "read_blocklist", read_as_the_writer_goes_on)
    path.write_text("eg")
    watched.wait(1.25)
    assert watched.phrases == ("spam",)
    watched.wait(1)
    assert watched.phrases == ("eggs", "ham")


def test_saving_the_same_entries_again_changes_nothing(path):
    watched = Watched(path)
    before = watched.list.blocklist
    path.write_text("# Food\nspam\n")
    watched.wait(2)
    assert watched.list.blocklist is before


def test_an_explicit_empty_list_opens_the_gate(path):
    watched = Watched(path)
    path.write_text("phrases: []\n")
    watched.wait(1.25)
    assert (watched.list.blocklist, watched.list.error) == (Blocklist.of(), None)


def test_sources_add_up_and_a_broken_one_holds_back_no_other(path):
    other = path.with_name("other.txt")
    other.write_text("eggs\n")
    watched = Watched(path, other)
    watched.list.set_inline({"phrases": ["ham"], "token_ids": [7]})
    path.write_text("")
    other.write_text("toast\n")
    watched.wait(1.25)
    assert watched.list.blocklist == Blocklist.of(["spam", "toast", "ham"], [7])
    watched.list.set_inline({"phrases": []})
    assert watched.list.blocklist == Blocklist.of(["spam", "toast"])
    assert "no entries" in watched.list.error


def test_the_limit_counts_all_sources_and_a_list_waits_for_room(path, monkeypatch):
    monkeypatch.setattr(operator_list, "MOST_PHRASES", 3)
    watched = Watched(path)
    watched.list.set_inline({"phrases": ["ham", "jam"]})
    path.write_text("spam\neggs\n")
    watched.wait(1.25)
    assert watched.phrases == ("spam", "ham", "jam")
    assert "all sources together" in watched.list.error
    watched.list.set_inline({"phrases": ["ham"]})
    assert (watched.phrases, watched.list.error) == (("spam", "eggs", "ham"), None)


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
    watched = Watched()
    watched.list.set_inline({"phrases": ["spam"]})
    with pytest.raises(BlocklistError, match=reason) as refusal:
        watched.list.set_inline(config)
    assert (watched.phrases, watched.list.error) == (("spam",), str(refusal.value))
    assert "eggs" not in watched.list.error


def test_a_warning_is_logged_once_and_quotes_no_entry(path, logged):
    path.write_text("spam|eggs\n")
    watched = Watched(path)
    watched.list.set_inline({"phrases": ["spam, eggs"]})
    watched.wait(2)
    from_file, from_config = logged
    assert f"{path}, line 1: the entry looks like a pattern" in from_file
    assert "user_config, `phrases` entry 1: the entry holds a comma" in from_config
    assert "eggs" not in from_file + from_config
