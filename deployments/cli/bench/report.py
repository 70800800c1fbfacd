"""A comparison's results as a table and as a plot."""

from collections.abc import Sequence
from pathlib import Path

from deployments.cli.bench.comparison import Figure, Result

TITLES = {
    "tokens_per_second": "tokens/s",
    "first_token_ms_median": "first token ms",
    "first_token_ms_p99": "its p99",
    "between_tokens_ms_median": "between tokens ms",
    "between_tokens_ms_p99": "its p99",
    "between_chunks_ms_p99": "between chunks, p99 ms",
    "longest_pause_ms": "longest pause ms",
}
PLOTTED = {
    "tokens_per_second": "Tokens a second",
    "first_token_ms_median": "Time to first token, median (ms)",
    "between_tokens_ms_median": "Time between tokens, median (ms)",
}


def table(results: Sequence[Result]) -> str:
    rows = [["server", "clients", "tokens in/out", *TITLES.values()]]
    for result in results:
        sizes = f"{result.prompt_tokens:.0f}/{result.completion_tokens:.0f}"
        rows.append([result.server, str(result.clients), sizes, *(_cell(result.figures[name]) for name in TITLES)])
    widths = [max(map(len, column)) for column in zip(*rows, strict=True)]
    lines = ["  ".join(map(str.ljust, row, widths)).rstrip() for row in rows]
    return "\n".join([*lines, "Each figure is the median of the rounds, with their least and most."])


def plot(results: Sequence[Result], path: Path) -> None:
    from matplotlib.figure import Figure as Sheet

    sheet = Sheet((13, 3.8), layout="constrained")
    servers = list(dict.fromkeys(result.server for result in results))
    loads = list(dict.fromkeys(result.clients for result in results))
    width = 0.8 / len(servers)
    for axes, (name, title) in zip(sheet.subplots(1, len(PLOTTED)), PLOTTED.items(), strict=True):
        for place, server in enumerate(servers):
            figures = [result.figures[name] for result in results if result.server == server]
            spread = [[f.median - f.least for f in figures], [f.most - f.median for f in figures]]
            places = [index - 0.4 + (place + 0.5) * width for index in range(len(loads))]
            bars = axes.bar(places, [figure.median for figure in figures], width, yerr=spread, label=server)
            axes.bar_label(bars, fmt=_number, fontsize=8)
        axes.set_xticks(range(len(loads)), [f"{clients} client{'s' * (clients > 1)}" for clients in loads])
        axes.set_title(title)
        axes.margins(y=0.1)
    sheet.legend(*axes.get_legend_handles_labels(), loc="outside lower center", ncols=min(len(servers), 5))
    sheet.savefig(path, dpi=90)


def _cell(figure: Figure) -> str:
    return f"{_number(figure.median)} ({_number(figure.least)}-{_number(figure.most)})"


def _number(value: float) -> str:
    return f"{value:.1f}" if value < 100 else f"{value:.0f}"
