"""The last stage of packaged_reward.sh: the rewards' lines for other languages, and the grade for judges.

python recipes/packaged_additions.py runs/packaged data/coco/val2017
"""

import argparse
from collections.abc import Sequence
from pathlib import Path

import numpy as np
import pandas as pd
from safetensors.torch import save_file

from vqar_reward import Claim, ClaimVerifier, Photo, Verdict, VQARReward, load_grades
from vqar_reward.claims.splitting import split_claims
from vqar_reward.fitting.fit_grade import fit_to_labels
from vqar_reward.fitting.fit_languages import fit_languages
from vqar_reward.reward.grade import Grade
from vqar_reward.reward.judged import JudgedReward
from vqar_reward.scorers.questions import CERTAIN

LABELS = Path(__file__).parents[1] / "benchmarks" / "labels"


class StandIn(ClaimVerifier):
    """Gives only what a judge does, which is how likely each claim is. Of an added detail it knows the truth."""

    fingerprint = "stand-in"

    def __init__(self, strict: VQARReward, labels: pd.DataFrame) -> None:
        self._strict = strict
        self._known = {}
        for row in labels[labels.added.isin(["true", "false"])].itertuples():
            added = split_claims(row.caption)[-1]
            self._known[Photo(row.image).key, added.text] = CERTAIN if row.added == "true" else -CERTAIN

    def verify(
        self, photos: Sequence[Photo], claims: Sequence[Sequence[Claim]], progress: bool = False
    ) -> list[list[Verdict]]:
        return [
            [Verdict(claim, self._known.get((photo.key, claim.text), logit)) for claim, logit, *_ in verdicts]
            for photo, verdicts in zip(photos, self._strict.verify(photos, claims, progress), strict=True)
        ]

    def raw_logits(self, photos: list[Photo], captions: list[str], progress: bool) -> np.ndarray:
        raise NotImplementedError("Fitting a grade needs no score.")


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("packaged", type=Path)
    parser.add_argument("images", type=Path)
    args = parser.parse_args()
    fast = VQARReward.from_pretrained(args.packaged, feature_cache="runs/features")
    strict = VQARReward.from_pretrained(args.packaged / "strict", feature_cache="runs/features").share_backbone(fast)

    translations = pd.read_json(LABELS / "translations.jsonl", lines=True)
    photos = [Photo(args.images / name) for name in translations.pop("image")]
    for reward, folder in ((fast, args.packaged), (strict, args.packaged / "strict")):
        fit_languages(reward, photos, translations.to_dict("list"))
        reward.config.save_pretrained(folder)

    labels = load_grades(sorted(LABELS.glob("grades/train-*.jsonl")), args.images)
    fast.grade = Grade(fast.config).to(fast.device)
    fit_to_labels(JudgedReward(StandIn(strict, labels), "", fast), labels)
    (args.packaged / "judged").mkdir(exist_ok=True)
    save_file(fast.grade.state_dict(), args.packaged / "judged" / "grade.safetensors")


if __name__ == "__main__":
    main()
