"""From photos to pixel values: resized on the host, where a worker can do it, and normalised on the device."""

from collections.abc import Sequence
from typing import Any, NamedTuple

import numpy as np
import torch
from PIL import Image
from torch import Tensor

from vqar_reward.data.images import FULL_SIZE, Photo
from vqar_reward.runtime import to_device


class Preprocessor:
    """The two halves of an image processor that gives every photo one size. `options` go to each of its calls."""

    def __init__(self, image_processor: Any, **options: Any) -> None:
        self._processor = image_processor
        self._options = options
        self._key = f"{type(self).__name__} {image_processor.to_json_string()} {options}"

    def resized(self, photo: Photo) -> np.ndarray:
        """In bytes, (channels, height, width), which is a quarter of what the device would be sent as floats."""
        kept = photo.resized.get(self._key)
        return self._resize(photo.open()) if kept is None else kept

    def keep_resized(self, photo: Photo) -> None:
        photo.resized[self._key] = self.resized(photo)

    def normalised(self, resized: Sequence[np.ndarray], device: torch.device) -> Tensor:
        settings = self._processor
        pixels = to_device(np.stack(resized), device).contiguous().float()
        if settings.do_rescale:
            pixels *= settings.rescale_factor
        if settings.do_normalize:
            pixels -= to_device(settings.image_mean, device).view(-1, 1, 1)
            pixels /= to_device(settings.image_std, device).view(-1, 1, 1)
        return pixels

    def _resize(self, picture: Image.Image) -> np.ndarray:
        output = self._processor(picture, do_rescale=False, do_normalize=False, return_tensors="pt", **self._options)
        pixels = output["pixel_values"]
        return pixels.reshape(pixels.shape[-3:]).to(torch.uint8).numpy()


class PillowPreprocessor(Preprocessor):
    """For a processor that only stretches a photo. It gives the same pixels with and without torchvision."""

    def _resize(self, picture: Image.Image) -> np.ndarray:
        size = self._processor.size["width"], self._processor.size["height"]
        return np.array(picture.resize(size, self._processor.resample)).transpose(2, 0, 1)


class PhotoNeeds(NamedTuple):
    """What a model needs of a photo, so that a loader's worker can get it ready."""

    side: int = FULL_SIZE  # It sees no more of a photo whose shorter side is longer.
    preprocessors: tuple[Preprocessor, ...] = ()


def combined(needs: Sequence[PhotoNeeds]) -> PhotoNeeds:
    preprocessors = tuple(preprocessor for need in needs for preprocessor in need.preprocessors)
    return PhotoNeeds(max(need.side for need in needs), preprocessors)
