"""95% intervals from a bootstrap over photos, since pairs that share a photo are not independent."""

import math
from collections.abc import Callable, Iterator, Mapping
from itertools import chain
from typing import NamedTuple

import numpy as np
import pandas as pd
from numpy.typing import ArrayLike
from scipy import stats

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
    count = len(rows_by_photo(photos))
    return {name: _interval(draws[0], draws[1:], count) for name, draws in values.items()}


def compare_means(values: Mapping[str, np.ndarray], photos: ArrayLike) -> dict[str, Interval]:
    return compare(lambda drawn, _: drawn.mean() if len(drawn) else math.nan, values, np.asarray(photos), photos)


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


def _interval(value: float, draws: np.ndarray, photos: int) -> Interval:
    """Plain percentiles are too narrow for a small sample. These are widened as Student's t is (Hesterberg, 2015)."""
    draws = draws[np.isfinite(draws)]
    if not len(draws):
        return Interval(float(value), math.nan, math.nan)
    tail = stats.norm.cdf(math.sqrt(photos / (photos - 1)) * stats.t.ppf(0.025, photos - 1))
    return Interval(float(value), *np.quantile(draws, [tail, 1 - tail]).tolist())
