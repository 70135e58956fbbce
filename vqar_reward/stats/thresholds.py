"""A reward as a filter: which captions pass, and how many of those are good. `good` is an array of booleans."""

import math

import numpy as np
from sklearn.metrics import average_precision_score, precision_recall_curve

BETAS = {"f0.5": 0.5, "f1": 1.0, "f2": 2.0}


def best_thresholds(scores: np.ndarray, good: np.ndarray) -> dict[str, float]:
    """For each F-beta, the score at or above which captions should pass."""
    precisions, recalls, cuts = precision_recall_curve(good, scores)

    def best(beta: float) -> float:
        f_scores = precisions * recalls / (beta**2 * precisions + recalls).clip(1e-12)  # up to a constant factor
        return float(cuts[f_scores[:-1].argmax()])  # The curve's last point has no threshold.

    return {name: best(beta) for name, beta in BETAS.items()}


def precision(passed: np.ndarray, good: np.ndarray) -> float:
    return float(good[passed].mean()) if passed.any() else math.nan


def recall(passed: np.ndarray, good: np.ndarray) -> float:
    return float(passed[good].mean()) if good.any() else math.nan


def f_score(passed: np.ndarray, good: np.ndarray, beta: float) -> float:
    weight = beta**2 * good.sum() + passed.sum()
    return float((1 + beta**2) * (passed & good).sum() / weight) if weight else math.nan


def pr_auc(scores: np.ndarray, good: np.ndarray) -> float:
    """Average precision."""
    return float(average_precision_score(good, scores)) if good.any() else math.nan


def recall_at_precision_80(scores: np.ndarray, good: np.ndarray) -> float:
    if not good.any():
        return math.nan
    precisions, recalls, _ = precision_recall_curve(good, scores)
    return float(recalls[precisions >= 0.8].max())


def top_20_precision(scores: np.ndarray, good: np.ndarray) -> float:
    return precision(top_share(scores, 0.2), good)


def top_20_recall(scores: np.ndarray, good: np.ndarray) -> float:
    return recall(top_share(scores, 0.2), good)


def top_share(scores: np.ndarray, share: float) -> np.ndarray:
    """A mask of the best `share` of the scores that are not NaN, rounded up. Earlier ones win ties."""
    count = math.ceil(round(share * np.isfinite(scores).sum(), 6))
    ranks = np.argsort(-scores, kind="stable").argsort()
    return ranks < count
