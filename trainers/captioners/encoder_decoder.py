"""`VisionEncoderDecoderModel`: any vision encoder, and any decoder that cross-attends to it."""

import torch
from torch import Tensor
from transformers import Cache

from vqar_trainers.captioners.captioner import inputs_of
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

    def _encode(self, pixels: Tensor) -> Tensor:
        return self.stock.encoder(pixel_values=pixels).last_hidden_state

    def _start(self, states: Tensor, tokens: Tensor, use_cache: bool) -> tuple[Tensor, Cache | None]:
        prompt = self._prompts(len(tokens))
        hidden, cache = self._decode(states, torch.cat([prompt, tokens], dim=1), None, use_cache)
        return hidden[:, prompt.shape[1] - 1 :], cache

    def _step(self, states: Tensor, tokens: Tensor, cache: Cache) -> Tensor:
        return self._decode(states, tokens, cache, True)[0]

    def _decode(self, states: Tensor, tokens: Tensor, cache: Cache | None, use_cache: bool) -> tuple[Tensor, Cache]:
        encoded = (states.repeat_interleave(len(tokens) // len(states), 0),)
        with inputs_of(self.stock.get_output_embeddings()) as hidden:
            output = self.stock(decoder_input_ids=tokens, encoder_outputs=encoded, cache=cache, use_cache=use_cache)
        return hidden[0], output.cache
