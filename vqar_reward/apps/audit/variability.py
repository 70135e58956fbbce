"""How alike one photo's captions are."""

from collections.abc import Callable, Sequence

import numpy as np
from scipy.spatial.distance import pdist
from tqdm.auto import tqdm

from vqar_reward.runtime import batched

_PHOTOS_AT_ONCE = 128


def variability(vectors: np.ndarray) -> float:
    """The paper's sqrt(sum(cosine^2) / (N (N - 1))), over unordered pairs. Equal captions give the most, 0.707."""
    count = len(vectors)
    cosines = 1 - pdist(vectors, "cosine")
    return float(np.sqrt((cosines**2).sum() / (count * (count - 1))))


def mean_distance(vectors: np.ndarray) -> float:
    """The mean cosine distance between two captions. Equal captions give 0, and it rises with variety."""
    return float(pdist(vectors, "cosine").mean())


def of_photos(
    captions: Sequence[Sequence[str]], embed: Callable[[Sequence[str]], np.ndarray], progress: bool = False
) -> np.ndarray:
    """Both measures, (photos, 2), for photos with two captions or more. Only a batch of vectors is ever held."""
    rows = []
    for batch in batched(tqdm(captions, "Variability", disable=not progress, delay=2), _PHOTOS_AT_ONCE):
        vectors = embed([caption for texts in batch for caption in texts])
        ends = np.cumsum([len(texts) for texts in batch])
        for photo_vectors in np.split(vectors, ends[:-1]):
            rows.append((variability(photo_vectors), mean_distance(photo_vectors)))
    return np.reshape(rows, (-1, 2))
