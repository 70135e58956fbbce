"""Chat-style vision models, such as SmolVLM and LLaVA, that give every photo the same number of tokens."""

from functools import cached_property

import torch
from PIL import Image
from torch import Tensor
from transformers import Cache
from transformers.modeling_outputs import BaseModelOutputWithPooling

from vqar_reward.captioning.prompts import captioner_inputs
from vqar_reward.scorers import towers
from vqar_trainers.captioners.prefix import PrefixCaptioner


class Chat(PrefixCaptioner):
    """`prompt` is the user's message that goes with the photo."""

    model_types = ("idefics3", "smolvlm", "llava")
    lora_targets = r".*\.(text_model|language_model)\..*\.(q_proj|k_proj|v_proj|o_proj)"
    vision_parts = ("model.vision_model", "model.connector", "model.vision_tower", "model.multi_modal_projector")

    @cached_property
    def _prompt_tokens(self) -> list[int]:
        inputs = captioner_inputs(self.stock, self.processor, [Image.new("RGB", (64, 64))], self.prompt)
        return inputs["input_ids"][0].tolist()

    def _encode(self, pictures: list[Image.Image]) -> Tensor:
        pixels = self._pixels([[picture] for picture in pictures])
        if self.stock.config.model_type in towers.SMOLVLM and not torch.is_grad_enabled():
            return towers.smolvlm_states(self.stock.model, pixels[:, 0])
        return torch.stack(list(self.stock.model.get_image_features(pixels, return_dict=True).pooler_output))

    def _read(self, states: Tensor, tokens: Tensor, last: int, use_cache: bool) -> tuple[Tensor, Cache]:
        images = {"image": BaseModelOutputWithPooling(pooler_output=list(states))}
        output = self.stock(input_ids=tokens, mm_encoder_outputs=images, logits_to_keep=last, use_cache=use_cache)
        return output.logits, output.cache

    def _step(self, states: Tensor, tokens: Tensor, cache: Cache) -> Tensor:
        return self.stock(input_ids=tokens, cache=cache, use_cache=True).logits
