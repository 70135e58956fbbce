"""95% intervals from a bootstrap over photos, since pairs that share a photo are not independent."""

import math
from collections.abc import Callable, Iterator, Mapping
from itertools import chain, combinations
from typing import NamedTuple

import numpy as np
import pandas as pd
from numpy.typing import ArrayLike
from scipy import stats

Statistic = Callable[[np.ndarray, np.ndarray], float]  # of scores and their targets

RESAMPLES = 1000
MIN_PHOTOS = 10  # With fewer, no interval holds its level, and the bounds are NaN.


class Interval(NamedTuple):
    value: float
    low: float
    high: float

    @property
    def has_bounds(self) -> bool:
        """Without them there were too few photos to tell, which is not the same as no clear difference."""
        return math.isfinite(self.low)

    def verdict(self, above: str, below: str, unclear: str) -> str:
        """The words for an interval that lies above zero, below it, or neither."""
        return above if self.low > 0 else below if self.high < 0 else unclear


def compare(
    statistic: Statistic, scorers: Mapping[str, np.ndarray], targets: np.ndarray, photos: ArrayLike
) -> dict[str, Interval]:
    """Each scorer's `statistic(scores, targets)`, and as `difference` the first's minus the last's, paired by photo."""
    figures, differences = compare_all(statistic, scorers, targets, photos)
    first, *others = scorers
    return figures | ({"difference": differences[first][others[-1]]} if others else {})


def compare_all(
    statistic: Statistic, scorers: Mapping[str, np.ndarray], targets: np.ndarray, photos: ArrayLike
) -> tuple[dict[str, Interval], dict[str, dict[str, Interval]]]:
    """Each scorer's figure, and its paired difference from every scorer that comes after it."""
    rows = chain([np.arange(len(targets))], _resamples(photos))
    table = np.array([[statistic(scores[r], targets[r]) for scores in scorers.values()] for r in rows])
    draws, count = dict(zip(scorers, table.T, strict=True)), len(rows_by_photo(photos))
    differences: dict[str, dict[str, Interval]] = {}
    for one, other in combinations(draws, 2):
        differences.setdefault(one, {})[other] = _interval(draws[one] - draws[other], count)
    return {name: _interval(own, count) for name, own in draws.items()}, differences


def mean_of(values: np.ndarray, _: np.ndarray) -> float:
    """The `Statistic` that needs no targets."""
    return float(values.mean()) if len(values) else math.nan


def compare_means(values: Mapping[str, np.ndarray], photos: ArrayLike) -> dict[str, Interval]:
    return compare(mean_of, values, np.asarray(photos), photos)


def mean_interval(values: np.ndarray, photos: ArrayLike | None = None) -> Interval:
    """Without `photos`, each value is a photo of its own."""
    return compare_means({"mean": values}, np.arange(len(values)) if photos is None else photos)["mean"]


def ratio(counts: np.ndarray) -> float:
    """The sum of the first column over that of the second, or NaN where that is zero."""
    part, whole = counts.sum(0)
    return float(part / whole) if whole else math.nan


def ratio_interval(counts: np.ndarray, photos: ArrayLike) -> Interval:
    return compare_ratios({"ratio": totals_by_photo(counts, photos)})["ratio"]


def compare_ratios(totals: Mapping[str, np.ndarray]) -> dict[str, Interval]:
    """Each array holds the `ratio` counts of the same photos, a row for each."""
    photos = np.arange(len(next(iter(totals.values()))))
    return compare(lambda drawn, _: ratio(drawn), totals, photos, photos)


def totals_by_photo(counts: np.ndarray, photos: ArrayLike) -> np.ndarray:
    """In the order of the photos' names."""
    return np.stack([counts[rows].sum(0) for rows in rows_by_photo(photos)])


def rows_by_photo(photos: ArrayLike) -> list[np.ndarray]:
    names = pd.Series(np.asarray(photos))
    return list(names.groupby(names).indices.values())


def _resamples(photos: ArrayLike) -> Iterator[np.ndarray]:
    groups = rows_by_photo(photos)
    if len(groups) >= MIN_PHOTOS:
        rng, rows = np.random.default_rng(0), np.concatenate(groups)
        for _ in range(RESAMPLES):
            drawn = rng.integers(len(groups), size=len(groups))
            yield rows[drawn] if len(rows) == len(groups) else np.concatenate([groups[group] for group in drawn])


def _interval(figures: np.ndarray, photos: int) -> Interval:
    """From the sample's own figure, followed by each resample's.

    Plain percentiles are too narrow for a small sample. These are widened as Student's t is (Hesterberg, 2015).
    """
    value, draws = figures[0], figures[1:][np.isfinite(figures[1:])]
    if not len(draws):
        return Interval(float(value), math.nan, math.nan)
    tail = stats.norm.cdf(math.sqrt(photos / (photos - 1)) * stats.t.ppf(0.025, photos - 1))
    return Interval(float(value), *np.quantile(draws, [tail, 1 - tail]).tolist())
