"""CIDEr-D (Vedantam, Zitnick and Parikh, 2015): agreement of a caption with reference captions."""

import math
from collections import Counter
from collections.abc import Sequence

import numpy as np

from vqar_reward.text.words import words

# The lengths of the n-grams, and the width in words of the penalty on a difference in length. Both are as published.
_ORDERS = (1, 2, 3, 4)
_LENGTH_SIGMA = 6.0

_Weights = dict[tuple[str, ...], float]


def cider(
    captions: Sequence[str], references: Sequence[Sequence[str]], photos: Sequence[str] | None = None
) -> np.ndarray:
    """One value for each caption. Document frequencies come from `references`, so compare on the same photos only.

    Where a photo has several captions, `photos` names each one's, so that its references count once.
    """
    documents = [[words(text) for text in texts] for texts in references]
    distinct = list(dict(zip(photos, documents, strict=True)).values()) if photos else documents
    frequency: Counter[tuple[str, ...]] = Counter()  # In how many photos' references each n-gram occurs.
    for photo_references in distinct:
        photo_grams: set[tuple[str, ...]] = set()
        for reference_words in photo_references:
            for order in _ORDERS:
                photo_grams.update(_grams(reference_words, order))
        frequency.update(photo_grams)

    def tf_idf(text: list[str], order: int) -> _Weights:
        counts = _grams(text, order)
        return {gram: count * math.log(len(distinct) / max(1, frequency[gram])) for gram, count in counts.items()}

    def agreement(caption: list[str], reference: list[str]) -> float:
        cosines = [_clipped_cosine(tf_idf(caption, order), tf_idf(reference, order)) for order in _ORDERS]
        overlap = sum(cosines) / len(_ORDERS)
        length_gap = max(len(caption), 1) - max(len(reference), 1)
        return 10 * overlap * math.exp(-(length_gap**2) / (2 * _LENGTH_SIGMA**2))

    scores = []
    for caption, texts in zip(captions, documents, strict=True):
        scores.append(np.mean([agreement(words(caption), text) for text in texts]))
    return np.array(scores)


def _grams(text: list[str], order: int) -> Counter[tuple[str, ...]]:
    return Counter(tuple(text[start : start + order]) for start in range(len(text) - order + 1))


def _clipped_cosine(caption: _Weights, reference: _Weights) -> float:
    norms = math.hypot(*caption.values()) * math.hypot(*reference.values())
    shared = sum(min(caption[gram], reference[gram]) * reference[gram] for gram in caption if gram in reference)
    return shared / norms if norms else 0.0
