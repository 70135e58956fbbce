"""SigLIP 2's text tower without the work that it spends on padding.

The tower's first layer copies each token to one or two positions of its own, and the later layers read the text from
there. Any other position holds much the same whatever the text says, so stored keys and values can stand in for it.
A LoRA makes up for most of the difference. `benchmarks/unpadded.py` fits all of this to the packaged rewards' backbone.
"""

import hashlib
from collections.abc import Sequence
from pathlib import Path
from typing import Any, NamedTuple

import torch
from safetensors.torch import load_file
from torch import Tensor

from vqar_reward.frozen import siglip_layers
from vqar_reward.runtime import to_device

BACKBONE = "google/siglip2-base-patch16-224"
WEIGHTS = Path(__file__).parents[1] / "pretrained" / "unpadded" / "text_tower.safetensors"


class Unpadded(NamedTuple):
    min_lengths: Tensor  # for each position, the fewest tokens of a text for which it is computed
    # Each later layer's keys and values for the positions that are skipped, (layers - 1, 2, positions, width).
    stand_ins: Tensor

    def is_computed(self, lengths: Sequence[int]) -> Tensor:
        """Which positions to compute, (texts, positions). It is on the CPU, so that no device is waited for."""
        return self.min_lengths <= torch.tensor(lengths)[:, None]

    def text_vectors(self, tower: Any, tokens: Tensor, lengths: Sequence[int]) -> Tensor:
        is_computed = self.is_computed(lengths)
        embedded = tower.embeddings(tokens)
        computed_rows = to_device(is_computed.flatten().nonzero()[:, 0], tokens.device)

        def filled_in(computed: Tensor, stand_in: Tensor) -> Tensor:
            """(texts, positions, width), with `stand_in` at the positions that are skipped."""
            all_rows = stand_in.to(computed.dtype).repeat(len(tokens), 1)
            return all_rows.index_copy_(0, computed_rows, computed).view(embedded.shape)

        states = embedded.flatten(0, 1)[computed_rows]
        for depth, layer in enumerate(tower.encoder.layers):
            attention = layer.self_attn
            normed = siglip_layers.attention_input(layer, states)
            if depth == 0:  # The first layer reads every token.
                whole_text = siglip_layers.attention_input(layer, embedded)
                keys = attention.k_proj(whole_text)
                values = attention.v_proj(whole_text)
            else:
                stand_in_keys, stand_in_values = self.stand_ins[depth - 1]
                keys = filled_in(attention.k_proj(normed), stand_in_keys)
                values = filled_in(attention.v_proj(normed), stand_in_values)
            queries = filled_in(attention.q_proj(normed), torch.zeros_like(embedded[0]))
            attended = siglip_layers.attend(layer, queries, keys, values).flatten(0, 1)[computed_rows]
            states = siglip_layers.after_attention(layer, states, attended)
        # The last position is the one that is read, and it is always computed.
        last_rows = to_device(is_computed.sum(1).cumsum(0) - 1, tokens.device)
        return tower.head(tower.final_layer_norm(states[last_rows]))


def digest() -> str:
    return hashlib.sha256(WEIGHTS.read_bytes()).hexdigest()


@torch.no_grad()
def adapt(tower: Any, device: torch.device) -> Unpadded:
    """Merge the packaged LoRA into `tower`, which is then good for `Unpadded.text_vectors` alone."""
    stored = load_file(WEIGHTS)
    for name, module in tower.named_modules():
        if f"{name}.lora_A.weight" in stored:
            module.weight += stored[f"{name}.lora_B.weight"].float() @ stored[f"{name}.lora_A.weight"].float()
    return Unpadded(min_lengths=stored["wakes"], stand_ins=stored["resting"].to(device))
