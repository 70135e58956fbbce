"""Agreement on rated pairs, weighted toward those that resemble pairs which nobody has rated."""

import math

import numpy as np
from scipy.special import logsumexp
from sklearn.linear_model import LogisticRegression


def importance_weights(rated: np.ndarray, unrated: np.ndarray) -> tuple[np.ndarray, float]:
    """For each row of `rated`, a classifier's odds that it is one of `unrated`; and the effective number of rows."""
    is_unrated = np.repeat([False, True], [len(rated), len(unrated)])
    rows = np.concatenate([rated, unrated]).astype(float)
    log_odds = LogisticRegression(C=0.1, max_iter=1000).fit(rows, is_unrated).decision_function(rows)
    weights = np.exp(log_odds - logsumexp(log_odds[~is_unrated]))
    # Both estimate the same thing. The first, Kish's, stays low when no rated row is anywhere near the unrated ones.
    concentration = max((weights[~is_unrated] ** 2).sum(), weights[is_unrated].mean())
    return weights[~is_unrated], float(1 / concentration)


def weighted_spearman(scores: np.ndarray, ratings: np.ndarray, weights: np.ndarray) -> float:
    """Spearman's rho as if each pair occurred in proportion to its weight."""
    ranks = [_centred_ranks(values, weights) for values in (scores, ratings)]
    spread = math.sqrt(math.prod(weights @ rank**2 for rank in ranks))
    return float(weights @ (ranks[0] * ranks[1]) / spread) if spread else math.nan


def _centred_ranks(values: np.ndarray, weights: np.ndarray) -> np.ndarray:
    _, places = np.unique(values, return_inverse=True)
    mass = np.bincount(places, weights)
    return (mass.cumsum() - mass / 2 - mass.sum() / 2)[places]
