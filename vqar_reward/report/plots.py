"""Charts for reports. They avoid pyplot, so drawing one changes no global state."""

from collections.abc import Mapping, Sequence

import numpy as np
from matplotlib.axes import Axes
from matplotlib.figure import Figure
from matplotlib.ticker import MaxNLocator
from sklearn.metrics import precision_recall_curve

from vqar_reward.report.document import Chart
from vqar_reward.stats.metrics import Bins

_WIDTH = 3.6  # inches, which is a phone's width. Text is then shown at the size it was drawn in.


def panel(xlabel: str, ylabel: str, height: float = 2.5) -> tuple[Figure, Axes]:
    figure = Figure(figsize=(_WIDTH, height), layout="constrained")
    axes = figure.subplots()
    axes.set(xlabel=xlabel, ylabel=ylabel)
    axes.spines[["top", "right"]].set_visible(False)
    return figure, axes


def reliability_diagram(scorers: Mapping[str, Bins], items: str = "Pairs", share: str = "Share of yes") -> list[Chart]:
    calibration, calibration_axes = panel("Score", share)
    sizes, size_axes = panel("Score", items)
    calibration_axes.plot([0, 1], [0, 1], color="0.6", linestyle="--", linewidth=1)
    for name, bins in scorers.items():
        calibration_axes.plot(bins.score, bins.rating, marker="o", label=name, clip_on=False)
        size_axes.plot(bins.score, bins.pairs, marker="o")
    calibration_axes.set(xlim=(0, 1), ylim=(0, 1))
    size_axes.set(xlim=(0, 1), yscale="log")
    calibration_axes.legend(frameon=False)
    return [
        Chart(
            calibration, "Calibration", f"{items} are grouped by score. On the dashed line, it is the {share.lower()}."
        ),
        Chart(sizes, f"{items} behind each point", f"A point with few {items.lower()} can stray far by chance."),
    ]


def precision_and_recall(scorers: Mapping[str, np.ndarray], good: np.ndarray) -> Chart:
    figure, axes = panel("Recall", "Precision")
    for name, scores in scorers.items():
        precisions, recalls, _ = precision_recall_curve(good, scores)
        axes.plot(recalls, precisions, drawstyle="steps-post", label=name)
    axes.set(xlim=(0, 1), ylim=(0, 1.02))
    axes.legend(frameon=False, loc="lower left")
    return Chart(figure, "Precision against recall", "Each point is a threshold. Nearer the top right is better.")


def bars(heights: Mapping[str, float], xlabel: str, ylabel: str) -> Figure:
    figure, axes = panel(xlabel, ylabel)
    axes.bar(list(heights), list(heights.values()))
    axes.tick_params(axis="x", labelsize=9)
    axes.yaxis.set_major_locator(MaxNLocator(5, integer=True))
    return figure


def curve(points: Sequence[tuple[int, float]]) -> Figure:
    """Of (step, value)."""
    steps, values = zip(*points, strict=True)
    figure, axes = panel("Step", "", height=1.8)
    axes.plot(steps, values, marker="o" if len(points) < 30 else None, markersize=3)
    if max(values) - min(values) < 1e-3:  # Otherwise rounding noise fills the panel and looks like a trend.
        axes.set_ylim(values[0] - 0.05, values[0] + 0.05)
    axes.xaxis.set_major_locator(MaxNLocator(5, integer=True))
    return figure
