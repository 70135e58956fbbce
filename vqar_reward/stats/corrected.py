"""A verifier's count, corrected by labels of a random part of the claims (Angelopoulos et al., 2023).

This is prediction-powered inference: the verifier's mean error on the labelled claims is taken off all of them.
"""

import math

import numpy as np
from numpy.typing import ArrayLike

from vqar_reward.stats.intervals import Interval, compare, totals_by_photo


def corrected_count(predicted: list[np.ndarray], labels: list[np.ndarray], photos: ArrayLike) -> Interval:
    """The mean for a caption. Each caption has its claims' predictions, and their labels with NaN for none."""
    rows = []  # in the order of the arguments of `_estimate`
    for predictions, caption_labels in zip(predicted, labels, strict=True):
        labelled = np.isfinite(caption_labels).sum()
        error = np.nansum(caption_labels - predictions)
        rows.append((1, len(predictions), predictions.sum(), labelled, error))
    totals = totals_by_photo(np.array(rows, dtype=float), photos)
    places = np.arange(len(totals))
    return compare(lambda drawn, _: _estimate(*drawn.sum(0)), {"count": totals}, places, places)["count"]


def _estimate(captions: float, claims: float, predicted: float, labelled: float, error: float) -> float:
    return (predicted + claims * error / labelled) / captions if labelled else math.nan
