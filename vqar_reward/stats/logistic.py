"""The logistic regression that starts a head and calibrates a reward."""

import numpy as np
import torch
from sklearn.linear_model import LogisticRegression
from torch import Tensor


def fit_logistic(features: Tensor, shares: Tensor) -> tuple[Tensor, float]:
    """Weights and bias, for targets that are shares of yes.

    A light penalty on the standardised weights keeps them finite when a few ratings can be separated perfectly.
    """
    values, yes = features.double().cpu().numpy(), shares.double().cpu().numpy()
    spread = np.where(values.std(0) > 1e-9, values.std(0), 1.0)
    model = LogisticRegression(solver="newton-cholesky", tol=1e-8)
    model.fit(np.tile(values / spread, (2, 1)), np.repeat([1, 0], len(yes)), np.concatenate([yes, 1 - yes]))
    return torch.from_numpy(model.coef_[0] / spread).to(features), float(model.intercept_[0])
