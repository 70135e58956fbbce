"""A second opinion that needs no reference captions, and shares no weights with the reward."""

from collections.abc import Sequence

import numpy as np
import torch

from vqar_reward.data.images import Photo
from vqar_reward.data.text import normalise
from vqar_reward.evaluation.health import is_cut_off, repeats_a_phrase
from vqar_reward.model.encoders import Encoders

DEFAULT_JUDGE = "google/siglip-base-patch16-224"


class Judge:
    """Another SigLIP's cosine. Cosine favours loops and dangling endings, so a caption with either gets zero."""

    def __init__(self, name: str, device: torch.device, feature_cache: str | None = None) -> None:
        self._encoders = Encoders(name, None, device, feature_cache=feature_cache)

    def __call__(self, photos: Sequence[Photo], captions: Sequence[str]) -> np.ndarray:
        texts = self._encoders.texts([normalise(caption) for caption in captions])
        cosines = (self._encoders.photos(photos) * texts).sum(1).cpu().numpy()
        return np.where([repeats_a_phrase(caption) or is_cut_off(caption) for caption in captions], 0.0, cosines)
