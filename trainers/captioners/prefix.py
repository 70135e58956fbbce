"""Captioners whose decoder reads the photo as the first positions of its own sequence."""

from abc import abstractmethod

import torch
from torch import Tensor
from transformers import Cache

from vqar_trainers.captioners.encoded import EncodedCaptioner


class PrefixCaptioner(EncodedCaptioner):
    @abstractmethod
    def _read(self, states: Tensor, tokens: Tensor, last: int, use_cache: bool) -> tuple[Tensor, Cache]:
        """The `last` outputs of a pass over each photo and its row of `tokens`, which starts with the prompt."""

    def _start(self, states: Tensor, tokens: Tensor, use_cache: bool) -> tuple[Tensor, Cache | None]:
        copies = len(tokens) // len(states)
        prompt = self._prompts(len(states))
        if self.stock.training and self._loses_cache():
            whole = torch.cat([prompt.repeat_interleave(copies, 0), tokens], dim=1)
            return self._read(states.repeat_interleave(copies, 0), whole, tokens.shape[1] + 1, False)
        # The photo and the prompt are most of the sequence: read them once, then branch for each caption.
        outputs, cache = self._read(states, prompt, 1, True)
        cache.batch_repeat_interleave(copies)
        outputs = outputs.repeat_interleave(copies, 0)
        if tokens.shape[1]:
            outputs = torch.cat([outputs, self._step(states, tokens, cache)], dim=1)
        return outputs, cache

    def _loses_cache(self) -> bool:
        """In training, a layer that is checkpointed, or that LayerDrop skips, keeps no keys and values."""
        drops_layers = any(getattr(module, "layerdrop", 0) for module in self.stock.modules())
        return drops_layers or self.stock.is_activation_checkpointing
