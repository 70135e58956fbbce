"""Fit how much a strict reward's verdicts add to its score, to people's ratings."""

from collections.abc import Sequence

import pandas as pd
import torch
from torch import Tensor
from torch.nn import functional as F

from vqar_reward.claims.splitting import split_claims
from vqar_reward.data.images import Photo
from vqar_reward.data.pairs import as_pairs, flattened
from vqar_reward.fitting.contrasts import Contrast
from vqar_reward.fitting.fit_studies import Studies
from vqar_reward.reward.model import VQARReward

# For each kind of `Contrast.preferences`. A vague statement is true, so its loss to a caption counts least.
_RANKING_WEIGHTS = (0.25, 0.25, 0.08, 0.25)
# Each step of Adam sees all the pairs, so these need only be enough for so few weights to settle.
_STEPS = 400
_LEARNING_RATE = 0.05


def fit_truth_weight(
    reward: VQARReward, contrasts: Sequence[Contrast], ratings: pd.DataFrame, studies: pd.DataFrame | None = None
) -> None:
    """Neither the heads nor the probes may have learned from these photos, or they would seem better than they are.

    Raters' pairs are mostly unrelated and say little about details, so each kind of preference counts as well,
    and so do the `studies` of generated captions, which together weigh as much as the `ratings`.
    """
    rated = _evidence(reward, *as_pairs(ratings.image, ratings.caption))
    shares = torch.tensor(ratings.rating.to_numpy(), dtype=torch.float32, device=reward.device)
    photos = [contrast.photo for contrast in contrasts]
    preferences = [contrast.preferences for contrast in contrasts]
    ranked = []
    for kind, weight in enumerate(_RANKING_WEIGHTS):
        pairs_by_photo = [photo_preferences[kind] for photo_preferences in preferences]
        if any(pairs_by_photo):
            better_texts = [[text for text, _ in pairs] for pairs in pairs_by_photo]
            worse_texts = [[text for _, text in pairs] for pairs in pairs_by_photo]
            better = _evidence(reward, *flattened(photos, better_texts))
            worse = _evidence(reward, *flattened(photos, worse_texts))
            ranked.append((weight, better, worse))

    bonus = reward.truth_bonus
    slope_and_intercept = torch.tensor([1.0, 0.0], device=reward.device, requires_grad=True)
    optimiser = torch.optim.Adam([bonus.weight, bonus.centre, bonus.sharpness, slope_and_intercept], _LEARNING_RATE)
    if studies is not None:
        study_loss = Studies(studies, reward.device)
        studied = _evidence(reward, study_loss.photos, study_loss.captions)
        optimiser.add_param_group({"params": [study_loss.slopes_and_offsets]})

    def logits(topic: Tensor, weakest: Tensor) -> Tensor:
        return slope_and_intercept[0] * (topic + bonus(topic, weakest)) + slope_and_intercept[1]

    for _ in range(_STEPS):
        loss = F.binary_cross_entropy_with_logits(logits(*rated), shares)
        if studies is not None:
            loss = loss + study_loss(logits(*studied)) / len(studies)
        for weight, better, worse in ranked:
            loss = loss + weight * F.softplus(logits(*worse) - logits(*better)).mean()
        optimiser.zero_grad()
        loss.backward()
        optimiser.step()


@torch.no_grad()
def _evidence(reward: VQARReward, photos: list[Photo], captions: list[str]) -> tuple[Tensor, Tensor]:
    """The two things that the bonus reads."""
    topic = reward.topic().of_captions(photos, captions).mean(1)
    claims = reward.truth_bonus.claims_that_count(list(map(split_claims, captions)), topic)
    return topic, reward.truth_bonus.weakest_claims(reward.verify(photos, claims, progress=True))
