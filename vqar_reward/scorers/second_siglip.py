"""A second opinion that needs no reference captions, and shares no weights with the reward."""

from collections.abc import Sequence
from pathlib import Path

import numpy as np
import torch

from vqar_reward.data.images import Photo
from vqar_reward.frozen.backbone import Backbone
from vqar_reward.scorers.cosine import Cosine
from vqar_reward.text.health import is_cut_off, repeats_a_phrase
from vqar_reward.text.sentences import all_sentences
from vqar_reward.text.words import normalise, words

SECOND_SIGLIP = "google/siglip-base-patch16-224"


class SecondSiglip(Cosine):
    """Another SigLIP's cosine. Cosine favours loops and dangling endings, so a caption with either gets zero."""

    kind = "judge"

    def __init__(self, name: str, device: torch.device, feature_cache: str | Path | None = None) -> None:
        super().__init__(Backbone(name, None, device, feature_cache=feature_cache))

    def raw_logits(self, photos: list[Photo], captions: list[str], progress: bool) -> np.ndarray:
        return np.where(list(map(_is_broken, captions)), 0.0, super().raw_logits(photos, captions, progress))

    def specificity(self, photos: Sequence[Photo], rows: Sequence[int], captions: Sequence[str]) -> list[float]:
        """How well each caption's sentences single out its photo, which is at its row among `photos`."""
        photo_vectors = self._backbone.photos(photos)
        specificities = []
        for row, caption in zip(rows, captions, strict=True):
            sentences = [normalise(caption[start:end]) for start, end in all_sentences(caption)]
            cosines = (self._backbone.texts(sentences) @ photo_vectors.T).cpu().numpy()
            lengths = [len(words(sentence)) for sentence in sentences]
            if _is_broken(caption):
                specificities.append(0.0)
            else:
                specificities.append(float(np.average(lead_of(row, cosines), weights=lengths)))
        return specificities


def lead_of(row: int, cosines: np.ndarray) -> np.ndarray:
    """From (sentences, photos): how far one photo's cosine with each sentence lies above the mean of the others'.

    Unlike its rank, this does not saturate, and does not depend on the number of photos.
    """
    return cosines[:, row] - np.delete(cosines, row, axis=1).mean(1)


def _is_broken(caption: str) -> bool:
    return repeats_a_phrase(caption) or is_cut_off(caption)
