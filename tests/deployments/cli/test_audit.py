import gzip
import json
import tracemalloc
from pathlib import Path

import pytest

from deployments.audit.summary import Summary
from deployments.cli.main import main

RELEASED = Path(__file__).parents[2] / "released" / "b05a16f" / "hits.jsonl"
HITS = [
    ("2026-12-01T23:30:00-02:00", "north", "cards", "redact"),
    ("2026-12-02T10:00:00+00:00", "north", "cards", "redact"),
    ("2026-12-03T10:00:00+00:00", None, "_$advice$\x1b", "stop"),
]
TEXT = "".join(json.dumps(dict(zip(("time", "tenant", "rule", "action"), hit, strict=True))) + "\n" for hit in HITS)


@pytest.fixture
def audit(tmp_path, monkeypatch, capsys):
    monkeypatch.chdir(tmp_path)
    Path("hits.jsonl").write_text(TEXT)

    def audit(*arguments, status=0):
        assert main(["audit", *map(str, arguments)]) == status
        audit.errors = (printed := capsys.readouterr()).err
        return json.loads(printed.out) if "--json" in arguments else printed.out

    return audit


def test_the_tables_sum_up_by_rule_tenant_and_day_in_utc(audit):
    assert [line.split() for line in audit("hits.jsonl").splitlines() if line] == [
        *(["rule", "action", "hits"], ["cards", "redact", "2"], ["'_$advice$\\x1b'", "stop", "1"]),
        *(["tenant", "hits"], ["north", "2"], ["(none)", "1"]),
        *(["day", "hits"], ["2026-12-02", "2"], ["2026-12-03", "1"], ["3", "hits", "in", "all"]),
    ]


@pytest.mark.parametrize(
    ("options", "hits"),
    [("--since 2026-12-03", 1), ("--since 2026-12-02T02:00", 2), ("--rule cards", 2), ("--tenant south", 0)],
)
def test_filters(audit, options, hits):
    assert audit("hits.jsonl", "--json", *options.split())["hits"] == hits


def test_it_reads_the_last_releases_log_and_a_folder_of_rotated_ones(audit):
    assert audit(RELEASED, "--json")["hits"] == len(RELEASED.read_text().splitlines())
    Path("hits.jsonl.1.gz").write_bytes(gzip.compress(TEXT.replace("\n", "\r\n").encode("utf-8-sig")))
    Path("hits.changes.jsonl").write_text('{"time": "2026-12-01T00:00:00+00:00", "event": "policy"}\n')
    assert audit(".", "--json")["hits"] == 6


def test_a_broken_line_is_named_and_the_rest_is_summed_up(audit):
    Path("hits.jsonl").write_text(TEXT + '{"time": "2026-\n' + TEXT)
    assert audit("hits.jsonl", "--json", status=2)["hits"] == 6
    assert "hits.jsonl, line 4: " in audit.errors


@pytest.mark.parametrize("arguments", ["missing", "hits.jsonl --since soon", "hits.jsonl --plot a.doc"])
def test_a_mistake_is_one_line(audit, arguments):
    audit(*arguments.split(), status=2)
    assert len(audit.errors.splitlines()) == 1


def test_the_plot_names_each_rule_as_text(audit):
    Path("hits.jsonl").write_text(TEXT.replace("\\u001b", ""))
    audit("hits.jsonl", "--plot", "hits.svg")
    assert all(f"<!-- {name} -->" in Path("hits.svg").read_text() for name in ("cards", "_$advice$"))


def test_memory_does_not_grow_with_the_lines():
    summary, line = Summary(), TEXT.splitlines()[0]
    summary.read([line])
    tracemalloc.start()
    summary.read(line for _ in range(20_000))
    _, peak = tracemalloc.get_traced_memory()
    tracemalloc.stop()
    assert (summary.counts.total(), peak < 200_000) == (20_001, True)
