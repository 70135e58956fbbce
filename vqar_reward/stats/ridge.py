"""The regression that fits a reward's counts of facts."""

import numpy as np
from sklearn.linear_model import Ridge


def ridge_correction(
    features: np.ndarray, residuals: np.ndarray, weights: np.ndarray, penalties: np.ndarray
) -> np.ndarray:
    """Weighted least squares through the origin, with a penalty for each feature. Returns (features, targets)."""
    scales = np.sqrt(penalties)
    model = Ridge(fit_intercept=False, solver="cholesky").fit(features / scales, residuals, weights)
    return (model.coef_ / scales).T
