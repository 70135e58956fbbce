"""A slow scorer that is asked only about what a quick one lets through."""

from itertools import compress

import numpy as np

from vqar_reward.data.images import Photo
from vqar_reward.scorers.scorer import Scorer

_REJECTED = -30.0  # a score of zero, in effect


class Screened(Scorer):
    def __init__(self, quick: Scorer, threshold: float, slow: Scorer) -> None:
        self._quick = quick
        self._threshold = threshold
        self._slow = slow

    def raw_logits(self, photos: list[Photo], captions: list[str], progress: bool) -> np.ndarray:
        passed = self._quick.score(photos, captions, progress=progress) >= self._threshold
        logits = np.full(len(captions), _REJECTED, np.float32)
        slow_logits = self._slow.logits(list(compress(photos, passed)), list(compress(captions, passed)))
        logits[passed] = slow_logits - self._slow.midpoint
        return logits

    @property
    def fingerprint(self) -> str:
        return f"{self._quick.fingerprint} {self._threshold} {self._slow.fingerprint}"
