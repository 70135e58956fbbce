"""Best-of-N distillation: write several captions for each photo, and tune on the one with the highest reward."""

from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor, nn

from vqar_trainers.captioners import Samples
from vqar_trainers.core.batches import PhotoBatch
from vqar_trainers.core.online_trainer import OnlineConfig, OnlineTrainer
from vqar_trainers.core.rollout import Rollout
from vqar_trainers.core.trainer import through_forward
from vqar_trainers.core.trainer_config import option


@dataclass
class BestOfNConfig(OnlineConfig):
    output_dir: str | None = option("runs/best-of-n", "Where the captioner, metrics and report are saved.")
    num_generations: int = option(8, "Captions written for each photo, of which the best is learned.")
    num_iterations: int = option(1, "Optimiser steps taken on each batch of winners.")
    beam_search: bool = option(True, "Rank the starting model's beams. Without it, the policy's own samples.")


class BestOfNTrainer(OnlineTrainer):
    """The winner has the highest `reward - beta * KL`, and is learned token for token as the captioner wrote it."""

    def roll_out(self, batch: PhotoBatch, generator: torch.Generator, beta: Tensor) -> Rollout:
        samples = self._beams(batch) if self.args.beam_search else self.sample(batch, generator)
        reference_log_probs = self.reference_log_probs(batch, samples)
        return Rollout.of(batch, samples, self.rewards(batch, samples), reference_log_probs, beta)

    def _beams(self, batch: PhotoBatch) -> Samples:
        """The starting model's. Beams favour common captions, so a policy that learned its own would soon have one."""

        def search() -> Samples:
            with self.starting_model() as start:
                return start.search(batch.photos, self.args.num_generations, self.args.max_completion_length)

        return through_forward(self, search)

    def compute_loss(self, model: nn.Module, inputs: dict[str, Any], *_: Any, **__: Any) -> Tensor:
        rollout = inputs["rollout"]
        log_probs, entropy = self.log_probs(inputs["photos"], rollout)
        self.record_rollout(rollout, entropy=entropy)
        return winners_loss(log_probs, rollout.mask, rollout.returns)


def winners_loss(log_probs: Tensor, mask: Tensor, returns: Tensor) -> Tensor:
    """The mean over photos of the best caption's negative log-likelihood. `returns` is (photos, captions)."""
    best, winners = returns.where(returns.isfinite(), -torch.inf).max(1, keepdim=True)
    likelihoods = log_probs.where(mask, 0.0).sum(1).view_as(returns).gather(1, winners)
    return -likelihoods.where(best.isfinite(), 0.0).mean()
