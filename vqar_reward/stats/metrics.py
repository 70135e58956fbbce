"""Agreement with people, as pure functions of scores and ratings. A rating is the share of votes that said yes.

A figure that the data cannot support, such as a correlation with a constant, is NaN.
"""

import math
from typing import NamedTuple

import numpy as np
from scipy import stats
from sklearn.metrics import roc_auc_score

BINS = 10  # the usual number for a reliability diagram and for ECE


class Bins(NamedTuple):
    """The non-empty bins of a reliability diagram."""

    score: np.ndarray
    rating: np.ndarray
    pairs: np.ndarray


def spearman(scores: np.ndarray, ratings: np.ndarray) -> float:
    return float(stats.spearmanr(scores, ratings).statistic) if _vary(scores, ratings) else math.nan


def kendall_b(scores: np.ndarray, ratings: np.ndarray) -> float:
    return float(stats.kendalltau(scores, ratings).statistic) if _vary(scores, ratings) else math.nan


def kendall_c(scores: np.ndarray, grades: np.ndarray) -> float:
    return float(stats.kendalltau(scores, grades, variant="c").statistic) if _vary(scores, grades) else math.nan


def mse(scores: np.ndarray, ratings: np.ndarray) -> float:
    return float(np.mean((scores - ratings) ** 2))


def mean_gap(scores: np.ndarray, ratings: np.ndarray) -> float:
    return float(np.mean(np.abs(scores - ratings)))


def auc(scores: np.ndarray, ratings: np.ndarray) -> float:
    """Area under the ROC curve for pairs that most raters accepted."""
    return float(roc_auc_score(ratings > 0.5, scores)) if _vary(ratings > 0.5) else math.nan


def brier(scores: np.ndarray, ratings: np.ndarray) -> float:
    """Squared error against a single vote, which is what a score predicts. Every pair counts equally."""
    return float(np.mean(ratings * (1 - scores) ** 2 + (1 - ratings) * scores**2))


def reliability(scores: np.ndarray, ratings: np.ndarray, weights: np.ndarray | None = None) -> Bins:
    """Mean score and mean rating in ten bins of equal width."""
    bins = np.searchsorted(np.linspace(0, 1, BINS + 1)[1:-1], scores)
    counts = np.ones(len(scores)) if weights is None else weights
    score_sums = np.bincount(bins, counts * scores)
    rating_sums = np.bincount(bins, counts * ratings)
    pairs = np.bincount(bins, counts)
    used = pairs > 0
    return Bins(score_sums[used] / pairs[used], rating_sums[used] / pairs[used], pairs[used])


def ece(scores: np.ndarray, ratings: np.ndarray, weights: np.ndarray | None = None) -> float:
    """Expected calibration error: the gap between score and share of yes, averaged over the bins by their size."""
    if not len(scores):
        return math.nan
    bins = reliability(scores, ratings, weights)
    return float(np.average(np.abs(bins.score - bins.rating), weights=bins.pairs))


AGREEMENT = (spearman, kendall_b, mse, auc, brier, ece)


def agreement(scores: np.ndarray, ratings: np.ndarray) -> dict[str, float]:
    return {metric.__name__: metric(scores, ratings) for metric in AGREEMENT}


def wins(scores: np.ndarray, rivals: np.ndarray) -> np.ndarray:
    """1 where a score beats its rival, 0 where it loses, and a half for a tie."""
    return (np.sign(scores - rivals) + 1) / 2


def concordant(scores: np.ndarray, ratings: np.ndarray) -> float:
    """How many differently rated pairs of captions the scores put in the right order. A tie counts half."""
    is_rated_higher = ratings[:, None] > ratings
    return float(wins(scores[:, None], scores)[is_rated_higher].sum())


def _vary(*arrays: np.ndarray) -> bool:
    return all(len(array) > 1 and (array != array[0]).any() for array in arrays)
