"""`VisionEncoderDecoderModel`: any vision encoder, and any decoder that cross-attends to it."""

from typing import Any

import torch
from PIL import Image
from torch import Tensor
from transformers import Cache

from vqar_trainers.captioners.encoded import EncodedCaptioner


class EncoderDecoder(EncodedCaptioner):
    """`prompt` is an optional prefix, and is not part of the caption."""

    model_types = ("vision-encoder-decoder",)
    lora_targets = r"decoder\..*\.(c_attn|q_attn|query|key|value|q_proj|k_proj|v_proj)"
    vision_parts = ("encoder",)

    def _opening(self) -> list[int]:
        settings = self.stock.generation_config
        start = settings.bos_token_id if settings.decoder_start_token_id is None else settings.decoder_start_token_id
        return [start, *self._prefix_tokens]

    def _encode(self, pictures: list[Image.Image]) -> Tensor:
        return self.stock.encoder(pixel_values=self._pixels(pictures)).last_hidden_state

    def _start(self, states: Tensor, tokens: Tensor, use_cache: bool) -> tuple[Tensor, Cache | None]:
        prompt = tokens.new_tensor(self._prompt_tokens).expand(len(tokens), -1)
        output = self._decode(states, torch.cat([prompt, tokens], dim=1), None, use_cache)
        return output.logits[:, prompt.shape[1] - 1 :], output.cache

    def _step(self, states: Tensor, tokens: Tensor, cache: Cache) -> Tensor:
        return self._decode(states, tokens, cache, True).logits

    def _decode(self, states: Tensor, tokens: Tensor, cache: Cache | None, use_cache: bool) -> Any:
        encoded = (states.repeat_interleave(len(tokens) // len(states), 0),)
        return self.stock(decoder_input_ids=tokens, encoder_outputs=encoded, cache=cache, use_cache=use_cache)
