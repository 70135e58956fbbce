"""PPO for captioners: several clipped steps on each batch of sampled captions."""

from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor, nn

from vqar_reward.errors import InputError
from vqar_trainers.core.config import option
from vqar_trainers.core.online import OnlineConfig, OnlineTrainer
from vqar_trainers.core.rollout import Rollout
from vqar_trainers.objectives.ppo_maths import adapted_beta, clipped_loss, leave_one_out_advantages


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

    The reward is the weighted sum of functions that are called as TRL calls them: with `prompts`, `completions`,
    `completion_ids`, `trainer_state`, `log_metric`, `log_extra` and the dataset's columns. The photo is `image`, and
    its captions are `references`.
    """

    def next_beta(self) -> Tensor:
        if self.args.target_kl is None or not self.rollouts:
            return super().next_beta()
        kl = torch.cat([rollout.kl.where(rollout.rewards.isfinite(), torch.nan) for rollout in self.rollouts])
        return adapted_beta(self.rollouts[0].beta, self.accelerator.gather(kl).nanmean(), self.args.target_kl)

    def compute_loss(self, model: nn.Module, inputs: dict[str, Any], *_: Any, **__: Any) -> Tensor:
        args, rollout = self.args, inputs["rollout"]
        log_probs, entropy = self.log_probs(inputs["photos"], rollout)
        advantages = self._advantages(rollout)
        loss, clipped = clipped_loss(log_probs, rollout.old_log_probs, advantages, rollout.mask, args.epsilon)

        self.record_rollout(rollout, entropy=entropy, clip_fraction=clipped)
        if args.target_kl:
            self.record(beta=rollout.beta[None])
        return loss

    def _advantages(self, rollout: Rollout) -> Tensor:
        """One for each caption, which all of its tokens share."""
        returns = (rollout.rewards - rollout.beta * rollout.kl).view(-1, self.args.num_generations)
        return leave_one_out_advantages(returns, returns.isfinite()).flatten()
