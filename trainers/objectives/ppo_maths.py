"""PPO's arithmetic, as pure functions."""

import torch
from torch import Tensor


def leave_one_out_advantages(returns: Tensor, valid: Tensor) -> Tensor:
    """Each return less the mean of the photo's other valid returns. Both tensors are (photos, captions).

    An invalid caption, and one with no valid sibling, gets zero and so teaches nothing.
    """
    returns = returns.where(valid, 0.0)
    siblings = valid.sum(1, keepdim=True) - 1
    # Measuring from one member of the group makes equal returns give exactly zero, which Adam would otherwise amplify.
    returns = (returns - returns.gather(1, valid.int().argmax(1, keepdim=True))) * valid
    baseline = (returns.sum(1, keepdim=True) - returns) / siblings.clamp(min=1)
    return (returns - baseline).where(valid & (siblings > 0), 0.0)


def clipped_loss(
    log_probs: Tensor, old_log_probs: Tensor, advantages: Tensor, mask: Tensor, epsilon: float
) -> tuple[Tensor, Tensor]:
    """PPO's clipped surrogate (Schulman et al., 2017), and which tokens were clipped.

    Tokens are summed and captions averaged. Dividing by a caption's length would favour short ones, and dividing by
    the batch's tokens would make the update depend on how the batch is spread over devices.
    """
    ratio = (log_probs - old_log_probs).where(mask, 0.0).exp()
    plain = -advantages[:, None] * ratio
    clipped = -advantages[:, None] * ratio.clamp(1 - epsilon, 1 + epsilon)
    return (torch.maximum(plain, clipped) * mask).sum(1).mean(), (clipped > plain) & mask


def adapted_beta(beta: Tensor, kl: Tensor, target: float) -> Tensor:
    """Raise the price of KL while it is above `target` and lower it while below, by 10% at most (Ziegler, 2019)."""
    return beta * (1 + 0.5 * (kl / target - 1).nan_to_num().clamp(-0.2, 0.2))
