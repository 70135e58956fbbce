"""BLIP-2: a Q-Former turns the photo into a prefix for a language model."""

from typing import Any

import torch
from torch import Tensor
from transformers import Cache

from vqar_reward.errors import InputError
from vqar_trainers.captioners.prefix import PrefixCaptioner


class Blip2(PrefixCaptioner):
    """`prompt` is an optional prefix, and is not part of the caption."""

    model_types = ("blip-2",)
    lora_targets = r"language_model\..*\.(q_proj|k_proj|v_proj|out_proj)"
    vision_parts = ("vision_model", "query_tokens", "qformer", "language_projection")

    def __init__(self, *args: Any, **kwargs: Any) -> None:
        super().__init__(*args, **kwargs)
        if not self.stock.config.use_decoder_only_language_model:
            raise InputError(
                "BLIP-2 with a T5 language model is not supported. Use an OPT one, such as blip2-opt-2.7b."
            )

    def _opening(self) -> list[int]:
        return [self.stock.config.text_config.bos_token_id, *self._prefix_tokens]

    def _encode(self, pixels: Tensor) -> Tensor:
        return self.stock.get_image_features(pixels, return_dict=True).pooler_output

    def _read(self, states: Tensor, tokens: Tensor, last: int, use_cache: bool) -> tuple[Tensor, Cache]:
        words = self.stock.get_input_embeddings()(tokens)
        inputs = torch.cat([states.to(words.dtype), words], dim=1)
        output = self.stock.language_model.base_model(inputs_embeds=inputs, use_cache=use_cache)
        return output.last_hidden_state[:, -last:], output.cache

    def _step(self, states: Tensor, tokens: Tensor, cache: Cache) -> Tensor:
        return self.stock.language_model.base_model(input_ids=tokens, cache=cache, use_cache=True).last_hidden_state
