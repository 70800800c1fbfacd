"""Each day's hits by rule, as a picture."""

from collections import Counter
from pathlib import Path

from matplotlib.dates import AutoDateLocator, DateFormatter, DayLocator, date2num
from matplotlib.figure import Figure
from matplotlib.ticker import MaxNLocator

from deployments.audit.summary import Summary

MOST_RULES = 9  # The usual palette has ten colours, and the other rules share the last.


def plot_hits(summary: Summary, path: Path) -> None:
    """It is drawn without pyplot, so it needs no display. The path's ending chooses the format."""
    figure = Figure(figsize=(9, 4.5), layout="constrained")
    axes, days = figure.subplots(), sorted({key.day for key in summary.counts})
    named = [rule for (rule,), _ in summary.by("rule").most_common(MOST_RULES)]
    series = {rule: Counter[object]() for rule in (*named, None)}
    for (day, rule), count in summary.by("day", "rule").items():
        series[rule if rule in named else None][day] += count
    below, bars = Counter[object](), {}
    for rule, counts in series.items():
        if counts:
            bars[rule] = axes.bar(date2num(days), [counts[day] for day in days], bottom=[below[day] for day in days])
            below += counts
    locator = AutoDateLocator() if days and (days[-1] - days[0]).days > 7 else DayLocator()
    axes.xaxis.set(major_locator=locator, major_formatter=DateFormatter("%Y-%m-%d"))
    axes.tick_params("x", labelrotation=30)
    axes.yaxis.set_major_locator(MaxNLocator(integer=True))
    axes.set(xlabel="day (UTC)", ylabel="hits", title="Hits by rule" if days else "No hits")
    legend = figure.legend(
        handles=[each[0] for each in bars.values()], labels=["rule"] * len(bars), loc="outside right upper"
    )
    for text, rule in zip(legend.get_texts(), bars, strict=True):  # A name is text, even with a `$` or a first `_`.
        text.set(text="other rules" if rule is None else rule, parse_math=False)
    figure.savefig(path, dpi=130, format=path.suffix[1:] or "png")
