"""`bridle audit`: sums up audit logs by rule, tenant and day."""

import argparse
import json
import re
import zlib
from collections.abc import Iterator
from datetime import UTC, datetime, timedelta
from io import TextIOWrapper
from pathlib import Path

from deployments.audit.summary import Summary
from deployments.cli.errors import CommandError
from deployments.cli.files import files_in, opened
from deployments.cli.printing import counted, show, visible, warn

TABLES = {"rules": ("rule", "action"), "tenants": ("tenant",), "parts": ("part",), "days": ("day",)}
_UNITS = {"m": "minutes", "h": "hours", "d": "days", "w": "weeks"}


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("files", nargs="+", metavar="FILE", help="an audit log, a .gz of one, a folder, or -")
    parser.add_argument("--since", metavar="TIME", help="a date, a date and time in UTC, or an age such as 7d or 12h")
    parser.add_argument("--rule", action="append", default=[], metavar="NAME", help="only this rule; may be repeated")
    parser.add_argument("--tenant", action="append", default=[], metavar="NAME", help="the same for a tenant")
    parser.add_argument("--json", action="store_true", help="print JSON in place of the tables")
    parser.add_argument("--plot", type=Path, metavar="FILE", help="draw each day's hits by rule, as .png, .svg or .pdf")


def run(arguments: argparse.Namespace) -> int:
    """Exits with 2 if any line could not be read, after it has summed up the others."""
    if arguments.plot and arguments.plot.suffix.lower() not in ("", ".png", ".svg", ".pdf"):
        raise CommandError("--plot draws a .png, an .svg or a .pdf; end its name with one of those")
    summary = Summary(arguments.since and _time(arguments.since), arguments.rule, arguments.tenant)
    if not (names := files_in(arguments.files)):
        raise CommandError("the folder is empty; name an audit log")
    problems = [problem for name in names for problem in _read(name, summary)]
    show(json.dumps(_as_json(summary), default=str) if arguments.json else "\n".join(_tables(summary)))
    if arguments.plot:
        from deployments.audit.plot import plot_hits  # matplotlib takes a second to import.

        plot_hits(summary, arguments.plot)
    for problem in problems:
        warn("audit", problem)
    return 2 * bool(problems)


def _read(name: str, summary: Summary) -> Iterator[str]:
    try:
        with opened(name) as file:
            broken, first = summary.read(TextIOWrapper(file, "utf-8-sig", errors="replace"))
    except (EOFError, OSError, zlib.error) as error:
        yield f"{name}: it cannot be read to its end ({getattr(error, 'strerror', None) or error})"
        return
    if broken:
        left_out = f"{counted(broken, 'line')} left out"
        yield f"{name}, line {first:,}: this is not a line of an audit log, which is JSON in UTF-8 ({left_out})"


def _time(given: str) -> datetime:
    try:
        if age := re.fullmatch(r"(\d+) ?([mhdw])", given.strip().lower()):
            return datetime.now(UTC) - timedelta(**{_UNITS[age[2]]: int(age[1])})
        time = datetime.fromisoformat(given.strip())
    except (ValueError, OverflowError):
        raise CommandError(f"--since is {given!r}; give 2026-12-01, 2026-12-01T09:00, or an age such as 7d") from None
    return time if time.tzinfo else time.replace(tzinfo=UTC)


def _rows(summary: Summary, names: tuple[str, ...]) -> list[tuple[tuple[object, ...], int]]:
    """Days come in order, and the rest with the most hits first."""
    return sorted(summary.by(*names).items(), key=lambda row: (0 if "day" in names else -row[1], str(row[0][0])))


def _as_json(summary: Summary) -> dict[str, object]:
    tables = TABLES | {"rows": ("day", "rule", "action", "tenant", "part")}
    return {"hits": summary.counts.total()} | {
        title: [dict(zip(names, key, strict=True), hits=count) for key, count in _rows(summary, names)]
        for title, names in tables.items()
    }


def _tables(summary: Summary) -> Iterator[str]:
    for names in TABLES.values():
        rows = _rows(summary, names)
        if all(key == (None,) for key, _ in rows):
            continue
        cells = [(*names, "hits")]
        cells += [(*("(none)" if each is None else visible(str(each)) for each in key), f"{n:,}") for key, n in rows]
        *widths, last = (max(map(len, column)) for column in zip(*cells, strict=True))
        for *texts, count in cells:
            yield "  ".join([*map(str.ljust, texts, widths), count.rjust(last)])
        yield ""
    yield f"{counted(summary.counts.total(), 'hit')} in all"
