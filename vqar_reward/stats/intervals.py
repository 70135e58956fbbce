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

RESAMPLES = 1000  # More would steady the bounds, and take longer.
MIN_PHOTOS = 10  # With fewer, no interval holds its level, and the bounds are NaN.
_TAIL = 0.025  # on each side of an interval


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
        if self.low > 0:
            return above
        return below if self.high < 0 else unclear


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
    """Each scorer's figure, and its paired difference from every scorer that comes after it.

    A figure that is 0 or 1 in every resample is taken for a share with no events, or with nothing else.
    """
    groups = rows_by_photo(photos)
    draws = _draws(statistic, scorers, targets, groups)
    figures = {name: _interval(drawn, len(groups)) for name, drawn in draws.items()}
    extreme = [name for name, figure in figures.items() if _is_extreme(figure)]
    for name in extreme:
        figures[name] = _exact_interval(figures[name].value, _trials(statistic, scorers[name], targets, groups))
    differences: dict[str, dict[str, Interval]] = {}
    for first, second in combinations(draws, 2):
        if first in extreme or second in extreme:
            difference = _difference_from_bounds(figures[first], figures[second])
        else:
            difference = _interval(draws[first] - draws[second], len(groups))
        differences.setdefault(first, {})[second] = difference
    return figures, differences


def mean_of(values: np.ndarray, _: np.ndarray) -> float:
    """The `Statistic` that needs no targets."""
    return float(values.mean()) if len(values) else math.nan


def compare_means(values: Mapping[str, np.ndarray], photos: ArrayLike) -> dict[str, Interval]:
    return compare(mean_of, values, np.asarray(photos), photos)


def mean_interval(values: np.ndarray, photos: ArrayLike | None = None) -> Interval:
    """Of values on any scale, such as differences. Without `photos`, each value is a photo of its own."""
    if values.dtype == bool:
        return share_interval(values, photos)
    groups = rows_by_photo(np.arange(len(values)) if photos is None else photos)
    return _interval(_draws(mean_of, {"mean": values}, values, groups)["mean"], len(groups))


def share_interval(values: np.ndarray, photos: ArrayLike | None = None) -> Interval:
    """As `mean_interval`, for values from 0 to 1, such as wins."""
    return compare_means({"share": values}, np.arange(len(values)) if photos is None else photos)["share"]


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


def _draws(
    statistic: Statistic, scorers: Mapping[str, np.ndarray], targets: np.ndarray, groups: list[np.ndarray]
) -> dict[str, np.ndarray]:
    """Each scorer's figure on the sample, followed by that on each resample."""
    samples = chain([np.arange(len(targets))], _resamples(groups))
    table = np.array([[statistic(scores[rows], targets[rows]) for scores in scorers.values()] for rows in samples])
    return dict(zip(scorers, table.T, strict=True))


def _resamples(groups: list[np.ndarray]) -> Iterator[np.ndarray]:
    if len(groups) >= MIN_PHOTOS:
        rng = np.random.default_rng(0)
        rows = np.concatenate(groups)
        for _ in range(RESAMPLES):
            drawn = rng.integers(len(groups), size=len(groups))
            if len(rows) == len(groups):  # Each photo has one row, so one lookup does it.
                yield rows[drawn]
            else:
                yield np.concatenate([groups[group] for group in drawn])


def _interval(figures: np.ndarray, photos: int) -> Interval:
    """From the sample's own figure, followed by each resample's.

    Plain percentiles are too narrow for a small sample. These are widened as Student's t is (Hesterberg, 2015).
    """
    value = figures[0]
    draws = figures[1:][np.isfinite(figures[1:])]
    if not len(draws):
        return Interval(float(value), math.nan, math.nan)
    tail = stats.norm.cdf(math.sqrt(photos / (photos - 1)) * stats.t.ppf(_TAIL, photos - 1))
    return Interval(float(value), *np.quantile(draws, [tail, 1 - tail]).tolist())


def _is_extreme(figure: Interval) -> bool:
    return any(np.allclose(figure, end, rtol=0, atol=1e-12) for end in (0, 1))


def _trials(statistic: Statistic, scores: np.ndarray, targets: np.ndarray, groups: list[np.ndarray]) -> int:
    """The photos that a share rests on: for a precision, those with a kept pair. A correlation may need all."""
    return sum(math.isfinite(statistic(scores[rows], targets[rows])) for rows in groups) or len(groups)


def _exact_interval(share: float, trials: int) -> Interval:
    """Clopper and Pearson's, for a share of 0 or 1. No resample can show an event that the sample lacks."""
    margin = 1 - _TAIL ** (1 / trials)
    return Interval(share, 1 - margin, 1.0) if round(share) else Interval(share, 0.0, margin)


def _difference_from_bounds(first: Interval, second: Interval) -> Interval:
    """By Newcombe's method. A figure that never varies has no covariance with the other for pairing to remove."""
    value = first.value - second.value
    below = math.hypot(first.value - first.low, second.high - second.value)
    above = math.hypot(first.high - first.value, second.value - second.low)
    return Interval(value, value - below, value + above)
