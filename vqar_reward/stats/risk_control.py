"""A threshold above which, with a given confidence, at most a given share of captions is bad.

This is Learn then Test (Angelopoulos et al., 2021), with exact binomial tests. The samples must be independent.
"""

import math
from typing import NamedTuple

import numpy as np
from scipy import stats

_MOST_SAMPLES = 100_000  # Nobody rates more.
_GROWTH = 1.1  # from one size of sample that is tried to the next


class _Cuts(NamedTuple):
    """Each distinct score as a threshold, the highest first."""

    thresholds: np.ndarray
    passed: np.ndarray  # how many samples reach it
    bad: np.ndarray  # how many of those are bad


def lowest_safe_threshold(scores: np.ndarray, bad: np.ndarray, max_bad_share: float, confidence: float) -> float | None:
    """None where these samples show no threshold to be safe.

    The guarantee assumes that a threshold which is safe stays so when it is raised.
    """
    return _lowest_safe(_cuts(scores, bad), max_bad_share, confidence)


def samples_needed(scores: np.ndarray, bad: np.ndarray, max_bad_share: float, confidence: float) -> int | None:
    """About how many samples just like these would show a safe threshold. None if no number within reach would."""
    cuts = _cuts(scores, bad)
    size = len(scores)
    while size < _MOST_SAMPLES:
        size = math.ceil(size * _GROWTH)
        factor = size / len(scores)
        larger = _Cuts(cuts.thresholds, np.floor(factor * cuts.passed), np.ceil(factor * cuts.bad))
        if _lowest_safe(larger, max_bad_share, confidence) is not None:
            return size
    return None


def share_bounds(bad: int, total: int, confidence: float) -> tuple[float, float]:
    """Clopper and Pearson's lower and upper bound, each of which holds with that confidence."""
    low = stats.binomtest(bad, total, alternative="greater").proportion_ci(confidence).low
    high = stats.binomtest(bad, total, alternative="less").proportion_ci(confidence).high
    return float(low), float(high)


def _cuts(scores: np.ndarray, bad: np.ndarray) -> _Cuts:
    negated, places = np.unique(-scores, return_inverse=True)
    return _Cuts(-negated, np.bincount(places).cumsum(), np.bincount(places, bad).cumsum())


def _lowest_safe(cuts: _Cuts, max_bad_share: float, confidence: float) -> float | None:
    """Fixed-sequence testing from the highest threshold down, with several starts (Wiens's fallback procedure).

    With one start, a single bad caption among the best few would end the search, however many were rated. So each
    start brings an equal part of the allowed chance of error. A test that passes hands on what it has to the next.
    """
    p_values = stats.binom.cdf(cuts.bad, cuts.passed, max_bad_share)
    starts = _starts(int(cuts.passed[-1]), max_bad_share, 1 - confidence)
    starts_at_cut = np.bincount(np.searchsorted(cuts.passed, starts), minlength=len(p_values))
    lowest = None
    level = 0.0
    for threshold, p_value, new_starts in zip(cuts.thresholds, p_values, starts_at_cut, strict=True):
        level += new_starts * (1 - confidence) / len(starts)
        if p_value < level:
            lowest = float(threshold)
        else:
            level = 0.0
    return lowest


def _starts(samples: int, max_bad_share: float, error: float) -> list[int]:
    """Numbers of passing samples, which double from the least that can pass a test. No label has a say in them."""

    def fewest(level: float) -> int:
        return math.floor(math.log(level) / math.log1p(-max_bad_share)) + 1

    count = max(1, 1 + math.floor(math.log2(samples / fewest(error))))
    return [min(samples, fewest(error / count) * 2**doublings) for doublings in range(count)]
