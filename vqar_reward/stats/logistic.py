"""The logistic regressions that start a head, calibrate a reward and fit a verifier's probes."""

import numpy as np
import torch
from sklearn.linear_model import LogisticRegression
from torch import Tensor
from torch.nn import functional as F


def fit_logistic(features: Tensor, shares: Tensor) -> tuple[Tensor, float]:
    """Weights and bias, for targets that are shares of yes.

    A light penalty on the standardised weights keeps them finite when a few ratings can be separated perfectly.
    """
    values = features.double().cpu().numpy()
    yes = shares.double().cpu().numpy()
    spread = np.where(values.std(0) > 1e-9, values.std(0), 1.0)
    model = LogisticRegression(solver="newton-cholesky", tol=1e-8)
    # Each row comes twice, as a yes and as a no, and weighs as much as its share of each.
    model.fit(np.tile(values / spread, (2, 1)), np.repeat([1, 0], len(yes)), np.concatenate([yes, 1 - yes]))
    return torch.from_numpy(model.coef_[0] / spread).to(features), float(model.intercept_[0])


def fit_correction(
    features: Tensor, targets: Tensor, weights: Tensor, offsets: Tensor, penalty: float, pairs: Tensor | None = None
) -> tuple[Tensor, float]:
    """Weights and bias to add to a logistic model that gives `offsets`. The penalty holds it near that model.

    A row with a weight of zero serves only `pairs`, which are (better, worse) places among the rows.
    """
    mean = features.mean(0)
    spread = features.std(0, correction=0) + 1e-6
    values = (features - mean).div_(spread)
    slopes_and_bias = torch.zeros(features.shape[1] + 1, requires_grad=True)
    optimiser = torch.optim.LBFGS([slopes_and_bias], max_iter=150, history_size=20, line_search_fn="strong_wolfe")

    def loss() -> Tensor:
        logits = offsets + values @ slopes_and_bias[:-1] + slopes_and_bias[-1]
        total = F.binary_cross_entropy_with_logits(logits, targets, weights, reduction="sum")
        if pairs is not None:
            total = total + F.softplus(logits[pairs[:, 1]] - logits[pairs[:, 0]]).sum()
        # The bias is held only lightly, which keeps it finite when all targets are alike.
        shrinkage = penalty * slopes_and_bias[:-1].square().sum() + slopes_and_bias[-1].square() / 10
        total = (total + shrinkage / 2) / len(values)
        optimiser.zero_grad()
        total.backward()
        return total

    with torch.enable_grad():
        optimiser.step(loss)
    slopes = slopes_and_bias.detach()[:-1] / spread
    return slopes, slopes_and_bias[-1].item() - (slopes @ mean).item()
