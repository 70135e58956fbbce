"""Agreement with people, as pure functions of scores and ratings. A rating is the share of votes that said yes.

A figure that the data cannot support, such as a correlation with a constant, is NaN.
"""

import math
from collections.abc import Callable, Sequence
from typing import NamedTuple

import numpy as np
import pandas as pd
from scipy import stats
from sklearn.metrics import roc_auc_score

BINS = 10


class Bins(NamedTuple):
    """The non-empty bins of a reliability diagram."""

    score: np.ndarray
    rating: np.ndarray
    pairs: np.ndarray


class Interval(NamedTuple):
    value: float
    low: float
    high: float


def spearman(scores: np.ndarray, ratings: np.ndarray) -> float:
    return float(stats.spearmanr(scores, ratings).statistic) if _vary(scores, ratings) else math.nan


def kendall_b(scores: np.ndarray, ratings: np.ndarray) -> float:
    return float(stats.kendalltau(scores, ratings).statistic) if _vary(scores, ratings) else math.nan


def kendall_c(scores: np.ndarray, grades: np.ndarray) -> float:
    return float(stats.kendalltau(scores, grades, variant="c").statistic) if _vary(scores, grades) else math.nan


def mse(scores: np.ndarray, ratings: np.ndarray) -> float:
    return float(np.mean((scores - ratings) ** 2))


def auc(scores: np.ndarray, ratings: np.ndarray) -> float:
    """Area under the ROC curve for pairs that most raters accepted."""
    return float(roc_auc_score(ratings > 0.5, scores)) if _vary(ratings > 0.5) else math.nan


def brier(scores: np.ndarray, ratings: np.ndarray) -> float:
    """Squared error against a single vote, which is what a score predicts. Every pair counts equally."""
    return float(np.mean(ratings * (1 - scores) ** 2 + (1 - ratings) * scores**2))


def reliability(scores: np.ndarray, ratings: np.ndarray) -> Bins:
    """Mean score and mean rating in ten bins of equal width."""
    bins = np.searchsorted(np.linspace(0, 1, BINS + 1)[1:-1], scores)
    pairs = np.bincount(bins)
    used = pairs > 0
    return Bins(np.bincount(bins, scores)[used] / pairs[used], np.bincount(bins, ratings)[used] / pairs[used], pairs[used])


def ece(scores: np.ndarray, ratings: np.ndarray) -> float:
    """Expected calibration error: the gap between score and share of yes, averaged over the bins by their size."""
    if not len(scores):
        return math.nan
    bins = reliability(scores, ratings)
    return float(np.average(np.abs(bins.score - bins.rating), weights=bins.pairs))


def agreement(scores: np.ndarray, ratings: np.ndarray) -> dict[str, float]:
    return {metric.__name__: metric(scores, ratings) for metric in (spearman, kendall_b, mse, auc, brier, ece)}


def within_photo_accuracy(scores: np.ndarray, ratings: np.ndarray, photos: Sequence[str] | np.ndarray) -> float:
    """How often two captions of one photo are ordered as people ordered them. A tied score counts half."""
    right = total = 0.0
    for rows in _rows_by_photo(photos):
        preferred = ratings[rows, None] > ratings[rows]
        right += ((np.sign(scores[rows, None] - scores[rows]) + 1) / 2)[preferred].sum()
        total += preferred.sum()
    return float(right / total) if total else math.nan


def bootstrap(
    statistic: Callable[[np.ndarray], float], photos: Sequence[str] | np.ndarray, resamples: int = 1000
) -> Interval:
    """A 95% percentile interval for `statistic(row indices)`, resampling whole photos.

    To compare two scorers, return their difference from `statistic`: that pairs them on the same photos.
    """
    groups = _rows_by_photo(photos)
    draws = np.random.default_rng(0).integers(len(groups), size=(resamples, len(groups)))
    values = np.array([statistic(np.concatenate([groups[group] for group in draw])) for draw in draws])
    values = values[np.isfinite(values)]
    low, high = np.percentile(values, [2.5, 97.5]) if len(values) and len(groups) > 1 else (math.nan, math.nan)
    return Interval(statistic(np.arange(len(photos))), float(low), float(high))


def mean_interval(values: np.ndarray, photos: Sequence[str] | np.ndarray | None = None) -> Interval:
    """The mean with its bootstrap interval. Without `photos`, each value is a photo of its own."""
    return bootstrap(lambda rows: float(values[rows].mean()), np.arange(len(values)) if photos is None else photos)


def _rows_by_photo(photos: Sequence[str] | np.ndarray) -> list[np.ndarray]:
    return list(pd.Series(range(len(photos))).groupby(np.asarray(photos)).indices.values())


def _vary(*arrays: np.ndarray) -> bool:
    return all(len(array) > 1 and (array != array[0]).any() for array in arrays)
