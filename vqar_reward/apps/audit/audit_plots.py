"""The audit's plots."""

from collections import Counter
from collections.abc import Iterator, Mapping
from typing import Any

import numpy as np
import pandas as pd
from matplotlib.ticker import MaxNLocator

from vqar_reward.apps.audit import STRONG
from vqar_reward.apps.audit.summary import Categories
from vqar_reward.report.document import Chart
from vqar_reward.report.plots import panel

_BINS = np.linspace(-1, 1, 41)  # Each is 0.05 wide, so `STRONG` falls on an edge.
_SHOWN_SLOPES = 80  # as many as COCO has categories
_SHOWN_GROUPS = 12  # as many as COCO has supercategories
_LABEL_LENGTH = 18  # Longer names would take the room of the bars.


def distributions(captions: pd.DataFrame) -> Iterator[Chart]:
    """The paper's first figure: sentiment and variability."""
    if "sentiment" in captions:
        yield sentiment(captions.sentiment, "Sentiment of all captions")
    variabilities = captions.drop_duplicates("image").variability.dropna()
    if len(variabilities):
        figure, axes = panel("Variability", "Photos")
        # The range is fixed so that audits can be compared. It ends just past 0.707, which identical captions give.
        axes.hist(variabilities, 40, range=(min(0.45, variabilities.min()), 0.71))
        yield Chart(figure, "Variability of each photo's captions", "Further right, they are more alike.")


def sentiment(values: pd.Series, title: str, strong_only: bool = False) -> Chart:
    figure, axes = panel("Sentiment", "Captions")
    axes.hist(values[values.abs() > STRONG] if strong_only else values, _BINS.tolist())
    for edge in (-STRONG, STRONG):
        axes.axvline(edge, color="0.6", linestyle="--", linewidth=1)
    axes.set_ylim(0, None)
    axes.yaxis.set_major_locator(MaxNLocator(5, integer=True))
    return Chart(figure, title, "Beyond the dashed lines, a caption is strongly negative or positive.")


def most_significant(coefficients: Mapping[str, Mapping[str, Any]], count: int) -> dict[str, Mapping[str, Any]]:
    return dict(sorted(coefficients.items(), key=lambda item: item[1]["p"])[:count])


def slopes(coefficients: Mapping[str, Mapping[str, Any]], title: str) -> Chart:
    names = sorted(most_significant(coefficients, _SHOWN_SLOPES), key=lambda name: coefficients[name]["slope"])
    rows = [coefficients[name] for name in names]
    figure, axes = panel("Slope", "", height=0.8 + 0.19 * len(names))
    colours = ["C0" if row["significant"] else "0.75" for row in rows]
    bars = axes.barh(range(len(names)), [row["slope"] for row in rows], color=colours)
    axes.bar_label(bars, ["*" if row["significant"] else "" for row in rows])
    axes.set_yticks(range(len(names)), [name[:_LABEL_LENGTH] for name in names], fontsize=9, parse_math=False)
    axes.set(ymargin=0.01, xmargin=0.12)
    return Chart(figure, title, "How much it changes when the photo holds each category.")


def mean_against_spread(captions: pd.DataFrame, groups: Categories) -> Iterator[Chart]:
    """A chart for each of the commonest groups, with its photos in colour over all the others."""
    photos = captions.groupby("image").sentiment.agg(["mean", "std"]).dropna()
    counts = Counter(name for image in photos.index for name in sorted(groups.get(image, ())))
    commonest = [name for name, _ in counts.most_common(_SHOWN_GROUPS)]
    for name in commonest or [""]:  # With no groups, the empty name stands for all photos.
        figure, axes = panel("Mean sentiment", "Standard deviation", height=2.2)
        inside = photos[[not name or name in groups.get(image, ()) for image in photos.index]]
        for points, colour in ((photos, "0.85"), (inside, "C0")):
            axes.scatter(points["mean"], points["std"], 6, colour, linewidths=0, rasterized=True)
        axes.set_xlim(-1, 1)
        title = f"{name or 'All photos'} ({len(inside):,})"
        yield Chart(figure, title, "A dot is a photo. Higher up, its captions disagree.")
