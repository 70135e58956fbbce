"""The published ways of comparing scorers with people. Each figure comes with its interval and a paired difference."""

import math
from collections import defaultdict
from collections.abc import Mapping
from functools import partial

import numpy as np
import pandas as pd
from numpy.typing import ArrayLike

from vqar_reward.data.pascal50s import LISTS
from vqar_reward.stats import metrics, thresholds
from vqar_reward.stats.intervals import Interval, compare, compare_means, rows_by_photo

Scorers = Mapping[str, np.ndarray]  # one score for each row of the ratings
Figures = dict[str, dict[str, Interval]]  # by measure, then by scorer

GOOD_GRADE = 3  # "describes the photo with minor errors"; 4 is "without any errors"
LIKELY = 0.2  # The score up to which a pair counts as plainly wrong. The key "ece_above_0.2" names it.

_FILTERING = (
    thresholds.pr_auc,
    thresholds.recall_at_precision_80,
    thresholds.top_20_precision,
    thresholds.top_20_recall,
)


def on_ratings(scorers: Scorers, ratings: pd.DataFrame) -> Figures:
    """Against each pair's share of yes. A pair is good when most raters accepted it."""
    shares = ratings.rating.to_numpy()
    photos = ratings.image
    return {
        **{metric.__name__: compare(metric, scorers, shares, photos) for metric in metrics.AGREEMENT},
        "mean_gap": compare(metrics.mean_gap, scorers, shares, photos),
        "ece_above_0.2": compare(_ece_of_likely, scorers, shares, photos),
        "within_photo_accuracy": _within_photo(scorers, shares, photos),
        **{metric.__name__: compare(metric, scorers, shares > 0.5, photos) for metric in _FILTERING},
    }


def on_grades(scorers: Scorers, graded: pd.DataFrame) -> Figures:
    """Against Flickr8k's experts. For the correlations each of a pair's three grades is a row of its own."""
    grades = np.array(graded.grades.to_list())
    photos = graded.image
    repeated = {name: scores.repeat(grades.shape[1]) for name, scores in scorers.items()}
    return {
        **{
            metric.__name__: compare(metric, repeated, grades.ravel(), photos.repeat(grades.shape[1]))
            for metric in (metrics.kendall_c, metrics.spearman)
        },
        "within_photo_accuracy": _within_photo(scorers, grades.mean(1), photos),
        **{metric.__name__: compare(metric, scorers, experts_accept(graded), photos) for metric in _FILTERING},
    }


def experts_accept(graded: pd.DataFrame) -> np.ndarray:
    return np.median(graded.grades.to_list(), axis=1) >= GOOD_GRADE


def on_preferences(better: Scorers, worse: Scorers, pairs: pd.DataFrame) -> Figures:
    """Pascal-50S: how often the preferred caption scores higher in each list, and the mean of the lists."""
    right = {name: metrics.wins(better[name], worse[name]) for name in better}
    kinds = pairs.kind.map(list(LISTS).index).to_numpy()
    by_list = {}
    for kind in LISTS:
        rows = (pairs.kind == kind).to_numpy()
        by_list[kind] = compare_means({name: won[rows] for name, won in right.items()}, pairs.image[rows])
    return by_list | {"mean": compare(mean_of_lists, right, kinds, pairs.image)}


def at_thresholds(
    scorers: Scorers, cuts: Mapping[str, Mapping[str, float]], good: np.ndarray, photos: pd.Series
) -> Figures:
    """Precision, recall and F-beta of each scorer at its own thresholds, which were chosen on other photos."""
    figures = {}
    for point, beta in thresholds.BETAS.items():
        if all(point in cuts[name] for name in scorers):
            passed = {name: scores >= cuts[name][point] for name, scores in scorers.items()}
            figures[f"{point}_precision"] = compare(thresholds.precision, passed, good, photos)
            figures[f"{point}_recall"] = compare(thresholds.recall, passed, good, photos)
            figures[point] = compare(partial(thresholds.f_score, beta=beta), passed, good, photos)
    return figures


def kept_pairs(scorers: Scorers, cuts: Mapping[str, Mapping[str, float]]) -> dict[str, dict[str, int]]:
    """How many pairs each precision rests on, by measure and then by scorer."""
    kept: dict[str, dict[str, int]] = defaultdict(dict)
    for name, scores in scorers.items():
        kept["top_20_precision"][name] = int(thresholds.top_share(scores, 0.2).sum())
        for point, cut in cuts[name].items():
            kept[f"{point}_precision"][name] = int((scores >= cut).sum())
    return dict(kept)


def mean_of_lists(right: np.ndarray, kinds: np.ndarray) -> float:
    return float(np.mean([right[kinds == kind].mean() for kind in np.unique(kinds)]))


def kendall_b_within_sets(scores: np.ndarray, targets: np.ndarray) -> float:
    """The mean of the sets' tau-b, by their size. `targets` has each row's rating and the number of its set."""
    ratings, sets = targets.T
    members = [sets == number for number in np.unique(sets)]
    taus = np.array([metrics.kendall_b(scores[rows], ratings[rows]) for rows in members])
    sizes = np.array([rows.sum() for rows in members])
    known = np.isfinite(taus)
    return float(np.average(taus[known], weights=sizes[known])) if known.any() else math.nan


def rated_apart(ratings: np.ndarray, groups: ArrayLike) -> np.ndarray:
    """Rows (better, worse) for every two captions of one group, such as a photo, that are rated differently."""
    pairs_by_group = [rows[np.argwhere(ratings[rows, None] > ratings[rows])] for rows in rows_by_photo(groups)]
    return np.concatenate([np.empty((0, 2), int), *pairs_by_group])


def ordered_pairs(scores: np.ndarray, ratings: np.ndarray, photos: ArrayLike) -> np.ndarray:
    """For each photo, how many pairs of its differently rated captions the scores put in the right order."""
    return np.array([metrics.concordant(scores[rows], ratings[rows]) for rows in rows_by_photo(photos)])


def share_of(parts: np.ndarray, wholes: np.ndarray) -> float:
    return float(parts.sum() / wholes.sum()) if wholes.any() else math.nan


def _ece_of_likely(scores: np.ndarray, shares: np.ndarray) -> float:
    """Most rated pairs are plainly wrong and easy to calibrate, so plain ECE hides the rest."""
    return metrics.ece(scores[scores > LIKELY], shares[scores > LIKELY])


def _within_photo(scorers: Scorers, ratings: np.ndarray, photos: pd.Series) -> dict[str, Interval]:
    """The share of differently rated captions of one photo that are put in the right order."""
    right = {name: ordered_pairs(scores, ratings, photos) for name, scores in scorers.items()}
    comparable = ordered_pairs(ratings, ratings, photos)
    return compare(share_of, right, comparable, range(len(comparable)))
