"""Many token sequences in one pass of a language model, with each beginning that they share read once."""

from collections.abc import Iterator, Sequence
from typing import Any, NamedTuple

import torch
from torch import Tensor
from transformers import DynamicCache


class Pack(NamedTuple):
    """A tree of sequences. A node is a token together with all that precede it."""

    tokens: list[int]
    paths: list[list[int]]  # each sequence's nodes

    def layout(self) -> tuple[Tensor, Tensor]:
        """Each node's position in its sequences, and which nodes it sees: itself and its ancestors."""
        positions = torch.zeros(len(self.tokens), dtype=torch.long)
        sees = torch.zeros(len(self.tokens), len(self.tokens), dtype=torch.bool)
        for path in map(torch.tensor, self.paths):
            positions[path] = torch.arange(len(path))
            sees[path[:, None], path] = torch.ones(len(path), len(path), dtype=torch.bool).tril()
        return positions, sees


def packs(sequences: Sequence[Sequence[int]], size: int) -> Iterator[Pack]:
    """The sequences in their order. A pack is closed once it has `size` nodes."""
    nodes: dict[tuple[int, int], int] = {}
    paths: list[list[int]] = []
    for count, sequence in enumerate(sequences, start=1):
        path = [-1]
        for token in sequence:
            path.append(nodes.setdefault((path[-1], token), len(nodes)))
        paths.append(path[1:])
        if len(nodes) >= size or count == len(sequences):
            yield Pack([token for _, token in nodes], paths)
            nodes, paths = {}, []


def read_packed(
    decoder: Any, prefix: Tensor, sequences: Sequence[Sequence[int]], layers: Sequence[int], size: int
) -> Iterator[Tensor]:
    """For each sequence, its hidden states (layers, tokens, width) as if it alone followed the embedded `prefix`."""
    cache, device = DynamicCache(), prefix.device
    if len(prefix):
        decoder(inputs_embeds=prefix[None], cache=cache, use_cache=True)
    for pack in packs(sequences, size):
        positions, sees = pack.layout()
        sees = torch.cat([sees.new_ones(len(sees), len(prefix)), sees], dim=1).to(device)
        mask = torch.where(sees, 0.0, torch.finfo(prefix.dtype).min).to(prefix.dtype)
        states = decoder(
            input_ids=torch.tensor([pack.tokens], device=device),
            position_ids=(len(prefix) + positions[None]).to(device),
            attention_mask=mask[None, None],
            cache=cache,
            use_cache=True,
            output_hidden_states=True,
        ).hidden_states
        cache.crop(-len(pack.tokens))
        chosen = torch.cat([states[layer] for layer in layers])
        yield from (chosen[:, path] for path in pack.paths)
