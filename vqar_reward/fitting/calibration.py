"""Turn a reward's logits into probabilities for one set of raters, and choose its thresholds."""

import logging
from collections.abc import Sequence

import numpy as np
import pandas as pd
import torch
from scipy.special import expit, logit

from vqar_reward.data.labelled_claims import LabelledCaption
from vqar_reward.data.pairs import as_pairs
from vqar_reward.data.ratings import photo_keys, require_both_classes
from vqar_reward.data.splits import photo_position
from vqar_reward.errors import InputError
from vqar_reward.evaluation.claim_accuracy import judged_claims, unseen_by
from vqar_reward.evaluation.heldout import without_photos
from vqar_reward.reward.model import VQARReward
from vqar_reward.stats import metrics
from vqar_reward.stats.intervals import MIN_PHOTOS
from vqar_reward.stats.logistic import fit_logistic
from vqar_reward.stats.thresholds import best_thresholds

logger = logging.getLogger(__name__)

_FOLDS = 5  # of the cross-validation that gives the figures after calibrating
_MIN_PAIRS_OF_A_KIND = 10  # Thresholds need so many accepted captions, and so many rejected ones.
_LEAST_COSINE_SLOPE = 1.0  # Cosines vary so little that scores then hardly do, but they keep their order.


def calibrate(reward: VQARReward, ratings: pd.DataFrame, *, needs_thresholds: bool = True) -> dict[str, float]:
    """Refit the reward's temperature, bias and thresholds in place. The order of its scores does not change.

    Returns ECE and the Brier score before and after. The second pair is cross-validated by photo. Ratings that are
    too few to choose thresholds on are refused, or without `needs_thresholds` leave the reward with none.
    """
    config = reward.config
    ratings, _ = without_photos(ratings, set(config.trained_photos) - set(config.calibration_photos))
    require_both_classes(ratings, "the ratings to calibrate on")
    shortage = _too_few_for_thresholds(ratings)
    if shortage and needs_thresholds:
        raise InputError(f"{shortage} Rate more photos.")
    logits = reward.logits(ratings.image, ratings.caption, progress=True)
    shares = ratings.rating.to_numpy()
    scale, bias = _slope_and_intercept(logits, shares)
    if scale <= 0:
        raise InputError(
            f"The reward's scores do not rise with these {len(ratings)} ratings, so calibrating would reverse its "
            "order. Check that yes means a good caption, and add ratings of more photos."
        )
    config.logit_scale = scale * config.logit_scale
    config.logit_bias = scale * config.logit_bias + bias
    cosines = reward.baseline().raw_logits(*as_pairs(ratings.image, ratings.caption), progress=False)
    slope, intercept = _rising_slope_and_intercept(cosines, shares)
    config.cosine_calibration = [slope, intercept]
    if shortage:
        logger.warning("Warning: the reward gets no thresholds, so `filter` will need --threshold. %s", shortage)
    config.thresholds = {} if shortage else best_thresholds(expit(scale * logits + bias), shares > 0.5)
    config.cosine_thresholds = {} if shortage else best_thresholds(expit(slope * cosines + intercept), shares > 0.5)
    keys = set(photo_keys(ratings))
    config.calibration_photos = sorted(keys.union(config.calibration_photos))
    config.trained_photos = sorted(keys.union(config.trained_photos))

    folds = (ratings.image.map(photo_position).rank(method="dense") % _FOLDS).to_numpy()
    scores = {"before": expit(logits), "after": _cross_validated(logits, shares, folds)}
    figures = {}
    for metric in (metrics.ece, metrics.brier):
        for when in scores:
            figures[f"{metric.__name__}_{when}"] = metric(scores[when], shares)
    size = {"pairs": len(ratings), "photos": len(keys)}
    config.provenance["recalibration"] = size
    return size | figures


def calibrate_claims(reward: VQARReward, claims: Sequence[LabelledCaption]) -> dict[str, float]:
    """Refit the probabilities of claims in place. Returns their bias, the mean score minus the share that are true."""
    config = reward.config
    if not reward.checks_truth:
        raise InputError(f"Labelled claims calibrate a verifier, and {reward.name} has none. Pass --model strict.")
    table = judged_claims(reward, unseen_by(claims, set(config.trained_photos) - set(config.calibration_photos)))
    if (photos := table.key.nunique()) < MIN_PHOTOS:
        raise InputError(f"Calibrating needs labelled claims about {MIN_PHOTOS} photos, and got {photos}. Label more.")
    logits = table.logit.to_numpy()
    is_true = table.true.to_numpy(float)
    scale, bias = _slope_and_intercept(logits, is_true)
    if scale <= 0:
        raise InputError(f"The reward's scores do not rise with these {len(table)} labels. Check them, or add more.")
    earlier_scale, earlier_bias = config.claim_calibration
    config.claim_calibration = [scale * earlier_scale, scale * earlier_bias + bias]
    config.provenance.pop("order", None)  # The grade reads these probabilities, so that figure no longer holds.
    config.calibration_photos = sorted({*table.key, *config.calibration_photos})
    config.trained_photos = sorted({*table.key, *config.trained_photos})
    size = {"claims": len(table), "photos": photos}
    config.provenance["claim_recalibration"] = size
    after = _cross_validated(logits, is_true, table.key.factorize()[0] % _FOLDS)
    return size | {"bias_before": (expit(logits) - is_true).mean(), "bias_after": np.nanmean(after - is_true)}


def _too_few_for_thresholds(ratings: pd.DataFrame) -> str | None:
    """What they lack, if anything."""
    photos = photo_keys(ratings).nunique()
    accepted = int((ratings.rating > 0.5).sum())
    rejected = len(ratings) - accepted
    if photos >= MIN_PHOTOS and min(accepted, rejected) >= _MIN_PAIRS_OF_A_KIND:
        return None
    return (
        f"Thresholds need ratings of {MIN_PHOTOS} photos, with {_MIN_PAIRS_OF_A_KIND} accepted and "
        f"{_MIN_PAIRS_OF_A_KIND} rejected captions. The ratings to calibrate on have {photos}, with {accepted} and "
        f"{rejected}."
    )


def _rising_slope_and_intercept(cosines: np.ndarray, shares: np.ndarray) -> tuple[float, float]:
    """A negative slope would reverse the baseline, and a reward would then be compared with something else."""
    slope, intercept = _slope_and_intercept(cosines, shares)
    if slope >= _LEAST_COSINE_SLOPE:
        return slope, intercept
    return _LEAST_COSINE_SLOPE, float(logit(shares.mean()) - _LEAST_COSINE_SLOPE * cosines.mean())


def _slope_and_intercept(values: np.ndarray, shares: np.ndarray) -> tuple[float, float]:
    slope, intercept = fit_logistic(torch.tensor(values)[:, None], torch.tensor(shares))
    return slope.item(), intercept


def _cross_validated(logits: np.ndarray, shares: np.ndarray, folds: np.ndarray) -> np.ndarray:
    scores = np.full(len(logits), np.nan)
    for fold in np.unique(folds):
        held_out = folds == fold
        if not held_out.all() and 0 < shares[~held_out].mean() < 1:
            scale, bias = _slope_and_intercept(logits[~held_out], shares[~held_out])
            scores[held_out] = expit(scale * logits[held_out] + bias)
    return scores
