"""Several reward functions as one."""

import asyncio
import inspect
from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch import Tensor, nn

from vqar_reward.data.pixels import PhotoNeeds, combined
from vqar_reward.errors import InputError

RewardFunction = Callable[..., Any]  # It gives a number or None for each caption, and may be async.


class RewardMix:
    """The weighted sum of functions that are called as TRL calls them.

    As in TRL, a function that gives None for a caption is left out of its sum, and with no other the sum is NaN.
    """

    def __init__(self, functions: RewardFunction | Sequence[RewardFunction], weights: list[float] | None) -> None:
        self.functions = [functions] if callable(functions) else list(functions)
        self.weights = weights or [1.0] * len(self.functions)
        if any(isinstance(function, nn.Module) or not callable(function) for function in self.functions):
            raise InputError("A reward must be a function, not a model or its name. Pass `reward.as_trl_reward()`.")
        if len(self.weights) != len(self.functions):
            raise InputError(f"Got {len(self.weights)} reward weights for {len(self.functions)} rewards.")

    @property
    def photo_needs(self) -> PhotoNeeds:
        """A function that does not say how much of a photo it needs gets all of it."""
        return combined([getattr(function, "photo_needs", PhotoNeeds()) for function in self.functions])

    def __call__(self, completions: list[str], **columns: Any) -> Tensor:
        """Each caption's reward."""
        total = torch.zeros(len(completions))
        scored = torch.zeros(len(completions), dtype=torch.bool)
        for function, weight in zip(self.functions, self.weights, strict=True):
            values = _values(function, completions, columns)
            total += weight * torch.tensor([0.0 if value is None else float(value) for value in values])
            scored |= torch.tensor([value is not None for value in values])
        return total.where(scored, torch.nan)


def _values(function: RewardFunction, completions: list[str], columns: dict[str, Any]) -> list[Any]:
    values = function(completions=completions, **columns)
    values = asyncio.run(values) if inspect.iscoroutine(values) else values
    if len(values) != len(completions):
        raise InputError(f"The reward {function!r} gave {len(values)} values for {len(completions)} captions.")
    return values
