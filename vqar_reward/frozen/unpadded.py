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
    wakes: Tensor  # for each position, the fewest tokens of a text for which it is computed
    resting: Tensor  # each later layer's keys and values for the other positions, (layers - 1, 2, positions, width)

    def awake(self, lengths: Sequence[int]) -> Tensor:
        """Which positions to compute, (texts, positions). It is on the CPU, so that no device is waited for."""
        return self.wakes <= torch.tensor(lengths)[:, None]

    def text_vectors(self, tower: Any, tokens: Tensor, lengths: Sequence[int]) -> Tensor:
        awake = self.awake(lengths)
        embedded = tower.embeddings(tokens)
        places = to_device(awake.flatten().nonzero()[:, 0], tokens.device)

        def among(resting: Tensor, computed: Tensor) -> Tensor:
            everywhere = resting.to(computed.dtype).repeat(len(tokens), 1).index_copy_(0, places, computed)
            return everywhere.view(embedded.shape)

        states = embedded.flatten(0, 1)[places]
        for depth, layer in enumerate(tower.encoder.layers):
            attention = layer.self_attn
            normed = siglip_layers.attention_input(layer, states)
            if depth == 0:
                text = siglip_layers.attention_input(layer, embedded)
                keys = attention.k_proj(text)
                values = attention.v_proj(text)
            else:
                keys, values = map(among, self.resting[depth - 1], (attention.k_proj(normed), attention.v_proj(normed)))
            queries = among(torch.zeros_like(embedded[0]), attention.q_proj(normed))
            states = siglip_layers.after_attention(
                layer, states, siglip_layers.attend(layer, queries, keys, values).flatten(0, 1)[places]
            )
        last = to_device(awake.sum(1).cumsum(0) - 1, tokens.device)  # The position that is read is always awake.
        return tower.head(tower.final_layer_norm(states[last]))


def digest() -> str:
    return hashlib.sha256(WEIGHTS.read_bytes()).hexdigest()


@torch.no_grad()
def adapt(tower: Any, device: torch.device) -> Unpadded:
    """Merge the packaged LoRA into `tower`, which is then good for `Unpadded.text_vectors` alone."""
    stored = load_file(WEIGHTS)
    for name, module in tower.named_modules():
        if f"{name}.lora_A.weight" in stored:
            module.weight += stored[f"{name}.lora_B.weight"].float() @ stored[f"{name}.lora_A.weight"].float()
    return Unpadded(stored["wakes"], stored["resting"].to(device))
