"""Figures for reports. They avoid pyplot, so drawing one changes no global state."""

from collections.abc import Mapping, Sequence

from matplotlib.figure import Figure
from matplotlib.ticker import MaxNLocator

from vqar_reward.stats.metrics import Bins


def reliability_diagram(scorers: Mapping[str, Bins]) -> Figure:
    figure = Figure(figsize=(9, 3.6), layout="constrained")
    curve, counts = figure.subplots(1, 2)
    curve.plot([0, 1], [0, 1], color="0.6", linestyle="--", linewidth=1, label="Perfect calibration")
    for name, bins in scorers.items():
        curve.plot(bins.score, bins.rating, marker="o", label=name, clip_on=False)
        counts.plot(bins.score, bins.pairs, marker="o")
    curve.set(xlabel="Mean score in the bin", ylabel="Share of yes", xlim=(0, 1), ylim=(0, 1))
    counts.set(xlabel="Mean score in the bin", ylabel="Pairs in the bin", xlim=(0, 1), yscale="log")
    curve.legend(frameon=False)
    for axes in (curve, counts):
        axes.spines[["top", "right"]].set_visible(False)
    return figure


def bars(heights: Mapping[str, float], xlabel: str, ylabel: str) -> Figure:
    figure = Figure(figsize=(7, 3), layout="constrained")
    axes = figure.subplots()
    axes.bar_label(axes.bar(list(heights), list(heights.values())), fmt="{:,.0f}")
    axes.set(xlabel=xlabel, ylabel=ylabel)
    axes.spines[["top", "right"]].set_visible(False)
    return figure


def curves(series: Mapping[str, Sequence[tuple[int, float]]]) -> Figure:
    """A small panel for each named list of (step, value)."""
    rows = -(-len(series) // 3)
    figure = Figure(figsize=(11, 2.3 * rows), layout="constrained")
    for place, (name, points) in enumerate(series.items(), start=1):
        steps, values = zip(*points, strict=True)
        axes = figure.add_subplot(rows, 3, place)
        axes.plot(steps, values, marker="o" if len(points) < 30 else None, markersize=3)
        if max(values) - min(values) < 1e-3:  # Otherwise rounding noise fills the panel and looks like a trend.
            axes.set_ylim(values[0] - 0.05, values[0] + 0.05)
        axes.set_title(name, loc="left", fontsize=10)
        axes.xaxis.set_major_locator(MaxNLocator(5, integer=True))
        axes.spines[["top", "right"]].set_visible(False)
    figure.supxlabel("Step", fontsize=10)
    return figure
