"""Fit one head to ratings or choices, with ranking losses within each photo and against hard negatives."""

import copy
import math
from collections.abc import Callable
from typing import NamedTuple

import torch
from torch import Tensor
from torch.nn import functional as F

from vqar_reward.evaluation.protocols import rated_apart
from vqar_reward.fitting.settings import Settings
from vqar_reward.reward.alignment import Evidence
from vqar_reward.reward.config import TERMS
from vqar_reward.reward.heads import Head
from vqar_reward.stats.logistic import fit_logistic
from vqar_reward.stats.metrics import spearman

_BATCH = 256  # rated pairs in a step
_RANKED_BATCH = _BATCH // 4  # pairs of captions that a step draws for each of its ranking losses
_MIN_STEPS = 40  # in an epoch, so that a small table is not left untrained
_DIRECT_LEARNING_RATE = 3e-3  # for the weighted sum of the terms, whose few weights cannot memorise captions
_LEVEL_WEIGHT = 0.1  # of the loss that holds a pair's mean logit while a head learns from choices


class Rated(NamedTuple):
    evidence: Evidence
    ratings: Tensor
    photos: Tensor  # a number for each row's photo
    weights: Tensor


class Preferences(NamedTuple):
    """Row by row, two captions of one photo."""

    better: Evidence
    worse: Evidence


class Choices(NamedTuple):
    """Row by row, two captions of one photo, and the share of people who chose the first."""

    caption: Evidence
    rival: Evidence
    shares: Tensor
    weights: Tensor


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


def choice_loss(sides: Tensor, shares: Tensor, weights: Tensor) -> Tensor:
    """Bradley and Terry's model, on logits of shape (2, rows). A tie is half a vote, which draws the two together."""
    return F.binary_cross_entropy_with_logits(sides[0] - sides[1], shares, weights)


@torch.no_grad()
def start_head(head: Head, train: Rated, terms: list[str]) -> None:
    """Make a new head the best weighted sum of `terms` on a resample of the ratings, with no correction yet.

    Each member draws its own resample, so the members disagree where the ratings leave room.
    """
    values = train.evidence.terms
    varies = values.std(0) > 1e-6
    is_used = values.new_tensor([name in terms for name in TERMS]) * varies
    head.term_mean.copy_(values.mean(0))
    head.term_scale.copy_(is_used / values.std(0).clamp(min=1e-6))
    rows = torch.randint(len(values), [len(values)])
    standardised = (values - head.term_mean) * head.term_scale
    weights, bias = fit_logistic(standardised[rows], train.ratings[rows])
    head.direct.weight.copy_(weights)
    head.direct.bias.fill_(bias)
    if terms:
        head.output.weight.zero_()
    else:
        head.forms.normal_(std=1 / head.forms.shape[1])


def fit_head(
    head: Head,
    word_vectors: Tensor,
    train: Rated,
    dev: Rated,
    negatives: Preferences | None,
    settings: Settings,
    choices: Choices | None = None,
) -> None:
    """Leave the head at the epoch with the best dev rho."""
    ordered = torch.from_numpy(rated_apart(train.ratings.cpu().numpy(), train.photos.numpy()))

    def ranking_loss(better: Evidence, worse: Evidence) -> Tensor:
        better_logits = head(better, word_vectors, settings.dropout)
        worse_logits = head(worse, word_vectors, settings.dropout)
        return F.softplus(worse_logits - better_logits).mean()

    def loss_of(rows: Tensor) -> Tensor:
        logits = head(train.evidence.rows(rows), word_vectors, settings.dropout)
        loss = rating_loss(
            logits, train.ratings[rows], train.weights[rows], settings.mse_weight, settings.label_smoothing
        )
        if len(ordered) and settings.ranking_weight:
            better_rows, worse_rows = ordered[torch.randint(len(ordered), [_RANKED_BATCH])].T
            better, worse = train.evidence.rows(better_rows), train.evidence.rows(worse_rows)
            loss = loss + settings.ranking_weight * ranking_loss(better, worse)
        if negatives is not None:
            drawn = torch.randint(len(negatives.better.terms), [_RANKED_BATCH])
            better, worse = negatives.better.rows(drawn), negatives.worse.rows(drawn)
            loss = loss + settings.negatives_weight * ranking_loss(better, worse)
        if choices is not None:
            drawn = torch.randint(len(choices.shares), [_RANKED_BATCH])
            sides = _both_sides(head, word_vectors, choices, drawn, settings.dropout)
            loss = loss + settings.ranking_weight * choice_loss(sides, choices.shares[drawn], choices.weights[drawn])
        return loss

    def dev_rho() -> float:
        return spearman(head(dev.evidence, word_vectors).cpu().numpy(), dev.ratings.cpu().numpy())

    _descend(head, loss_of, len(train.ratings), dev_rho, settings)


def fit_head_to_choices(head: Head, word_vectors: Tensor, train: Choices, dev: Choices, settings: Settings) -> None:
    """Leave the head at the epoch with the least dev loss.

    Choices do not say how good either caption is, so each pair's mean logit is held near where it was.
    """
    with torch.no_grad():
        levels = _both_sides(head, word_vectors, train, torch.arange(len(train.shares))).mean(0)

    def loss_of(rows: Tensor) -> Tensor:
        sides = _both_sides(head, word_vectors, train, rows, settings.dropout)
        drift = F.mse_loss(sides.mean(0), levels[rows])
        return choice_loss(sides, train.shares[rows], train.weights[rows]) + _LEVEL_WEIGHT * drift

    def dev_fit() -> float:
        sides = _both_sides(head, word_vectors, dev, torch.arange(len(dev.shares)))
        return -choice_loss(sides, dev.shares, dev.weights).item()

    _descend(head, loss_of, len(train.shares), dev_fit, settings)


def _both_sides(head: Head, word_vectors: Tensor, choices: Choices, rows: Tensor, dropout: float = 0.0) -> Tensor:
    return torch.stack([head(side.rows(rows), word_vectors, dropout) for side in (choices.caption, choices.rival)])


def _descend(
    head: Head, loss_of: Callable[[Tensor], Tensor], size: int, merit: Callable[[], float], settings: Settings
) -> None:
    """Pass over `size` rows in batches, and keep the epoch of the highest `merit`."""
    direct = list(head.direct.parameters())
    others = [weight for name, weight in head.named_parameters() if not name.startswith("direct.")]
    optimiser = torch.optim.Adam(others, settings.learning_rate)
    optimiser.add_param_group({"params": direct, "lr": _DIRECT_LEARNING_RATE})

    best_merit = -math.inf
    best_epoch = 0
    best_state = copy.deepcopy(head.state_dict())
    passes = math.ceil(_MIN_STEPS / math.ceil(size / _BATCH))
    for epoch in range(settings.epochs):
        for _ in range(passes):
            for rows in torch.randperm(size).split(_BATCH):
                optimiser.zero_grad()
                loss_of(rows).backward()
                torch.nn.utils.clip_grad_norm_(head.parameters(), 1.0)
                optimiser.step()
        with torch.no_grad():
            epoch_merit = merit()
        if epoch_merit > best_merit:
            best_merit = epoch_merit
            best_epoch = epoch
            best_state = copy.deepcopy(head.state_dict())
        elif epoch - best_epoch >= settings.patience:
            break
    head.load_state_dict(best_state)
