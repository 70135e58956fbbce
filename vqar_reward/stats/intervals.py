"""95% intervals from a bootstrap over photos, since pairs that share a photo are not independent."""

import math
from collections.abc import Callable, Iterator, Mapping
from itertools import chain
from typing import NamedTuple

import numpy as np
import pandas as pd
from numpy.typing import ArrayLike

RESAMPLES = 1000


class Interval(NamedTuple):
    value: float
    low: float
    high: float


def compare(
    statistic: Callable[[np.ndarray, np.ndarray], float],
    scorers: Mapping[str, np.ndarray],
    targets: np.ndarray,
    photos: ArrayLike,
) -> dict[str, Interval]:
    """Each scorer's `statistic(scores, targets)`, and as `difference` the first's less the last's, paired by photo."""
    rows = chain([np.arange(len(targets))], _resamples(photos))
    table = np.array([[statistic(scores[r], targets[r]) for scores in scorers.values()] for r in rows])
    values = dict(zip(scorers, table.T, strict=True))
    first, *others = values.values()
    if others:
        values["difference"] = first - others[-1]
    return {name: _interval(draws[0], draws[1:]) for name, draws in values.items()}


def compare_means(values: Mapping[str, np.ndarray], photos: ArrayLike) -> dict[str, Interval]:
    return compare(lambda drawn, _: drawn.mean() if len(drawn) else math.nan, values, np.asarray(photos), photos)


def mean_interval(values: np.ndarray, photos: ArrayLike | None = None) -> Interval:
    """Without `photos`, each value is a photo of its own."""
    return compare_means({"mean": values}, np.arange(len(values)) if photos is None else photos)["mean"]


def rows_by_photo(photos: ArrayLike) -> list[np.ndarray]:
    names = pd.Series(np.asarray(photos))
    return list(names.groupby(names).indices.values())


def _resamples(photos: ArrayLike) -> Iterator[np.ndarray]:
    groups = rows_by_photo(photos)
    if len(groups) > 1:
        rng = np.random.default_rng(0)
        for _ in range(RESAMPLES):
            yield np.concatenate([groups[group] for group in rng.integers(len(groups), size=len(groups))])


def _interval(value: float, draws: np.ndarray) -> Interval:
    draws = draws[np.isfinite(draws)]
    low, high = np.percentile(draws, [2.5, 97.5]) if len(draws) else (math.nan, math.nan)
    return Interval(float(value), float(low), float(high))
