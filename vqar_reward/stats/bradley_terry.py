"""Bradley and Terry's model of which of two things is preferred, which fits a reward's grade."""

import numpy as np
from scipy.optimize import Bounds, minimize
from scipy.special import expit, log_expit


def fit_bradley_terry(
    differences: np.ndarray,
    shares: np.ndarray,
    pair_weights: np.ndarray,
    start: np.ndarray,
    penalties: np.ndarray,
    signs: np.ndarray,
) -> np.ndarray:
    """Weights for which `differences @ weights` is the logit of the share who prefer a pair's first.

    `penalties` hold each weight near its `start`. A weight keeps the sign that it has in `signs`, where 0 is either.
    """
    scales = np.sqrt(penalties)  # In these units the problem is well conditioned.
    scaled = differences / scales
    origin = start * scales

    def loss_and_gradient(weights: np.ndarray) -> tuple[float, np.ndarray]:
        logits = scaled @ weights
        shift = weights - origin
        cross_entropy = -(shares * log_expit(logits) + (1 - shares) * log_expit(-logits))
        loss = pair_weights @ cross_entropy + shift @ shift / 2
        gradient = (pair_weights * (expit(logits) - shares)) @ scaled + shift
        return loss, gradient

    bounds = Bounds(np.where(signs > 0, 0, -np.inf), np.where(signs < 0, 0, np.inf))
    return minimize(loss_and_gradient, origin, jac=True, method="L-BFGS-B", bounds=bounds, tol=1e-12).x / scales
