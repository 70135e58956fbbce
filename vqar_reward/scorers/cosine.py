"""A SigLIP's plain cosine, which costs nothing to use and which a reward has to beat."""

import numpy as np

from vqar_reward.data.images import Photo
from vqar_reward.scorers.base import Calibration, Scorer
from vqar_reward.scorers.encoders import Encoders


class Cosine(Scorer):
    kind = "cosine"

    def __init__(self, encoders: Encoders, calibration: Calibration | None = None) -> None:
        self._encoders, self._calibration = encoders, calibration or Calibration()

    def raw_logits(self, photos: list[Photo], captions: list[str], progress: bool) -> np.ndarray:
        return self._encoders.cosines(photos, captions, progress).cpu().numpy()

    def baseline(self) -> "Cosine":
        return self

    @property
    def calibration(self) -> Calibration:
        return self._calibration

    @property
    def fingerprint(self) -> str:
        return f"{self.kind} {self._encoders.identity} {self.calibration.scale} {self.calibration.bias}"

    @property
    def description(self) -> str:
        return f"the cosine of {self._encoders.description}"
