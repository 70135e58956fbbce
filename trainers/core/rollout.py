"""A batch of sampled and rewarded captions, which serves every PPO pass."""

from collections import defaultdict
from dataclasses import dataclass
from pathlib import Path

import torch
from safetensors.torch import load_file, save_file
from torch import Tensor

from vqar_reward.errors import InputError
from vqar_reward.runtime import to_device
from vqar_trainers.captioners import Samples
from vqar_trainers.core.batches import PhotoBatch

FORMAT_VERSION = 3  # Version 2 could also hold `credits`, which only said how `rewards` divided among the tokens.


@dataclass
class Rollout:
    readable: Tensor  # (photos,)
    tokens: Tensor  # (captions, length), in photo order
    mask: Tensor
    rewards: Tensor  # (captions,); not finite where a caption must be ignored
    reference_log_probs: Tensor
    beta: Tensor  # the price of KL for this rollout, which a checkpoint thereby keeps
    # Filled in by the first pass, which runs on the weights that sampled. Taking them from the sampler instead
    # would put its half-precision rounding into the ratio and the KL.
    old_log_probs: Tensor | None = None

    @classmethod
    def of(
        cls, batch: PhotoBatch, samples: Samples, rewards: Tensor, reference_log_probs: Tensor, beta: Tensor
    ) -> "Rollout":
        readable = to_device([error is None for error in batch.errors], rewards.device)
        rewards = rewards.view(len(readable), -1).where(readable[:, None], torch.nan).flatten()
        return cls(readable, samples.tokens, samples.mask, rewards, reference_log_probs, beta.clone())

    @property
    def kl(self) -> Tensor:
        """Each caption's estimate of the KL from the policy that sampled it to the starting model."""
        assert self.old_log_probs is not None
        return (self.old_log_probs - self.reference_log_probs).where(self.mask, 0.0).sum(1)

    @property
    def returns(self) -> Tensor:
        """Each caption's reward less the price of its KL, (photos, captions)."""
        return (self.rewards - self.beta * self.kl).view(len(self.readable), -1)


def save_rollouts(rollouts: list[Rollout], path: Path) -> None:
    tensors = {
        f"{index}.{name}": tensor.contiguous()
        for index, rollout in enumerate(rollouts)
        for name, tensor in vars(rollout).items()
        if tensor is not None
    }
    path.parent.mkdir(parents=True, exist_ok=True)
    save_file(tensors, path, metadata={"format_version": str(FORMAT_VERSION)})


def load_rollouts(path: Path, device: torch.device) -> list[Rollout]:
    if not path.is_file():
        if saved := sorted(path.parent.glob("rollout-*.safetensors")):
            raise InputError(
                f"{path.parent} holds {saved[0].name}, and these settings need {path.name}. Resume with the same "
                "number of processes, batch size, accumulation, --num_generations and --num_iterations."
            )
        raise InputError(
            f"{path} is missing, so this is not a PPO checkpoint. Start from it with --model_name_or_path."
        )
    parts: dict[int, dict[str, Tensor]] = defaultdict(dict)
    for key, tensor in load_file(path).items():
        index, name = key.split(".")
        if name != "credits":
            parts[int(index)][name] = tensor.to(device)
    return [Rollout(**parts[index]) for index in sorted(parts)]
