"""A second opinion that needs no reference captions, and shares no weights with the reward."""

import numpy as np
import torch

from vqar_reward.data.images import Photo
from vqar_reward.scorers.cosine import Cosine
from vqar_reward.scorers.encoders import Encoders
from vqar_reward.text.health import is_cut_off, repeats_a_phrase

DEFAULT_JUDGE = "google/siglip-base-patch16-224"


class Judge(Cosine):
    """Another SigLIP's cosine. Cosine favours loops and dangling endings, so a caption with either gets zero."""

    kind = "judge"

    def __init__(self, name: str, device: torch.device) -> None:
        super().__init__(Encoders(name, None, device))

    def raw_logits(self, photos: list[Photo], captions: list[str], progress: bool) -> np.ndarray:
        broken = [repeats_a_phrase(caption) or is_cut_off(caption) for caption in captions]
        return np.where(broken, 0.0, super().raw_logits(photos, captions, progress))
