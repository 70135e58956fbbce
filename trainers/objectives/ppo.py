"""PPO for captioners. A step reads from top to bottom: sample, reward, advantage, loss."""

from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor, nn

from vqar_reward.errors import InputError
from vqar_trainers.core.batches import PhotoBatch
from vqar_trainers.core.online_trainer import OnlineConfig, OnlineTrainer
from vqar_trainers.core.rollout import Rollout
from vqar_trainers.core.trainer_config import option


@dataclass
class PPOConfig(OnlineConfig):
    output_dir: str | None = option("runs/ppo", "Where the captioner, metrics and report are saved.")
    target_kl: float | None = option(None, "Adapt --beta to hold the KL near this many nats a caption.")
    epsilon: float = option(0.2, "How far a token's probability ratio may move before it is clipped.")

    def __post_init__(self) -> None:
        if self.epsilon < 0:
            raise InputError(f"--epsilon must be at least 0, got {self.epsilon}.")
        if self.target_kl is not None and min(self.target_kl, self.beta) <= 0:
            raise InputError("--target_kl adapts --beta by multiplying it. Set both above 0.")
        super().__post_init__()


class PPOTrainer(OnlineTrainer):
    """Maximise `reward - beta * KL`, with a leave-one-out baseline in place of a value head.

    For each batch, `roll_out` runs once and `compute_loss` once in each of `num_iterations` optimiser steps. `Trainer`
    takes the gradient and the step.

    The reward is the weighted sum of functions that are called as TRL calls them: with `prompts`, `completions`,
    `completion_ids`, `trainer_state`, `log_metric`, `log_extra` and the dataset's columns. The photo is `image`, and
    its captions are `references`.
    """

    def roll_out(self, batch: PhotoBatch, generator: torch.Generator, beta: Tensor) -> Rollout:
        # 1. Sample several captions for each photo, and ask how likely the starting model finds them.
        samples = self.sample(batch, generator)
        reference_log_probs = self.reference_log_probs(batch, samples)

        # 2. Reward each caption. In the recipes that is the strict reward's grade: see `Run.rewards`.
        rewards = self.rewards(batch, samples)
        return Rollout.of(batch, samples, rewards, reference_log_probs, beta)

    def compute_loss(self, model: nn.Module, inputs: dict[str, Any], *_: Any, **__: Any) -> Tensor:
        rollout: Rollout = inputs["rollout"]
        log_probs, entropy = self.log_probs(inputs["photos"], rollout)  # The first pass keeps them as `old_log_probs`.

        # 3. A caption's advantage is how far its return, reward - beta * KL, lies above those of its photo's others.
        advantages = leave_one_out_advantages(rollout.returns, rollout.returns.isfinite()).flatten()

        # 4. The loss makes a caption with an advantage likelier, but not much likelier than it was when it was drawn.
        assert rollout.old_log_probs is not None
        loss, is_clipped = clipped_loss(log_probs, rollout.old_log_probs, advantages, rollout.mask, self.args.epsilon)

        self.record_rollout(rollout, entropy=entropy, clip_fraction=is_clipped)
        if self.args.target_kl:
            self.record(beta=rollout.beta[None])
        return loss

    def next_beta(self) -> Tensor:
        if self.args.target_kl is None or not self.rollouts:
            return super().next_beta()
        kl = torch.cat([rollout.kl.where(rollout.rewards.isfinite(), torch.nan) for rollout in self.rollouts])
        return adapted_beta(self.rollouts[0].beta, self.accelerator.gather(kl).nanmean(), self.args.target_kl)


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
