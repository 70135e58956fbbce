"""Chat-style vision models, such as SmolVLM and LLaVA, that give every photo the same number of tokens."""

import torch
from PIL import Image
from torch import Tensor
from transformers import Cache
from transformers.modeling_outputs import BaseModelOutputWithPooling

from vqar_reward.captioning.prompts import captioner_inputs
from vqar_reward.frozen import siglip_layers
from vqar_trainers.captioners.branches import Branches
from vqar_trainers.captioners.prefix import PrefixCaptioner


class Chat(PrefixCaptioner):
    """`prompt` is the user's message that goes with the photo."""

    model_types = ("idefics3", "smolvlm", "llava")
    lora_targets = r".*\.(text_model|language_model)\..*\.(q_proj|k_proj|v_proj|o_proj)"
    vision_parts = ("model.vision_model", "model.connector", "model.vision_tower", "model.multi_modal_projector")

    def _opening(self) -> list[int]:
        inputs = captioner_inputs(self.stock, self.processor, [Image.new("RGB", (64, 64))], self.prompt)
        return inputs["input_ids"][0].tolist()

    def _encode(self, pixels: Tensor) -> Tensor:
        if self.stock.config.model_type in siglip_layers.SMOLVLM:
            if not torch.is_grad_enabled():
                return siglip_layers.smolvlm_states(self.stock.model, pixels)
            pixels = pixels[:, None]  # It takes several tiles of each photo.
        return torch.stack(list(self.stock.model.get_image_features(pixels, return_dict=True).pooler_output))

    def _read(self, states: Tensor, tokens: Tensor, last: int, use_cache: bool) -> tuple[Tensor, Cache]:
        images = {"image": BaseModelOutputWithPooling(pooler_output=list(states))}
        output = self.stock.model(input_ids=tokens, mm_encoder_outputs=images, use_cache=use_cache)
        return output.last_hidden_state[:, -last:], output.cache

    def _start(self, states: Tensor, tokens: Tensor, use_cache: bool) -> tuple[Tensor, Cache | Branches | None]:
        decoder = self.stock.get_decoder()
        copies = len(tokens) // len(states)
        if not use_cache or decoder.config.model_type != "llama":
            return super()._start(states, tokens, use_cache)
        outputs, cache = self._read(states, self._prompts(len(states)), 1, True)
        return outputs.repeat_interleave(copies, 0), Branches(decoder, cache, copies)

    def _step(self, states: Tensor, tokens: Tensor, cache: Cache | Branches) -> Tensor:
        if isinstance(cache, Branches):
            return cache.step(tokens)
        return self.stock.model(input_ids=tokens, cache=cache, use_cache=True).last_hidden_state

    def _keep(self, cache: Cache | Branches, rows: Tensor, photos: Tensor) -> None:
        if isinstance(cache, Branches):
            cache.keep(rows, photos)
        else:
            super()._keep(cache, rows, photos)
