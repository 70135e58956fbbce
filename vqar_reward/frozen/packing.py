"""Many token sequences in one pass of a language model, with each beginning that they share read once."""

from collections.abc import Iterator, Sequence
from typing import Any, NamedTuple

import torch
from torch import Tensor
from torch.nn import functional as F
from transformers import DynamicCache

from vqar_reward.runtime import to_device


class Pack(NamedTuple):
    """A tree of sequences. A node is a token together with all that precede it."""

    tokens: list[int]
    paths: list[list[int]]  # each sequence's nodes

    def layout(self, size: int) -> tuple[Tensor, Tensor, Tensor]:
        """Each node's token, its position in its sequences, and which nodes it sees: itself and its ancestors.

        Unused nodes fill it up to `size`.
        """
        tokens = F.pad(torch.tensor(self.tokens), (0, size - len(self.tokens)))
        positions = torch.zeros(size, dtype=torch.long)
        mask = torch.eye(size, dtype=torch.bool)
        for path in map(torch.tensor, self.paths):
            positions[path] = torch.arange(len(path))
            mask[path[:, None], path] = torch.ones(len(path), len(path), dtype=torch.bool).tril()
        return tokens, positions, mask


def packs(sequences: Sequence[Sequence[int]], size: int) -> Iterator[Pack]:
    """The sequences in their order. A pack is closed once it has `size` nodes."""
    nodes: dict[tuple[int, int], int] = {}  # each node's number, by its parent and its token
    paths: list[list[int]] = []
    for count, sequence in enumerate(sequences, start=1):
        path = []
        node = -1  # the root
        for token in sequence:
            node = nodes.setdefault((node, token), len(nodes))
            path.append(node)
        paths.append(path)
        if len(nodes) >= size or count == len(sequences):
            yield Pack([token for _, token in nodes], paths)
            nodes = {}
            paths = []


def read_packed(
    decoder: Any, prefixes: Tensor, sequences: Sequence[Sequence[Sequence[int]]], size: int
) -> tuple[Tensor, list[list[int]]]:
    """Last hidden states, as if each sequence alone followed its embedded prefix; and each sequence's rows of them.

    `sequences` has several for each of `prefixes`, (prefixes, tokens, width). A pass reads the next pack of each.
    """
    packs_of = [list(packs(group, size)) for group in sequences]
    rows_of: list[list[list[int]]] = [[] for _ in sequences]
    active = list(range(len(prefixes)))  # the prefixes that have packs left, and so a row in the cache
    cache = DynamicCache()
    tables: list[Tensor] = []
    for pass_index in range(max(map(len, packs_of))):
        kept = [slot for slot, prefix in enumerate(active) if pass_index < len(packs_of[prefix])]
        if len(kept) < len(active):
            cache.batch_select_indices(to_device(kept, prefixes.device))
            active = [active[slot] for slot in kept]
        # The first pass takes the prefixes along, which saves one. Later ones find them in the cache.
        unread = prefixes if pass_index == 0 else prefixes[: len(active), :0]
        current = [packs_of[prefix][pass_index] for prefix in active]
        states = _read_pass(decoder, cache, unread, prefixes.shape[1], current)

        first_row = sum(map(len, tables))
        for slot, (prefix, pack) in enumerate(zip(active, current, strict=True)):
            start = first_row + slot * states.shape[1]
            rows_of[prefix] += [[start + node for node in path] for path in pack.paths]
        tables.append(states.flatten(0, 1))
    return torch.cat(tables), [rows for group in rows_of for rows in group]


def _read_pass(decoder: Any, cache: DynamicCache, unread: Tensor, prefix_length: int, current: list[Pack]) -> Tensor:
    """The states of each pack's nodes, (packs, nodes, width). The cache then holds the prefixes and nothing else."""
    size = max(len(pack.tokens) for pack in current)
    layouts = [pack.layout(size) for pack in current]
    tokens, positions, node_mask = map(torch.stack, zip(*layouts, strict=True))
    count, unread_length, _ = unread.shape

    # A prefix is causal, and each node sees all of its prefix.
    prefix_mask = torch.ones(count, unread_length, prefix_length + size, dtype=torch.bool).tril()
    mask = torch.cat([prefix_mask, F.pad(node_mask, (prefix_length, 0), value=True)], dim=1)
    positions = torch.cat([torch.arange(unread_length).expand(count, -1), prefix_length + positions], dim=1)
    embedded = decoder.get_input_embeddings()(to_device(tokens, unread.device))
    output = decoder(
        inputs_embeds=torch.cat([unread, embedded], dim=1),
        position_ids=to_device(positions, unread.device),
        attention_mask=to_device(mask, unread.device)[:, None].to(unread.dtype).log(),  # 0 or minus infinity
        cache=cache,
        use_cache=True,
    )
    cache.crop(-size)
    return output.last_hidden_state[:, unread_length:]
