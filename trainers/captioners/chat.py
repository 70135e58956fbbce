"""Chat-style vision models, such as SmolVLM and LLaVA, that give every photo the same number of tokens."""

from functools import cached_property
from typing import Any

import torch
from PIL import Image
from torch import Tensor, nn
from transformers import Cache
from transformers.modeling_outputs import BaseModelOutputWithPooling

from vqar_trainers.captioners.base import Captioner

DEFAULT_PROMPT = "Describe this image in one short sentence."


class Chat(Captioner):
    """`prompt` is the user's message that goes with the photo."""

    model_types = ("idefics3", "smolvlm", "llava")
    lora_targets = r".*\.(text_model|language_model)\..*\.(q_proj|k_proj|v_proj|o_proj)"
    vision_parts = ("model.vision_model", "model.connector", "model.vision_tower", "model.multi_modal_projector")

    def __init__(self, *args: Any, **kwargs: Any) -> None:
        super().__init__(*args, **kwargs)
        images = self.processor.image_processor
        if getattr(images, "do_image_splitting", False):  # Tiles cost 17 times as much, and a caption needs none.
            images.do_image_splitting, images.size = False, dict(images.max_image_size)

    @property
    def vision_modules(self) -> list[nn.Module]:
        return [module for name, module in self.stock.named_modules() if name in self.vision_parts]

    @property
    def stop_tokens(self) -> list[int]:
        configured = self.stock.generation_config.eos_token_id
        stops = [self.processor.tokenizer.eos_token_id, *(configured if isinstance(configured, list) else [configured])]
        return [token for token in dict.fromkeys(stops) if token is not None]

    @cached_property
    def _prompt_tokens(self) -> Tensor:
        content = [{"type": "image"}, {"type": "text", "text": self.prompt or DEFAULT_PROMPT}]
        text = self.processor.apply_chat_template([{"role": "user", "content": content}], add_generation_prompt=True)
        return self.processor(text=[text], images=[[Image.new("RGB", (64, 64))]], return_tensors="pt")["input_ids"]

    def _encode(self, pictures: list[Image.Image]) -> Tensor:
        inputs = self.processor.image_processor([[picture] for picture in pictures], return_tensors="pt")
        pixels = inputs["pixel_values"].to(self.device, self.stock.dtype)
        return torch.stack(list(self.stock.model.get_image_features(pixels, return_dict=True).pooler_output))

    def _start(self, states: Tensor, tokens: Tensor, use_cache: bool) -> tuple[Tensor, Cache | None]:
        copies = len(tokens) // len(states)
        prompt = self._prompt_tokens.to(self.device).expand(len(states), -1)
        if self.stock.training and self.stock.is_activation_checkpointing:  # Checkpointed layers keep no cache.
            whole = torch.cat([prompt.repeat_interleave(copies, 0), tokens], dim=1)
            return self._read(states.repeat_interleave(copies, 0), whole, tokens.shape[1] + 1, False).logits, None
        # The photo and the prompt are most of the sequence: read them once, then branch for each caption.
        output = self._read(states, prompt, 1, True)
        output.cache.batch_repeat_interleave(copies)
        logits = output.logits.repeat_interleave(copies, 0)
        if tokens.shape[1]:
            logits = torch.cat([logits, self._step(states, tokens, output.cache)], dim=1)
        return logits, output.cache

    def _step(self, states: Tensor, tokens: Tensor, cache: Cache) -> Tensor:
        return self.stock(input_ids=tokens, cache=cache, use_cache=True).logits

    def _read(self, states: Tensor, tokens: Tensor, last: int, use_cache: bool) -> Any:
        images = {"image": BaseModelOutputWithPooling(pooler_output=list(states))}
        return self.stock(input_ids=tokens, mm_encoder_outputs=images, logits_to_keep=last, use_cache=use_cache)
