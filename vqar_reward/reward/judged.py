"""A judge in the verifier's place: its verdicts, read by a grade that pays for detail and charges for filler."""

import copy
import os
from collections.abc import Iterable, Sequence
from contextlib import AbstractContextManager
from pathlib import Path
from typing import Any

import numpy as np
import torch
from safetensors.torch import load_file

from vqar_reward.claims.splitting import Claim
from vqar_reward.claims.verdicts import Verdict
from vqar_reward.data.images import Photo
from vqar_reward.data.pixels import PhotoNeeds
from vqar_reward.reward.checkpoint import JUDGED_GRADE
from vqar_reward.reward.grade_evidence import GradeEvidence, gather_evidence
from vqar_reward.reward.model import VQARReward
from vqar_reward.runtime import batched, inference
from vqar_reward.scorers.claim_verifier import ClaimVerifier
from vqar_reward.scorers.cosine import Cosine
from vqar_reward.scorers.estimates import Estimates
from vqar_reward.scorers.scorer import Calibration

_PAIRS = 512  # whose words' embeddings are held at once


class JudgedReward(ClaimVerifier):
    """Its score and its claims are the judge's own. The grade also reads the backbone, which loads when it is needed.

    `parts` is a fast reward whose grade was fitted on verdicts. Its config holds the judge's calibration, and saving
    it saves this reward. `address` is the name, folder or URL that loads the judge again.
    """

    def __init__(self, judge: ClaimVerifier, address: str, parts: VQARReward) -> None:
        self.judge = judge
        self.kind = judge.kind
        self.config = parts.config
        self.grade = parts.grade
        self.device = parts.device
        self._address = address
        self._parts = parts
        self._reads_form = True
        self._run_style: str | None = None

    def verify(
        self, photos: Sequence[Photo], claims: Sequence[Sequence[Claim]], progress: bool = False
    ) -> list[list[Verdict]]:
        return self.judge.verify(photos, claims, progress)

    def raw_logits(self, photos: list[Photo], captions: list[str], progress: bool) -> np.ndarray:
        return self.judge.raw_logits(photos, captions, progress)

    def raw_estimates(
        self, photos: list[Photo], captions: list[str], progress: bool, false_claim_cost: float | None = None
    ) -> Estimates:
        evidence = self.grade_evidence(photos, captions, progress).to(self.device)
        with inference(self.device):
            columns = self.grade(evidence, 1.0 if false_claim_cost is None else false_claim_cost, self._reads_form)
        return Estimates(*columns.cpu().numpy().T)

    def grade_evidence(self, photos: list[Photo], captions: list[str], progress: bool = False) -> GradeEvidence:
        """On the CPU."""
        verdicts = self.verdicts(photos, captions, progress=progress)
        parts = self._parts
        batches = []
        for batch in batched(zip(photos, captions, verdicts, strict=True), _PAIRS):
            batch_photos, batch_captions, batch_verdicts = zip(*batch, strict=True)
            with inference(self.device):
                form = parts.form.read_sentences(batch_captions, parts.backbone, self._run_style)
                evidence = gather_evidence(batch_photos, batch_captions, batch_verdicts, None, parts.topic(), form)
            batches.append(evidence.to(torch.device("cpu")))
        return GradeEvidence(*map(torch.cat, zip(*batches, strict=True)))

    def save_pretrained(self, folder: str | os.PathLike) -> None:
        """`load_reward(folder)` loads it again. The folder names the judge, and holds no copy of it."""
        self.config.judge = self._address
        self.config.judge_revision = getattr(self.judge, "revision", None)
        self.config.provenance["judge"] = self.judge.name
        self._parts.save_pretrained(folder)

    def without_form(self) -> "JudgedReward":
        view = copy.copy(self)
        view._reads_form = False
        return view

    def for_training(self, style: str) -> "JudgedReward":
        view = copy.copy(self)
        view.judge = self.judge.for_training(style)
        view._run_style = style
        return view

    def resumable(self, folder: Path) -> AbstractContextManager:
        return self.judge.resumable(folder)

    def announce(self, captions: Iterable[str]) -> None:
        self.judge.announce(captions)

    def baseline(self) -> Cosine:
        return self._parts.baseline()

    @property
    def has_fitted_grade(self) -> bool:
        return True

    @property
    def calibration(self) -> Calibration:
        return self._parts.calibration

    @property
    def photo_needs(self) -> PhotoNeeds:
        return self.judge.photo_needs  # The backbone needs less of a photo than any judge.

    @property
    def fingerprint(self) -> str:
        return f"{self.judge.fingerprint} {self._parts.digest} {self._reads_form}"

    @property
    def name(self) -> str:
        return self.judge.name

    @property
    def description(self) -> str:
        return self.judge.description


Fitted = VQARReward | JudgedReward  # what has a grade and a calibration to fit


def packaged_parts(**options: Any) -> VQARReward:
    """The fast reward with the grade for judges, and without its calibration, which is not that of any judge."""
    parts = VQARReward.from_pretrained(**options)
    parts.grade.load_state_dict(load_file(JUDGED_GRADE))
    parts.config.update({"logit_scale": 1.0, "logit_bias": 0.0, "thresholds": {}, "provenance": {}})
    return parts
