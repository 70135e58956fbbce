"""Fit one head to ratings, with ranking losses within each photo and against hard negatives."""

import copy
import math
from collections.abc import Iterable
from typing import NamedTuple

import torch
from torch import Tensor
from torch.nn import functional as F

from vqar_reward.scorers.vqar.alignment import Evidence
from vqar_reward.scorers.vqar.config import TERMS
from vqar_reward.scorers.vqar.head import Head
from vqar_reward.stats.intervals import rows_by_photo
from vqar_reward.stats.logistic import fit_logistic
from vqar_reward.stats.metrics import spearman
from vqar_reward.training.settings import Settings

_BATCH = 256
_MIN_STEPS = 40  # in an epoch, so that a small table is not left untrained
_DIRECT_LEARNING_RATE = 3e-3


class Rated(NamedTuple):
    evidence: Evidence
    ratings: Tensor
    photos: Tensor  # a number for each row's photo
    weights: Tensor


class Preferences(NamedTuple):
    """Row by row, two captions of one photo."""

    better: Evidence
    worse: Evidence


def vote_weights(votes: Tensor) -> Tensor:
    """A pair weighs as much as its votes, up to the median.

    Crowd platforms give contested pairs more raters, and counting those in full would pull scores toward a half.
    """
    capped = votes.clamp(max=votes.median())
    return capped / capped.mean()


def rating_loss(logits: Tensor, ratings: Tensor, weights: Tensor, mse_weight: float, smoothing: float) -> Tensor:
    """Cross-entropy against each single vote, plus the squared error against the share of yes."""
    cross_entropy = F.binary_cross_entropy_with_logits(logits, ratings * (1 - smoothing) + smoothing / 2, weights)
    return cross_entropy + mse_weight * (weights * (logits.sigmoid() - ratings).square()).mean()


def ordered_pairs(rated: Rated) -> Tensor:
    """Rows (better, worse) for every two captions of one photo that people rated differently."""
    found = []
    for rows in map(torch.from_numpy, rows_by_photo(rated.photos.numpy())):
        ratings = rated.ratings[rows].cpu()
        found.append(rows[(ratings[:, None] > ratings).nonzero()])
    return torch.cat(found)


@torch.no_grad()
def start_head(head: Head, train: Rated, terms: list[str]) -> None:
    """Make a new head the best weighted sum of `terms` on a resample of the ratings, with no correction yet.

    Each member draws its own resample, so the members disagree where the ratings leave room.
    """
    values = train.evidence.terms
    used = values.new_tensor([name in terms for name in TERMS]) * (values.std(0) > 1e-6)
    head.term_mean.copy_(values.mean(0))
    head.term_scale.copy_(used / values.std(0).clamp(min=1e-6))
    rows = torch.randint(len(values), [len(values)])
    weights, bias = fit_logistic(((values - head.term_mean) * head.term_scale)[rows], train.ratings[rows])
    head.direct.weight.copy_(weights)
    head.direct.bias.fill_(bias)
    if terms:
        head.output.weight.zero_()
    else:
        head.forms.normal_(std=1 / head.forms.shape[1])


def fit_head(
    head: Head, word_vectors: Tensor, train: Rated, dev: Rated, negatives: Preferences | None, settings: Settings
) -> None:
    """Leave the head at the epoch with the best dev rho."""
    direct = list(head.direct.parameters())
    others = [weight for name, weight in head.named_parameters() if not name.startswith("direct.")]
    optimiser = torch.optim.Adam(others, settings.learning_rate)
    optimiser.add_param_group({"params": direct, "lr": _DIRECT_LEARNING_RATE})

    ordered = ordered_pairs(train)

    def ranking_loss(sides: Iterable[Evidence]) -> Tensor:
        better, worse = (head(side, word_vectors, settings.dropout) for side in sides)
        return F.softplus(worse - better).mean()

    def loss_of(rows: Tensor) -> Tensor:
        logits = head(train.evidence.rows(rows), word_vectors, settings.dropout)
        loss = rating_loss(
            logits, train.ratings[rows], train.weights[rows], settings.mse_weight, settings.label_smoothing
        )
        if len(ordered) and settings.ranking_weight:
            drawn = ordered[torch.randint(len(ordered), [_BATCH // 4])]
            loss = loss + settings.ranking_weight * ranking_loss(map(train.evidence.rows, drawn.T))
        if negatives is not None:
            drawn = torch.randint(len(negatives.better.terms), [_BATCH // 4])
            loss = loss + settings.negatives_weight * ranking_loss(side.rows(drawn) for side in negatives)
        return loss

    best_rho, best_epoch, best_state = -math.inf, 0, copy.deepcopy(head.state_dict())
    passes = math.ceil(_MIN_STEPS / math.ceil(len(train.ratings) / _BATCH))
    for epoch in range(settings.epochs):
        for rows in (rows for _ in range(passes) for rows in torch.randperm(len(train.ratings)).split(_BATCH)):
            optimiser.zero_grad()
            loss_of(rows).backward()
            torch.nn.utils.clip_grad_norm_(head.parameters(), 1.0)
            optimiser.step()
        with torch.no_grad():
            rho = spearman(head(dev.evidence, word_vectors).cpu().numpy(), dev.ratings.cpu().numpy())
        if rho > best_rho:
            best_rho, best_epoch, best_state = rho, epoch, copy.deepcopy(head.state_dict())
        elif epoch - best_epoch >= settings.patience:
            break
    head.load_state_dict(best_state)
