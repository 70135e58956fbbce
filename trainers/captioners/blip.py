"""BLIP: a BERT decoder that cross-attends to a ViT."""

from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor, nn
from torch.nn import functional as F
from transformers import Cache

from vqar_reward.data.images import Photo
from vqar_trainers.captioners.encoded import EncodedCaptioner
from vqar_trainers.captioners.prefix_tree import prefix_tree


class Blip(EncodedCaptioner):
    """`prompt` is a prefix such as "a picture of", and is not part of the caption."""

    model_types = ("blip",)
    lora_targets = r"text_decoder\..*\.(query|key|value)"
    vision_parts = ("vision_model",)
    head_parts = ("text_decoder.cls",)

    def __init__(self, *args: Any, **kwargs: Any) -> None:
        super().__init__(*args, **kwargs)
        for layer in self.stock.text_decoder.bert.encoder.layer:
            share_photos(layer.crossattention)

    def _opening(self) -> list[int]:
        return [self.stock.config.text_config.bos_token_id, *self._prefix_tokens]  # As in `generate`: BOS, not [CLS].

    def _encode(self, pixels: Tensor) -> Tensor:
        return self.stock.vision_model(pixel_values=pixels).last_hidden_state

    def _start(self, states: Tensor, tokens: Tensor, use_cache: bool) -> tuple[Tensor, Cache | None]:
        prompt = self._prompts(len(tokens))
        output = self._decode(states, torch.cat([prompt, tokens], dim=1), use_cache=use_cache)
        return output.last_hidden_state[:, prompt.shape[1] - 1 :], output.cache

    def _step(self, states: Tensor, tokens: Tensor, cache: Cache) -> Tensor:
        return self._decode(states, tokens, cache=cache, use_cache=True).last_hidden_state

    def _decode(self, states: Tensor, tokens: Tensor, **options: Any) -> Any:
        """Without `is_decoder`, BERT would attend both ways."""
        return self.stock.text_decoder.bert(tokens, encoder_hidden_states=states, is_decoder=True, **options)

    @property
    def _head(self) -> nn.Module:
        return self.stock.text_decoder.cls

    def _beams(self, photos: Sequence[Photo], count: int, **options: Any) -> Tensor:
        """The decoder's own `generate`, which can start from the cached states."""
        prompt = self._prompts(len(photos))
        ends = {"eos_token_id": self.stop_tokens[0], "pad_token_id": self.stock.config.text_config.pad_token_id}
        options |= {"num_beams": count, "num_return_sequences": count, "do_sample": False, **ends}
        written = self.stock.text_decoder.generate(prompt, encoder_hidden_states=self.encode(photos), **options)
        return written[:, prompt.shape[1] :]

    def _keep(self, cache: Cache, rows: Tensor, photos: Tensor) -> None:
        cache.self_attention_cache.batch_select_indices(rows)
        cache.cross_attention_cache.batch_select_indices(photos)

    def _teacher_force(self, states: Tensor, tokens: Tensor) -> tuple[Tensor, Tensor]:
        prompt = self._prompts(len(tokens))
        inputs = torch.cat([prompt, tokens], dim=1).unflatten(0, (len(states), -1))
        unfinished = F.pad((tokens != self.stop_tokens[0]).cumprod(1), (prompt.shape[1], 0), value=1)
        tree = prefix_tree(inputs, unfinished.bool().view_as(inputs))
        mask = tree.mask[:, None].to(self.stock.text_decoder.dtype).log()  # BLIP adds it to the attention scores.
        output = self._decode(states, tree.tokens, position_ids=tree.positions, attention_mask=mask, use_cache=False)
        hidden = output.last_hidden_state
        # Number the nodes of all the photos' trees in one run, and keep those that predict a caption's tokens.
        offsets = torch.arange(len(states), device=self.device)[:, None, None] * hidden.shape[1]
        nodes = offsets + tree.nodes[..., prompt.shape[1] - 1 :]
        used_nodes, rows = nodes.flatten(0, 1).unique(return_inverse=True)
        return hidden.flatten(0, 1)[used_nodes], rows


def share_photos(attention: Any) -> None:
    """Let a cross-attention block take P photos with P x K captions, projecting each photo's keys and values once.

    Queries do not interact, so a photo's K captions can pass as one long one. With a photo for every caption the
    hooks change nothing, and the model behaves as stock. They stay on, since checkpointing replays the block later.
    """
    if not getattr(attention, "shares_photos", False):
        attention.shares_photos = True
        attention.register_forward_pre_hook(_fold, with_kwargs=True)
        attention.register_forward_hook(_unfold, with_kwargs=True)


def _fold(_: nn.Module, args: tuple, kwargs: dict[str, Any]) -> tuple[tuple, dict[str, Any]]:
    queries = args[0]
    photos = len(kwargs["encoder_hidden_states"])
    by_photo = queries.reshape(photos, -1, queries.shape[-1])
    # The block ignores keywords that it does not know, so this one reaches `_unfold`.
    return (by_photo, *args[1:]), {**kwargs, "caption_shape": queries.shape}


def _unfold(_: nn.Module, args: tuple, kwargs: dict[str, Any], output: tuple) -> tuple:
    return output[0].reshape(kwargs["caption_shape"]), *output[1:]
