"""Correct a reward's score by the ratings of further studies, each of which has its own raters and its own scale.

Such studies are small, so only a few weights learn: those of the heads' terms, and those of a strict reward's bonus.
"""

from collections.abc import Iterable
from typing import cast

import pandas as pd
import torch
from torch import Tensor, nn
from torch.nn import functional as F

from vqar_reward.data.pairs import as_pairs
from vqar_reward.reward.heads import Head
from vqar_reward.reward.model import VQARReward
from vqar_reward.text.words import normalise

# Each step of Adam sees all the ratings, so these need only be enough for so few weights to settle.
_STEPS = 400
_LEARNING_RATE = 0.05
_PENALTY = 2.0  # on the standardised correction
STUDY_WEIGHT = 2.0  # of a study's rating, beside one of the reward's own raters. More loses agreement with those.


class Studies(nn.Module):
    """Rows with an `image`, a `caption`, a `rating` from 0 to 1 and a `set`. Each set gets a slope and an offset."""

    def __init__(self, rows: pd.DataFrame, device: torch.device) -> None:
        super().__init__()
        self.photos, self.captions = as_pairs(rows.image, rows.caption)
        self._ratings = torch.tensor(rows.rating.to_numpy(), dtype=torch.float32, device=device)
        self._sets = torch.tensor(pd.factorize(rows.set)[0], device=device)
        self.slopes_and_offsets = nn.Parameter(torch.tensor([[1.0, 0.0]] * rows.set.nunique(), device=device))

    def forward(self, logits: Tensor) -> Tensor:
        """The cross-entropy, summed over the rows."""
        slopes, offsets = self.slopes_and_offsets[self._sets].T
        return F.binary_cross_entropy_with_logits(slopes * logits + offsets, self._ratings, reduction="sum")


def correct_heads(reward: VQARReward, studies: pd.DataFrame, ratings: pd.DataFrame) -> None:
    """`ratings` are by the reward's own raters. They hold the heads to their scale, on which its config rests."""
    study_loss = Studies(studies, reward.device)
    study_logits, study_terms = _logits_and_terms(reward, studies)
    logits, terms = _logits_and_terms(reward, ratings)
    shares = logits.new_tensor(ratings.rating.to_numpy())
    mean = terms.mean(0)
    spread = terms.std(0).clamp(min=1e-6)
    terms = (terms - mean) / spread
    study_terms = (study_terms - mean) / spread

    correction = torch.zeros(terms.shape[1], device=reward.device, requires_grad=True)
    optimiser = torch.optim.Adam([correction, study_loss.slopes_and_offsets], _LEARNING_RATE)
    for _ in range(_STEPS):
        loss = F.binary_cross_entropy_with_logits(logits + terms @ correction, shares, reduction="sum")
        loss = loss + STUDY_WEIGHT * study_loss(study_logits + study_terms @ correction)
        optimiser.zero_grad()
        (loss + _PENALTY * correction.square().sum()).backward()
        optimiser.step()

    slopes = correction.detach() / spread
    with torch.no_grad():
        # Each head has standardised the terms in its own way, and may have switched some off.
        for head in cast(Iterable[Head], reward.heads):
            is_used = head.term_scale > 0
            head.direct.weight.add_((slopes / head.term_scale).where(is_used, 0.0))
            head.direct.bias.add_((slopes * (head.term_mean - mean))[is_used].sum())


@torch.no_grad()
def _logits_and_terms(reward: VQARReward, rows: pd.DataFrame) -> tuple[Tensor, Tensor]:
    """The heads' logits with the form penalty, and the terms that they weigh."""
    photos, texts = as_pairs(rows.image, rows.caption.map(normalise))
    terms = torch.cat([reward.alignment(*chunk).terms for chunk in reward.backbone.pairs(photos, texts, progress=True)])
    topics = reward.topic().of_texts(photos, texts).mean(1)
    return topics + reward.form.penalty(reward.form.read(texts, reward.backbone)), terms
