"""A second opinion that needs no reference captions, and shares no weights with the reward."""

import math
from collections.abc import Sequence
from itertools import pairwise
from pathlib import Path

import numpy as np
import torch
from torch.nn.functional import normalize

from vqar_reward.data.images import Photo
from vqar_reward.frozen.backbone import Backbone
from vqar_reward.scorers.cosine import Cosine
from vqar_reward.text.health import is_cut_off, repeats_a_phrase
from vqar_reward.text.words import normalise, word_spans, words

SECOND_SIGLIP = "google/siglip-base-patch16-224"
_PASSAGE_WORDS = 40  # These fit in SigLIP's 64 tokens.


class SecondSiglip(Cosine):
    """Another SigLIP's cosine. Cosine favours loops and dangling endings, so a caption with either gets zero."""

    kind = "judge"

    def __init__(self, name: str, device: torch.device, feature_cache: str | Path | None = None) -> None:
        super().__init__(Backbone(name, None, device, feature_cache=feature_cache))

    def raw_logits(self, photos: list[Photo], captions: list[str], progress: bool) -> np.ndarray:
        return np.where(list(map(_is_broken, captions)), 0.0, super().raw_logits(photos, captions, progress))

    def specificity(self, photos: Sequence[Photo], rows: Sequence[int], captions: Sequence[str]) -> list[float]:
        """How well each caption singles out its photo, which is at its row among `photos`.

        A caption is read whole. Sentence by sentence, filler that names the subject would beat "He wears a red cap."
        """
        photo_vectors = self._backbone.photos(photos)
        specificities = []
        for row, caption in zip(rows, captions, strict=True):
            if _is_broken(caption) or not words(caption):
                specificities.append(0.0)
                continue
            passage_vectors = self._backbone.texts(passages(normalise(caption)))
            cosines = photo_vectors @ normalize(passage_vectors.mean(0), dim=0)
            specificities.append(lead_of(row, cosines.cpu().numpy()))
        return specificities


def passages(caption: str) -> list[str]:
    """The caption in the fewest parts of equal length that have at most `_PASSAGE_WORDS` words."""
    word_starts = [start for start, _ in word_spans(caption)]
    parts = np.array_split(word_starts, math.ceil(len(word_starts) / _PASSAGE_WORDS))
    cuts = [0, *(part[0] for part in parts[1:]), len(caption)]
    return [caption[start:end].strip() for start, end in pairwise(cuts)]


def lead_of(row: int, cosines: np.ndarray) -> float:
    """How far one photo's cosine with a caption lies above the mean of the others'.

    Unlike its rank, this does not saturate, and does not depend on the number of photos.
    """
    return float(cosines[row] - np.delete(cosines, row).mean())


def _is_broken(caption: str) -> bool:
    return repeats_a_phrase(caption) or is_cut_off(caption)
