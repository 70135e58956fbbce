"""GIT: one transformer over the photo's patches and the caption."""

import torch
from torch import Tensor
from transformers import Cache, DynamicCache
from transformers.masking_utils import create_causal_mask

from vqar_trainers.captioners.prefix import PrefixCaptioner


class Git(PrefixCaptioner):
    """`prompt` is an optional prefix. GIT's `forward` takes only pixels, so this calls the layers inside it."""

    model_types = ("git",)
    lora_targets = r"git\.encoder\..*\.(query|key|value)"
    vision_parts = ("git.image_encoder", "git.visual_projection")

    def _opening(self) -> list[int]:
        return [self.stock.config.bos_token_id, *self._prefix_tokens]

    def _encode(self, pixels: Tensor) -> Tensor:
        git = self.stock.git
        return git.visual_projection(git.image_encoder(pixels).last_hidden_state)

    def _read(self, states: Tensor, tokens: Tensor, last: int, use_cache: bool) -> tuple[Tensor, Cache]:
        words = self.stock.git.embeddings(tokens)
        inputs = torch.cat([states.to(words.dtype), words], dim=1)
        blocks = tokens.new_full(inputs.shape[:2], -1)
        blocks[:, : states.shape[1]] = 0  # The patches see each other, and each word sees what came before it.
        cache = DynamicCache(config=self.stock.config) if use_cache else None
        return self._decode(inputs, last, cache, blocks), cache

    def _step(self, states: Tensor, tokens: Tensor, cache: Cache) -> Tensor:
        # Only words count toward a word's position.
        words = self.stock.git.embeddings(tokens, cache_length=cache.get_seq_length() - states.shape[1])
        return self._decode(words, tokens.shape[1], cache)

    def _decode(self, inputs: Tensor, last: int, cache: Cache | None, blocks: Tensor | None = None) -> Tensor:
        mask = create_causal_mask(self.stock.config, inputs, None, cache=cache, block_sequence_ids=blocks)
        output = self.stock.git.encoder(inputs, attention_mask=mask, cache=cache, use_cache=cache is not None)
        return output.last_hidden_state[:, -last:]
