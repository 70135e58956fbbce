"""The audit's plots."""

from collections import Counter
from collections.abc import Mapping
from typing import Any

import numpy as np
import pandas as pd
from matplotlib.axes import Axes
from matplotlib.figure import Figure

from vqar_reward.audit import STRONG
from vqar_reward.audit.summary import Categories

_BINS = np.linspace(-1, 1, 41)
_SHOWN_SLOPES, _SHOWN_GROUPS = 80, 12


def distributions(captions: pd.DataFrame) -> Figure:
    """The paper's first figure: sentiment and variability."""
    varied = captions.drop_duplicates("image").variability.dropna()
    figure, panels = _panels(("sentiment" in captions) + bool(len(varied)))
    if "sentiment" in captions:
        _histogram(panels[0], captions.sentiment, "All captions")
    if len(varied):
        panels[-1].hist(varied, 40, range=(min(0.45, varied.min()), 0.71))
        panels[-1].set(xlabel="Variability (higher is more alike)", ylabel="Photos")
    return figure


def strong_captions(sentiments: pd.Series, with_all: bool = False) -> Figure:
    figure, panels = _panels(1 + with_all)
    if with_all:
        _histogram(panels[0], sentiments, "All captions")
    _histogram(panels[-1], sentiments[sentiments.abs() > STRONG], "Strong captions")
    return figure


def surest(coefficients: Mapping[str, Mapping[str, Any]], count: int) -> dict[str, Mapping[str, Any]]:
    return dict(sorted(coefficients.items(), key=lambda item: item[1]["p"])[:count])


def slopes(coefficients: Mapping[str, Mapping[str, Any]], ylabel: str) -> Figure:
    names = sorted(surest(coefficients, _SHOWN_SLOPES), key=lambda name: coefficients[name]["slope"])
    rows = [coefficients[name] for name in names]
    figure = Figure(figsize=(min(11, 3 + 0.3 * len(names)), 3.6), layout="constrained")
    axes = figure.subplots()
    colours = ["C0" if row["significant"] else "0.75" for row in rows]
    bars = axes.bar(range(len(names)), [row["slope"] for row in rows], color=colours)
    axes.bar_label(bars, ["*" * row["significant"] for row in rows])
    axes.set_xticks(range(len(names)), [name[:24] for name in names], rotation=90, fontsize=8, parse_math=False)
    axes.set(ylabel=ylabel, xmargin=0.01, ymargin=0.12)
    axes.spines[["top", "right"]].set_visible(False)
    return figure


def mean_against_spread(captions: pd.DataFrame, groups: Categories) -> Figure:
    """A panel for each of the commonest groups, with its photos in colour over all the others."""
    photos = captions.groupby("image").sentiment.agg(["mean", "std"]).dropna()
    counts = Counter(name for image in photos.index for name in sorted(groups.get(image, ())))
    names = [name for name, _ in counts.most_common(_SHOWN_GROUPS)] or [""]
    rows, columns = -(-len(names) // 4), min(4, len(names))
    figure = Figure(figsize=(1 + 2.5 * columns, 0.6 + 2.1 * rows), layout="constrained")
    for place, name in enumerate(names, start=1):
        axes = figure.add_subplot(rows, columns, place)
        inside = photos[[not name or name in groups.get(image, ()) for image in photos.index]]
        for points, colour in ((photos, "0.85"), (inside, "C0")):
            axes.scatter(points["mean"], points["std"], 6, colour, linewidths=0, rasterized=True)
        axes.set_title(f"{name[:24] or 'All photos'} ({len(inside):,})", loc="left", fontsize=10, parse_math=False)
        axes.set_xlim(-1, 1)
        axes.spines[["top", "right"]].set_visible(False)
    figure.supxlabel("Mean sentiment of a photo's captions", fontsize=10)
    figure.supylabel("Their standard deviation", fontsize=10)
    return figure


def _panels(count: int) -> tuple[Figure, list[Axes]]:
    figure = Figure(figsize=(5 * count, 3), layout="constrained")
    panels = list(figure.subplots(1, count, squeeze=False)[0])
    for axes in panels:
        axes.spines[["top", "right"]].set_visible(False)
    return figure, panels


def _histogram(axes: Axes, sentiments: pd.Series, ylabel: str) -> None:
    axes.hist(sentiments, _BINS.tolist())
    for edge in (-STRONG, STRONG):
        axes.axvline(edge, color="0.6", linestyle="--", linewidth=1)
    axes.set(xlabel="Sentiment", ylabel=ylabel, ylim=(0, None))
    axes.yaxis.get_major_locator().set_params(integer=True)  # type: ignore[call-arg]
