"""A SigLIP's plain cosine, which costs nothing to use and which a reward has to beat."""

import numpy as np

from vqar_reward.data.images import Photo
from vqar_reward.data.pixels import PhotoNeeds
from vqar_reward.frozen.backbone import Backbone
from vqar_reward.scorers.scorer import Calibration, Scorer


class Cosine(Scorer):
    kind = "cosine"

    def __init__(self, backbone: Backbone, calibration: Calibration | None = None) -> None:
        self._backbone = backbone
        self._calibration = calibration or Calibration()

    def raw_logits(self, photos: list[Photo], captions: list[str], progress: bool) -> np.ndarray:
        return self._backbone.cosines(photos, captions, progress).cpu().numpy()

    def baseline(self) -> "Cosine":
        return self

    @property
    def photo_needs(self) -> PhotoNeeds:
        return self._backbone.photo_needs

    @property
    def calibration(self) -> Calibration:
        return self._calibration

    @property
    def fingerprint(self) -> str:
        return f"{self.kind} {self._backbone.identity} {self.calibration.scale} {self.calibration.bias}"

    @property
    def description(self) -> str:
        return f"the cosine of {self._backbone.description}"
