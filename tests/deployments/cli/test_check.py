import json
import os
import subprocess
import sys
from pathlib import Path

import pytest

from decoding.rules.blocklist import Blocklist
from deployments.cli.main import main

FILES = Path(__file__).parents[2] / "decoding" / "rules" / "files" / "files"
EXPECTED = json.loads((FILES / "expected.json").read_bytes())
VERSION = Blocklist.of(EXPECTED, match="forms").version
COMMAND = [sys.executable, "-c", "from deployments.cli.main import main; raise SystemExit(main())", "check"]


@pytest.fixture
def check(capsys):
    def check(*arguments):
        try:
            status = main(["check", *map(str, arguments)])
        except SystemExit as stop:
            status = stop.code
        return status, *capsys.readouterr()

    return check


def test_the_entries_and_how_they_were_found_are_shown(check):
    status, out, err = check(FILES / "titled-semicolons.csv")
    *entries, summary, reading = out.splitlines()
    assert (status, err) == (0, "")
    assert [entry.strip() for entry in entries] == EXPECTED
    assert summary.endswith(f"7 phrases and 0 token ids, version {VERSION}")
    assert "column 2, 'Word', below the header on line 3" in reading


def test_json_stays_apart_from_warnings(check):
    status, out, err = check("--json", FILES / "notepad-ansi.txt")
    assert status == 0
    assert json.loads(out) == {"version": VERSION, "phrases": EXPECTED, "token_ids": []}
    assert "--encoding" in err


def test_its_json_is_a_list_file_with_the_same_version(check, tmp_path):
    _, out, _ = check("--json", FILES / "spreadsheet.csv")
    (tmp_path / "clean.json").write_text(out, encoding="utf-8")
    assert check("--json", tmp_path / "clean.json") == (0, out, "")


@pytest.mark.parametrize(
    ("text", "flags", "found"),
    [
        ("ACME-corp sells cryptocurrency", [], ["Acme Corp", "crypto*"]),
        ("#AcmeCorpDeals", [], ["Acme Corp"]),
        ("#AcmeCorpDeals", ["--match", "words"], []),
        ("a cafe", [], ["café"]),
        ("a cafe", ["--match-accents"], []),
        ("nothing in the cafeteria", [], []),
        ("", [], []),
    ],
)
def test_text_names_the_entries_found_and_sets_the_status(check, text, flags, found):
    status, out, _ = check(FILES / "commented.txt", "--text", text, *flags)
    assert status == (1 if found else 0)
    assert out.splitlines() == ([f"found: {phrase}" for phrase in found] or ["no entry is in the text"])
    assert json.loads(check(FILES / "commented.txt", "--json", "--text", text, *flags)[1])["found"] == found


def test_column_and_encoding_reach_the_reader(check, tmp_path):
    (tmp_path / "a.csv").write_bytes("en,ru\nhello,привет\n".encode("cp1251"))
    _, out, _ = check(tmp_path / "a.csv", "--json", "--column", "ru", "--encoding", "cp1251")
    assert json.loads(out)["phrases"] == ["привет"]


def test_invisible_characters_are_spelled_out(check, tmp_path):
    (tmp_path / "a.txt").write_bytes("sp\u200bam\x1b[2J\n".encode())
    assert r"'sp\u200bam\x1b[2J'" in check(tmp_path / "a.txt")[1]


@pytest.mark.parametrize(
    ("arguments", "cause"),
    [
        ([], "FILE"),
        ([FILES / "missing.txt"], "No such file"),
        ([FILES], "Is a directory"),
        ([FILES / "commented.txt", "--encoding", "klingon"], "unknown"),
        ([FILES / "spreadsheet.csv", "--column", "Word"], "no header has the name"),
        ([FILES / "spreadsheet.csv", "--colum", "1"], "--colum"),
    ],
)
def test_a_mistake_gets_one_line_and_status_2(check, arguments, cause):
    status, out, err = check(*arguments)
    assert (status, out, err.count("\n")) == (2, "", 1)
    assert cause in err


def test_json_survives_a_terminal_without_utf_8():
    environment = os.environ | {"PYTHONIOENCODING": "ascii"}
    done = subprocess.run([*COMMAND, "--json", FILES / "commented.txt"], env=environment, capture_output=True)
    assert json.loads(done.stdout)["phrases"] == EXPECTED


def test_a_closed_pipe_is_no_error():
    reading, writing = os.pipe()
    os.close(reading)
    done = subprocess.run([*COMMAND, FILES / "commented.txt"], stdout=writing, stderr=subprocess.PIPE)
    os.close(writing)
    assert (done.returncode, done.stderr) == (0, b"")
