"""A batch of sampled and rewarded captions, which serves every PPO pass."""

from collections import defaultdict
from collections.abc import Iterator, Sized
from dataclasses import dataclass
from pathlib import Path

import numpy as np
import torch
from safetensors.torch import load_file, save_file
from torch import Tensor
from torch.utils.data import Sampler

from vqar_reward.errors import InputError

FORMAT_VERSION = 3  # The second could also hold `credits`, which only said how `rewards` divided among the tokens.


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

    @property
    def kl(self) -> Tensor:
        """Each caption's estimate of the KL from the policy that sampled it to the starting model."""
        assert self.old_log_probs is not None
        return (self.old_log_probs - self.reference_log_probs).where(self.mask, 0.0).sum(1)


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
    if not path.is_file() and (saved := sorted(path.parent.glob("rollout-*.safetensors"))):
        raise InputError(
            f"{path.parent} holds {saved[0].name}, and these settings need {path.name}. Resume with the same "
            "number of processes, batch size, accumulation, --num_generations and --num_iterations."
        )
    if not path.is_file():
        raise InputError(
            f"{path} is missing, so this is not a PPO checkpoint. Start from it with --model_name_or_path."
        )
    parts: dict[int, dict[str, Tensor]] = defaultdict(dict)
    for key, tensor in load_file(path).items():
        index, name = key.split(".")
        if name != "credits":
            parts[int(index)][name] = tensor.to(device)
    return [Rollout(**parts[index]) for index in sorted(parts)]


class RolloutSampler(Sampler[int]):
    """Shuffled photos in windows of one optimiser step, each window repeated for every pass.

    The order depends on the seed and the epoch alone. The last window is filled from the start, so that every
    process always has a whole batch.
    """

    def __init__(self, photos: Sized, window: int, passes: int, seed: int) -> None:
        self._photos, self._window, self._passes, self._seed = len(photos), window, passes, seed
        self._windows = -(-self._photos // window)
        self.epoch = 0

    def set_epoch(self, epoch: int) -> None:
        self.epoch = epoch

    def __len__(self) -> int:
        return self._windows * self._window * self._passes

    def __iter__(self) -> Iterator[int]:
        order = np.random.default_rng([self._seed, self.epoch]).permutation(self._photos)
        windows = np.resize(order, (self._windows, self._window))
        return iter(windows.repeat(self._passes, axis=0).ravel().tolist())
