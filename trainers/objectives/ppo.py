"""PPO for captioners: several clipped steps on each batch of sampled captions."""

from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor, nn

from vqar_reward.errors import InputError
from vqar_trainers.core.config import option
from vqar_trainers.core.online import OnlineConfig, OnlineTrainer
from vqar_trainers.core.rollout import Rollout
from vqar_trainers.objectives.ppo_maths import adapted_beta, clipped_loss, leave_one_out_advantages, token_advantages


@dataclass
class PPOConfig(OnlineConfig):
    output_dir: str | None = option("runs/ppo", "Where the captioner, metrics and report are saved.")
    target_kl: float | None = option(None, "Adapt --beta to hold the KL near this many nats a caption.")
    epsilon: float = option(0.2, "How far a token's probability ratio may move before it is clipped.")
    credit_decay: float = option(0.75, "With a tally, the share of a token's credit that goes to the token before it.")

    def __post_init__(self) -> None:
        if not 0 <= self.credit_decay <= 1:
            raise InputError(f"--credit_decay must be from 0 to 1, got {self.credit_decay}.")
        if self.epsilon < 0:
            raise InputError(f"--epsilon must be at least 0, got {self.epsilon}.")
        if self.target_kl is not None and min(self.target_kl, self.beta) <= 0:
            raise InputError("--target_kl adapts --beta by multiplying it. Set both above 0.")
        super().__post_init__()


class PPOTrainer(OnlineTrainer):
    """Maximise `reward - beta * KL`, with a leave-one-out baseline in place of a value head.

    The reward is the weighted sum of functions that are called as TRL calls them: with `prompts`, `completions`,
    `completion_ids`, `trainer_state`, `log_metric`, `log_extra` and the dataset's columns. The photo is `image`, and
    its captions are `references`. A tally also tells which words earned it, and each token then has its own advantage.
    """

    uses_credits = True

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
        """What single words earned goes to their tokens, and the rest of a caption's return to all of them."""
        credits = torch.zeros_like(rollout.rewards)[:, None] if rollout.credits is None else rollout.credits
        returns = (rollout.rewards - credits.sum(1) - rollout.beta * rollout.kl).view(-1, self.args.num_generations)
        shared = leave_one_out_advantages(returns, returns.isfinite()).view(-1, 1)
        if rollout.credits is None:
            return shared
        mask = rollout.mask.view(*returns.shape, -1) & returns.isfinite()[..., None]
        return shared + token_advantages(credits.view_as(mask), mask, self.args.credit_decay).flatten(0, 1)
