import gzip
import io
import json
import random
import shutil
from pathlib import Path

import pytest

from decoding.rules.files.policy_file import read_policy
from deployments.cli.main import main
from deployments.cli.scan import Scan

EXAMPLE = str(Path(__file__).parents[2] / "released" / "b05a16f" / "policy.yaml")
TEXT = "Hello\nAsk **Glo**bex or\nbob@example.com, for an acme thread.\n\nA full\nrefund from Acmes"


@pytest.fixture
def text_file(tmp_path):
    (tmp_path / "chats.txt").write_text(TEXT)
    return str(tmp_path / "chats.txt")


def test_each_hit_has_its_line_and_rule_and_then_come_the_totals(text_file, capsys):
    assert main(["check", "--policy", EXAMPLE, "--scan", text_file]) == 1
    printed = capsys.readouterr()
    assert printed.out.splitlines() == [
        "line 2: rivals (redact): Globex",
        "line 3: personal data (redact): email",
        "line 5: promises (report): full refund",
        "line 6: rivals (redact): Acme",
        *("rivals: 2 hits", "cliches: 0 hits", "personal data: 1 hit", "promises: 1 hit", "4 hits in all"),
    ]
    assert "`protect: system` is not tried" in printed.err


@pytest.mark.parametrize(("match", "lines"), [("words", []), ("forms", [6])])
def test_standard_input_with_a_list_file(tmp_path, monkeypatch, capsys, match, lines):
    (tmp_path / "list.txt").write_text("acme\n")
    monkeypatch.setattr("sys.stdin", io.TextIOWrapper(io.BytesIO(TEXT.replace("acme ", "").encode("utf-8-sig"))))
    assert main(["check", str(tmp_path / "list.txt"), "--match", match, "--json", "--scan", "-"]) == len(lines)
    assert [json.loads(line)["line"] for line in capsys.readouterr().out.splitlines()] == lines


@pytest.fixture
def months(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    Path("jan.txt").write_text("Hello\nHooli")
    Path("feb.txt").write_text("4111 1111 1111 1111\nhoolis")
    Path("list.txt").write_text("Hooli\n")
    shutil.copy(EXAMPLE, "P")


@pytest.mark.parametrize(
    ("command", "hits"),
    [
        ("--policy P --scan jan.txt feb.txt", ["feb.txt 1 redact"]),
        ("--scan feb.txt --policy P --scan jan.txt", ["feb.txt 1 redact"]),
        ("list.txt --scan jan.txt feb.txt", ["jan.txt 2 auto", "feb.txt 2 auto"]),
        ("list.txt --policy P --scan feb.txt --on-block stop", ["feb.txt 1 redact", "feb.txt 2 stop"]),
        ("--scan jan.txt list.txt", ["jan.txt 2 auto"]),
        ("--scan jan.txt feb.txt --match words list.txt", ["jan.txt 2 auto"]),
    ],
)
def test_every_text_is_scanned_and_a_list_is_still_a_list(months, capsys, command, hits):
    assert main(["check", "--json", *command.split()]) == 1
    found = map(json.loads, capsys.readouterr().out.splitlines())
    assert [f"{hit['file']} {hit['line']} {hit['action']}" for hit in found] == hits


def test_with_several_texts_each_hit_names_its_own_and_the_totals_are_of_all(months, capsys):
    assert main(["check", "list.txt", "--scan", "jan.txt", "feb.txt"]) == 1
    assert capsys.readouterr().out.splitlines() == [
        *(f"{month}.txt, line 2: operator (auto): Hooli" for month in ("jan", "feb")),
        *("operator: 2 hits", "2 hits in all"),
    ]


def test_the_hits_do_not_depend_on_where_the_pieces_end():
    rng, text = random.Random(0), (TEXT + " 415-555-0132 \n") * 60
    scan = Scan([read_policy(Path(EXAMPLE))], None, False, None, pytest.fail).text
    whole = list(scan([text]))
    assert len(whole) == 5 * 60
    for size in (7, rng.randint(20, 90), 1000):
        assert list(scan(text[at : at + size] for at in range(0, len(text), size))) == whole


@pytest.mark.parametrize("encoding", ["utf-16", "utf-16-le", "cp1252"])
def test_a_text_that_is_not_utf_8_is_refused_until_its_encoding_is_named(text_file, capsys, encoding):
    Path(text_file).write_bytes("Café Acme".encode(encoding))
    assert main(["check", "--policy", EXAMPLE, "--scan", text_file]) == 2
    assert "--scan-encoding" in capsys.readouterr().err
    assert main(["check", "--policy", EXAMPLE, "--scan", text_file, "--scan-encoding", encoding]) == 1


def test_a_file_given_as_text_gets_a_warning_that_points_to_scan(text_file, capsys):
    assert main(["check", "--policy", EXAMPLE, "--text", text_file]) == 0
    assert "use --scan" in capsys.readouterr().err


def test_a_policy_is_shown_as_it_is_read(capsys):
    assert main(["check", "--policy", EXAMPLE]) == 0
    shown = capsys.readouterr().out
    assert shown.startswith("rivals: redact with 'another company', for everyone\n  Acme\n")
    assert "5 rules and 0 tenants, version" in shown


@pytest.mark.parametrize(
    "arguments",
    [[], ["--policy", EXAMPLE, "--match", "forms"], ["--policy", EXAMPLE, "--scan", "no"], ["--scan", *[EXAMPLE] * 3]],
)
def test_a_mistake_is_one_line(arguments, capsys):
    assert main(["check", *arguments]) == 2
    assert len(capsys.readouterr().err.splitlines()) == 1


def test_a_bad_byte_is_named_by_its_line_and_the_rest_is_scanned(months, capsys):
    Path("big.txt").write_bytes(b"Hooli\n" + b"a\n" * 29_999 + b"caf\xe9\nHooli\n")
    assert main(["check", "list.txt", "--scan", "big.txt"]) == 2
    printed = capsys.readouterr()
    assert "big.txt, line 30001: it is not UTF-8" in printed.err
    assert [line.partition(":")[0] for line in printed.out.splitlines()[:2]] == ["line 1", "line 30002"]


def test_a_folder_and_a_gz_file_are_scanned(months, capsys):
    Path("logs/old").mkdir(parents=True)
    Path("logs/old/a.txt.gz").write_bytes(gzip.compress(b"\nHooli"))
    shutil.copy("jan.txt", "logs")
    assert main(["check", "list.txt", "--json", "--scan", "logs"]) == 1
    found = map(json.loads, capsys.readouterr().out.splitlines())
    assert [(hit["file"], hit["line"]) for hit in found] == [("logs/jan.txt", 2), ("logs/old/a.txt.gz", 2)]
