"""A photo's captions as one sequence, in which a beginning that several share occurs once and padding not at all."""

from typing import NamedTuple

import torch
from torch import Tensor


class PrefixTree(NamedTuple):
    """A node is a token together with all that precede it. Photos with fewer nodes are filled up with unused ones."""

    tokens: Tensor  # (photos, nodes)
    positions: Tensor  # each node's position in its captions
    mask: Tensor  # (photos, nodes, nodes), true for a node itself and its ancestors
    nodes: Tensor  # (photos, captions, length), the node of each given token


def prefix_tree(tokens: Tensor, needed: Tensor) -> PrefixTree:
    """Both are (photos, captions, length). `needed` is true for a leading stretch, which the tokens in it determine."""
    _, captions, length = tokens.shape
    # A token makes a new node if no earlier caption of its photo is the same up to there. The others share that node.
    same_so_far = (tokens[:, :, None] == tokens[:, None]).cumprod(3)
    first_alike = same_so_far.argmax(2)
    is_first = first_alike == torch.arange(captions, device=tokens.device)[:, None]
    is_new = (needed & is_first).flatten(1)
    nodes = (is_new.cumsum(1) - 1).view_as(tokens).gather(1, first_alike)

    # Each node's source is the index of the token that made it, among all of its photo's tokens.
    most_nodes = int(is_new.sum(1).max())
    sources = is_new.argsort(dim=1, descending=True, stable=True)[:, :most_nodes]
    positions = sources % length

    # A node sees those that lie on its caption's path, and are no later than itself.
    paths = nodes.take_along_dim(sources[..., None] // length, 1)  # the nodes of the caption that each node is from
    on_path = paths.take_along_dim(positions[:, None], 2) == torch.arange(sources.shape[1], device=tokens.device)
    mask = on_path & (positions[:, None] <= positions[..., None])
    return PrefixTree(tokens.flatten(1).gather(1, sources), positions, mask, nodes)
