"""SigLIP's two towers for inference: the stock weights and results, with less work and less rounding."""

import math
from typing import Any

import torch
from torch import Tensor, nn
from torch.nn import functional as F

SMOLVLM = ("idefics3", "smolvlm")  # model types
# GELU's tanh approximation is x * sigmoid(slope * (x + cubic * x**3)).
_GELU_SLOPE = 2 * math.sqrt(2 / math.pi)
_GELU_CUBIC = 0.044715
_CACHED_ROWS = 64  # Activations that stay in a core's cache from one operation to the next.


def multiply_in(dtype: torch.dtype, *towers: Any) -> None:
    """Cast the layers' matrices, which are nearly all the work. Rounding the sums between them would cost accuracy."""
    for tower in towers:
        for module in tower.encoder.modules():
            if isinstance(module, nn.Linear):
                module.to(dtype)


def _patch_states(tower: Any, embedded: Tensor) -> Tensor:
    """Before the last normalisation."""
    states = embedded.contiguous()  # It comes transposed, and every sum would stay so.
    for layer in tower.encoder.layers:
        states = _apply(layer, states)
    return states


def photo_vectors(tower: Any, pixels: Tensor) -> Tensor:
    states = _patch_states(tower, tower.embeddings(pixels))
    # The head's attention puts positions first, and multiplies them one by one unless they are stored that way.
    return tower.head(tower.post_layernorm(states.transpose(0, 1)).transpose(0, 1))


def smolvlm_states(model: Any, pixels: Tensor) -> Tensor:
    """What SmolVLM's language model reads of whole photos. Its vision tower is a SigLIP's."""
    tower = model.vision_model
    patch_grid = [side // tower.patch_size for side in pixels.shape[2:]]
    patch_mask = pixels.new_ones(len(pixels), *patch_grid, dtype=torch.bool)
    embedded = tower.embeddings(pixels, patch_mask).to(tower.post_layernorm.weight.dtype)
    return model.connector(tower.post_layernorm(_patch_states(tower, embedded)))


def text_vectors(tower: Any, tokens: Tensor) -> Tensor:
    *layers, last = tower.encoder.layers
    states = tower.embeddings(tokens)
    for layer in layers:
        states = _apply(layer, states)
    last_position = _apply(last, states, start=-1)[:, 0]  # Only this position is read.
    return tower.head(tower.final_layer_norm(last_position))


def attention_input(layer: Any, states: Tensor) -> Tensor:
    return layer.layer_norm1(states).to(layer.mlp.fc1.weight.dtype)


def attend(layer: Any, queries: Tensor, keys: Tensor, values: Tensor) -> Tensor:
    def by_head(projected: Tensor) -> Tensor:
        return projected.unflatten(2, (layer.self_attn.num_heads, -1)).transpose(1, 2)

    attended = F.scaled_dot_product_attention(by_head(queries), by_head(keys), by_head(values))
    return attended.transpose(1, 2).flatten(2)


def after_attention(layer: Any, states: Tensor, attended: Tensor) -> Tensor:
    mlp = layer.mlp
    states = states + layer.self_attn.out_proj(attended)
    normed = layer.layer_norm2(states).to(attended.dtype)
    return states + mlp.fc2(_activate(mlp, mlp.fc1(normed)))


def _apply(layer: Any, states: Tensor, start: int = 0) -> Tensor:
    """The layer's output for the positions from `start` on."""
    attention = layer.self_attn
    normed = attention_input(layer, states)
    queries = attention.q_proj(normed[:, start:])
    keys = attention.k_proj(normed)
    values = attention.v_proj(normed)
    return after_attention(layer, states[:, start:], attend(layer, queries, keys, values))


def _activate(mlp: Any, values: Tensor) -> Tensor:
    is_plain = values.is_cpu and values.dtype == torch.float32 and not values.requires_grad
    if mlp.config.hidden_act != "gelu_pytorch_tanh" or not is_plain:
        return mlp.activation_fn(values)
    # The same function by 1 + tanh(z) = 2 sigmoid(2z). torch's tanh is slow on some CPUs: a tenth of the pass.
    slope = values.new_tensor(_GELU_SLOPE)
    for block in values.view(-1, values.shape[-1]).split(_CACHED_ROWS):
        gate = torch.addcmul(slope, block, block, value=_GELU_CUBIC * _GELU_SLOPE).mul_(block).sigmoid_()
        block.mul_(gate)
    return values
