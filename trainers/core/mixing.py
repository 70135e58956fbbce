"""Several reward functions as one."""

from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch import Tensor

from vqar_reward.errors import InputError

RewardFunction = Callable[..., Sequence[float | None]]


class RewardMix:
    """The weighted sum of functions that are called as TRL calls them."""

    def __init__(self, functions: RewardFunction | Sequence[RewardFunction], weights: list[float] | None) -> None:
        self.functions = [functions] if callable(functions) else list(functions)
        self.weights = weights or [1.0] * len(self.functions)
        if len(self.weights) != len(self.functions):
            raise InputError(f"Got {len(self.weights)} reward weights for {len(self.functions)} rewards.")

    def __call__(self, completions: list[str], **columns: Any) -> Tensor:
        total = torch.zeros(len(completions))
        for function, weight in zip(self.functions, self.weights, strict=True):
            values = function(completions=completions, **columns)
            if len(values) != len(completions):
                raise InputError(f"The reward {function!r} gave {len(values)} values for {len(completions)} captions.")
            total += weight * torch.tensor([0.0 if value is None else float(value) for value in values])
        return total
