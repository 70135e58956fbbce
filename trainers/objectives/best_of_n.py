"""Best-of-N distillation: write several captions for each photo, and tune on the one with the highest reward."""

from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor, nn

from vqar_reward.data.images import Photo
from vqar_trainers.captioners import Samples
from vqar_trainers.core.config import option
from vqar_trainers.core.online import OnlineConfig, OnlineTrainer


@dataclass
class BestOfNConfig(OnlineConfig):
    output_dir: str | None = option("runs/best-of-n", "Where the captioner, metrics and report are saved.")
    num_generations: int = option(8, "Captions written for each photo, of which the best is learned.")
    num_iterations: int = option(1, "Optimiser steps taken on each batch of winners.")
    beam_search: bool = option(True, "Rank the starting model's beams. Without it, the policy's own samples.")


class BestOfNTrainer(OnlineTrainer):
    """The winner has the highest `reward - beta * KL`, and is learned token for token as the captioner wrote it."""

    def candidates(self, photos: list[Photo], generator: torch.Generator) -> Samples:
        if not self.args.beam_search:
            return super().candidates(photos, generator)
        # Beams favour common captions. A policy that learned from its own would soon give every photo the same one.
        with self.starting_model() as start:
            return start.search(photos, self.args.num_generations, self.args.max_completion_length)

    def compute_loss(self, model: nn.Module, inputs: dict[str, Any], *_: Any, **__: Any) -> Tensor:
        rollout = inputs["rollout"]
        log_probs, entropy = self.log_probs(inputs["photos"], rollout)
        self.record_rollout(rollout, entropy=entropy)
        return winners_loss(
            log_probs, rollout.mask, (rollout.rewards - rollout.beta * rollout.kl).view(len(inputs["photos"]), -1)
        )


def winners_loss(log_probs: Tensor, mask: Tensor, returns: Tensor) -> Tensor:
    """The mean over photos of the best caption's negative log-likelihood. `returns` is (photos, captions)."""
    best, winners = returns.where(returns.isfinite(), -torch.inf).max(1, keepdim=True)
    likelihoods = log_probs.where(mask, 0.0).sum(1).view_as(returns).gather(1, winners)
    return -likelihoods.where(best.isfinite(), 0.0).mean()
