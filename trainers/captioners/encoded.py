"""The fast path: a photo is encoded once for all of its captions, and ended captions leave the batch."""

import hashlib
from abc import abstractmethod
from collections.abc import Sequence
from functools import cached_property
from typing import Any

import numpy as np
import torch
from torch import Tensor
from transformers import Cache

from vqar_reward.cache import FeatureCache
from vqar_reward.data.images import Photo
from vqar_reward.data.pixels import PhotoNeeds, Preprocessor
from vqar_reward.runtime import to_device
from vqar_trainers.captioners.captioner import Captioner, Pick

_CACHE_BYTES = 256 << 20  # A rollout and the probe photos fit, and memory stays flat however many photos follow.
_STEPS_BETWEEN_WAITS = 4  # Asking a GPU which captions have ended makes the host wait for it.


class EncodedCaptioner(Captioner):
    """For families that give every photo the same number of states."""

    def __init__(self, *args: Any, **kwargs: Any) -> None:
        super().__init__(*args, **kwargs)
        self._preprocessor = Preprocessor(self.processor.image_processor)
        self._held: dict[tuple[str, ...], Tensor | None] = {}  # the states of whole batches, by their photos' keys

    @abstractmethod
    def _opening(self) -> list[int]:
        """The tokens that the decoder reads before the caption."""

    @abstractmethod
    def _encode(self, pixels: Tensor) -> Tensor:
        """What the decoder sees of each photo, (photos, positions, width)."""

    @abstractmethod
    def _start(self, states: Tensor, tokens: Tensor, use_cache: bool) -> tuple[Tensor, Cache | None]:
        """Hidden states after the prompt and after each of `tokens`, whose rows are divided evenly among the photos."""

    @abstractmethod
    def _step(self, states: Tensor, tokens: Tensor, cache: Cache) -> Tensor:
        """Hidden states after each of `tokens`, which continue what `cache` holds."""

    def _teacher_force(self, states: Tensor, tokens: Tensor) -> tuple[Tensor, Tensor]:
        """The outputs of `_start` as a table, and each position's row. Positions with one history may share a row."""
        outputs, _ = self._start(states, tokens, use_cache=False)
        shape = outputs.shape[:2]
        return outputs.flatten(0, 1), torch.arange(shape.numel(), device=self.device).view(shape)

    @property
    def photo_needs(self) -> PhotoNeeds:
        return super().photo_needs._replace(preprocessors=(self._preprocessor,))

    def hold_features(self, batches: Sequence[Sequence[Photo]]) -> None:
        self._held.clear()
        self._held.update(dict.fromkeys(map(_keys, batches)))

    def encode(self, photos: Sequence[Photo]) -> Tensor:
        """Photo states, cached when the vision encoder is frozen."""
        if self._vision_trains:
            return self._encode(self._pixels([self._preprocessor.resized(photo) for photo in photos]))
        if (held := self._held.get(_keys(photos))) is not None:
            return held
        device_type = self.device.type
        dtype = torch.get_autocast_dtype(device_type) if torch.is_autocast_enabled(device_type) else self.stock.dtype

        def encode(resized: list[np.ndarray]) -> Tensor:
            with torch.no_grad():
                return self._encode(self._pixels(resized)).to(dtype)

        batch_size = 4 if device_type == "cpu" else 32
        resize = self._preprocessor.resized
        states = self._states.get(photos, lambda photo: f"{photo.key} {dtype}", encode, batch_size, prepare=resize)
        on_device = to_device(torch.stack(states), self.device)
        if _keys(photos) in self._held:
            self._held[_keys(photos)] = on_device
        return on_device

    def frozen_copy(self) -> Captioner:
        """A frozen vision encoder's cached states are shared too."""
        snapshot: Any = super().frozen_copy()
        if not self._vision_trains:
            snapshot._states = self._states
            snapshot._held = self._held
        return snapshot

    def _outputs(self, photos: Sequence[Photo], tokens: Tensor) -> tuple[Tensor, Tensor]:
        return self._teacher_force(self.encode(photos), tokens)

    def _draw(self, photos: Sequence[Photo], copies: int, max_length: int, pick: Pick) -> tuple[Tensor, Tensor]:
        rows = torch.arange(len(photos) * copies, device=self.device)  # those that are still in the batch
        tokens = rows.new_full((len(rows), max_length), self.stop_tokens[0])
        log_probs = torch.zeros_like(tokens, dtype=torch.float)
        running = torch.ones_like(rows, dtype=torch.bool)
        states = self.encode(photos)
        outputs, cache = self._start(states, tokens[:, :0], use_cache=True)
        for step in range(max_length):
            token, log_prob = pick(self._head(outputs[:, -1]))
            tokens[:, step].index_copy_(0, rows, token)
            log_probs[:, step].index_copy_(0, rows, log_prob)
            running = running & ~self.is_stop(token)
            if self.device.type == "cpu" or (step + 1) % _STEPS_BETWEEN_WAITS == 0:
                kept_photos, kept_rows = _unfinished(running.view(len(states), -1).cpu())
                if not len(kept_rows):
                    break
                if len(kept_rows) < len(rows):
                    kept_photos = to_device(kept_photos, self.device)
                    kept_rows = to_device(kept_rows, self.device)
                    self._keep(cache, kept_rows, kept_photos)
                    states = states[kept_photos]
                    rows = rows[kept_rows]
                    running = running[kept_rows]
                    token = token[kept_rows]
            if step + 1 < max_length:
                outputs = self._step(states, token[:, None], cache)
        return tokens, log_probs

    def _keep(self, cache: Cache, rows: Tensor, photos: Tensor) -> None:
        """Cut the decoding cache down to these captions, of these photos."""
        cache.batch_select_indices(rows)

    def _pixels(self, resized: list[np.ndarray]) -> Tensor:
        return self._preprocessor.normalised(resized, self.device).to(self.stock.dtype)

    def _prompts(self, rows: int) -> Tensor:
        if self.prompt not in self._openings:  # A resumed run goes back to the prompt that it began with.
            self._openings[self.prompt] = self._opening()
        return to_device(self._openings[self.prompt], self.device).expand(rows, -1)

    @cached_property
    def _openings(self) -> dict[str, list[int]]:
        return {}

    @property
    def _prefix_tokens(self) -> list[int]:
        return self.processor.tokenizer(self.prompt, add_special_tokens=False)["input_ids"]

    @cached_property
    def _states(self) -> FeatureCache:
        identity = hashlib.sha256(self.processor.image_processor.to_json_string().encode())
        if self._feature_cache:  # Named by its weights, an encoder keeps its entries from one checkpoint to the next.
            for weight in self.vision_weights:
                identity.update(weight.detach().float().cpu().numpy().tobytes())
        return FeatureCache(identity.hexdigest(), self._feature_cache, _CACHE_BYTES)


def _keys(photos: Sequence[Photo]) -> tuple[str, ...]:
    return tuple(photo.key for photo in photos)


def _unfinished(running: Tensor) -> tuple[Tensor, Tensor]:
    """From (photos, captions): the photos with a running caption, and equally many rows of each that hold them all."""
    counts = running.sum(1)
    photos = counts.nonzero()[:, 0]
    columns = running[photos].argsort(dim=1, descending=True, stable=True)[:, : counts.max()]
    return photos, (photos[:, None] * running.shape[1] + columns).flatten()
