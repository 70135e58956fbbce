"""Many token sequences in one pass of a language model, with each beginning that they share read once."""

from collections.abc import Iterator, Sequence
from typing import Any, NamedTuple

import torch
from torch import Tensor
from torch.nn import functional as F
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


def read_packed(decoder: Any, prefix: Tensor, sequences: Sequence[Sequence[int]], size: int) -> Iterator[Tensor]:
    """For each sequence, its last hidden states (tokens, width) as if it alone followed the embedded `prefix`."""
    cache, device, unread = DynamicCache(), prefix.device, prefix
    for pack in packs(sequences, size):
        # The first pack takes the prefix along, which saves a pass. Later ones find it in the cache.
        positions, sees = pack.layout()
        before = torch.ones(len(unread), len(prefix) + len(sees), dtype=torch.bool).tril()
        sees = torch.cat([before, F.pad(sees, (len(prefix), 0), value=True)])
        positions = torch.cat([torch.arange(len(unread)), len(prefix) + positions])
        embedded = decoder.get_input_embeddings()(torch.tensor(pack.tokens, device=device))
        states = decoder(
            inputs_embeds=torch.cat([unread, embedded])[None],
            position_ids=positions[None].to(device),
            attention_mask=sees[None, None].to(device, prefix.dtype).log(),
            cache=cache,
            use_cache=True,
        ).last_hidden_state[0, len(unread) :]
        cache.crop(-len(pack.tokens))
        unread = prefix[:0]
        yield from states[[node for path in pack.paths for node in path]].split(list(map(len, pack.paths)))
