"""Which scored rows to keep, as a mask with one entry for each row. A failed row's logit is NaN."""

from collections.abc import Iterable
from typing import NamedTuple

import numpy as np
from scipy.special import expit

from vqar_reward.data.records import Record
from vqar_reward.stats.thresholds import top_share


class Rule(NamedTuple):
    """Keep the rows that score `threshold` or more; or with no threshold, the best `share` of all."""

    threshold: float | None
    share: float = 0.0

    def mask(self, logits: np.ndarray) -> np.ndarray:
        return top_share(logits, self.share) if self.threshold is None else expit(logits) >= self.threshold


def best_of_each_photo(grades: np.ndarray, records: Iterable[Record]) -> np.ndarray:
    """Earlier rows win ties. A photo whose rows all failed keeps its first, so that the error is seen."""
    photo_ids = np.fromiter((record.photo_id for record in records), np.uint64)
    best_first = np.argsort(-grades, kind="stable")
    _, first_of_each_photo = np.unique(photo_ids[best_first], return_index=True)
    kept = np.zeros(len(grades), dtype=bool)
    kept[best_first[first_of_each_photo]] = True
    return kept
