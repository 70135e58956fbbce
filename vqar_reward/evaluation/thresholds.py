"""A reward as a filter: which captions pass, and how many of those are good. `good` is an array of booleans."""

import math

import numpy as np
from sklearn.metrics import average_precision_score, precision_recall_curve

BETAS = {"f0.5": 0.5, "f1": 1.0, "f2": 2.0}


def f_beta(precision: np.ndarray, recall: np.ndarray, beta: float) -> np.ndarray:
    return (1 + beta**2) * precision * recall / np.maximum(beta**2 * precision + recall, 1e-12)


def best_thresholds(scores: np.ndarray, good: np.ndarray) -> dict[str, float]:
    """For each F-beta, the score at or above which captions should pass."""
    precision, recall, cuts = precision_recall_curve(good, scores)
    return {name: float(cuts[f_beta(precision, recall, beta)[:-1].argmax()]) for name, beta in BETAS.items()}


def precision_and_recall(passed: np.ndarray, good: np.ndarray) -> dict[str, float]:
    return {
        "precision": float(good[passed].mean()) if passed.any() else math.nan,
        "recall": float(passed[good].mean()) if good.any() else math.nan,
    }


def at_thresholds(scores: np.ndarray, good: np.ndarray, thresholds: dict[str, float]) -> dict[str, dict[str, float]]:
    figures = {name: {"threshold": cut, **precision_and_recall(scores >= cut, good)} for name, cut in thresholds.items()}
    return {
        name: row | {"f": float(f_beta(np.array(row["precision"]), np.array(row["recall"]), BETAS[name]))}
        for name, row in figures.items()
    }


def pr_auc(scores: np.ndarray, good: np.ndarray) -> float:
    """Average precision."""
    return float(average_precision_score(good, scores)) if good.any() else math.nan


def recall_at_precision_80(scores: np.ndarray, good: np.ndarray) -> float:
    if not good.any():
        return math.nan
    precision, recall, _ = precision_recall_curve(good, scores)
    return float(recall[precision >= 0.8].max())


def top_20_precision(scores: np.ndarray, good: np.ndarray) -> float:
    return precision_and_recall(_top_fifth(scores), good)["precision"]


def top_20_recall(scores: np.ndarray, good: np.ndarray) -> float:
    return precision_and_recall(_top_fifth(scores), good)["recall"]


def _top_fifth(scores: np.ndarray) -> np.ndarray:
    return np.argsort(-scores, kind="stable").argsort() < math.ceil(len(scores) / 5)
