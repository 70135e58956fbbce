"""Sampling from a Llama decoder, with each photo's captions as the branches of one sequence.

The stock cache holds the photo and the prompt once for each caption, and copies all of it at every token. Here they
are held once, new keys and values are written in place, and a mask keeps each caption to its own.
"""

from typing import Any

import torch
from torch import Tensor
from torch.nn import functional as F
from transformers import Cache
from transformers.models.llama.modeling_llama import apply_rotary_pos_emb

_SHARED = -1  # the owner of the photo's and the prompt's positions


class Branches:
    """`cache` is the decoder's, after it has read each photo and the prompt."""

    def __init__(self, decoder: Any, cache: Cache, copies: int) -> None:
        self._decoder = decoder
        # (keys or values, photos, heads, positions, width) for each layer
        self._memory = [torch.stack([layer.keys, layer.values]) for layer in cache.layers]
        _, photos, _, length, _ = self._memory[0].shape
        device = self._memory[0].device
        self._captions = torch.arange(copies, device=device).expand(photos, -1)  # those that are still being written
        self._owners = torch.full((photos, length), _SHARED, device=device)  # the caption that wrote each position
        self._position = length

    def step(self, tokens: Tensor) -> Tensor:
        """The last hidden state, (captions, 1, width), after one more token of each caption."""
        decoder = self._decoder
        photos, copies = self._captions.shape
        self._owners = torch.cat([self._owners, self._captions], dim=1)
        if self._owners.shape[1] > self._memory[0].shape[3]:  # It about doubles, so that it is seldom copied.
            self._memory = [F.pad(memory, (0, 0, 0, self._owners.shape[1])) for memory in self._memory]
        is_visible = (self._owners[:, None] == self._captions[..., None]) | (self._owners[:, None] == _SHARED)
        groups = decoder.layers[0].self_attn.num_key_value_groups
        mask = is_visible.repeat(1, groups, 1)[:, None].to(self._memory[0].dtype).log()

        states = decoder.embed_tokens(tokens.view(photos, copies))
        rotary = decoder.rotary_emb(states, torch.full((1, 1), self._position, device=states.device))
        self._position += 1
        for layer, memory in zip(decoder.layers, self._memory, strict=True):
            states = states + _attend(layer.self_attn, layer.input_layernorm(states), rotary, memory, mask)
            states = states + layer.mlp(layer.post_attention_layernorm(states))
        return decoder.norm(states).view(photos * copies, 1, -1)

    def keep(self, rows: Tensor, photos: Tensor) -> None:
        """Go on with only these captions, of these photos."""
        if len(photos) < len(self._owners):
            self._memory = [memory[:, photos] for memory in self._memory]
            self._owners = self._owners[photos]
        self._captions = self._captions.flatten()[rows].view(len(photos), -1)


def _attend(attention: Any, states: Tensor, rotary: tuple[Tensor, Tensor], memory: Tensor, mask: Tensor) -> Tensor:
    photos, copies, _ = states.shape

    def by_head(projection: Any) -> Tensor:
        return projection(states).view(photos, copies, -1, attention.head_dim).transpose(1, 2)

    query, key, value = by_head(attention.q_proj), by_head(attention.k_proj), by_head(attention.v_proj)
    query, key = apply_rotary_pos_emb(query, key, *rotary)
    keys, values = memory[:, :, :, : mask.shape[-1]]
    keys[:, :, -copies:] = key
    values[:, :, -copies:] = value
    # The heads that share their keys pass as further queries, so that the keys are not repeated.
    grouped = query.reshape(photos, keys.shape[1], -1, attention.head_dim).to(keys.dtype)
    attended = F.scaled_dot_product_attention(grouped, keys, values, mask, scale=attention.scaling)
    return attention.o_proj(attended.reshape(query.shape).transpose(1, 2).flatten(2))
