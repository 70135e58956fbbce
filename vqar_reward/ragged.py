"""Groups of unequal size, such as each claim's words, as single operations on a device.

A group is a list of rows of a tensor. The host works those out, so nothing here makes it wait for the device.
"""

from collections.abc import Iterable, Sequence
from itertools import accumulate, pairwise
from typing import Literal

import torch
from torch import Tensor
from torch.nn import functional as F

from vqar_reward.runtime import to_device

Groups = Sequence[Sequence[int]]


def consecutive(sizes: Iterable[int]) -> list[range]:
    """Groups of these sizes, one after another."""
    return [range(start, end) for start, end in pairwise(accumulate(sizes, initial=0))]


def as_table(groups: Groups, fill: int, device: torch.device) -> Tensor:
    """The numbers themselves, (groups, longest), with at least one column."""
    width = max([1, *map(len, groups)])
    rows = [list(group) + [fill] * (width - len(group)) for group in groups]
    return to_device(torch.tensor(rows, dtype=torch.long).view(-1, width), device)


def padded(values: Tensor, groups: Groups, fill: float) -> Tensor:
    """Each group's rows of `values`, (groups, longest, ...)."""
    filler = values.new_full((1, *values.shape[1:]), fill)
    rows = as_table(groups, len(values), values.device)  # A short group is padded with the filler's row number.
    return torch.cat([values, filler])[rows]


def pooled(values: Tensor, groups: Groups, mode: Literal["sum", "mean"]) -> Tensor:
    """The sum or the mean of each group's rows of the matrix `values`. An empty group gets zeros."""
    rows = [row for group in groups for row in group]
    if not rows:
        return values.new_zeros(len(groups), values.shape[1])
    starts = [group.start for group in consecutive(map(len, groups))]
    return F.embedding_bag(to_device(rows, values.device), values, to_device(starts, values.device), mode=mode)
