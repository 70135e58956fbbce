"""Which scored rows to keep, as a mask with one entry for each row. A failed row's logit is NaN."""

from collections.abc import Iterable

import numpy as np
from scipy.special import expit

from vqar_reward.data.sources import Record


def at_least(logits: np.ndarray, threshold: float) -> np.ndarray:
    return expit(logits) >= threshold


def best_of_each_photo(logits: np.ndarray, records: Iterable[Record]) -> np.ndarray:
    """Earlier rows win ties. A photo whose rows all failed keeps its first, so that the error is seen."""
    keys = np.fromiter((record.photo_id for record in records), np.uint64)
    best_first = np.argsort(-logits, kind="stable")
    kept = np.zeros(len(logits), dtype=bool)
    kept[best_first[np.unique(keys[best_first], return_index=True)[1]]] = True
    return kept
