"""Turn a reward's logits into probabilities for one set of raters, and choose its thresholds."""

import logging
from collections.abc import Sequence

import numpy as np
import pandas as pd
import torch
from scipy.special import expit, logit

from vqar_reward.data.labelled_claims import LabelledCaption
from vqar_reward.data.pairs import as_pairs
from vqar_reward.data.ratings import one_caption_per_photo, photo_keys, random_sample, require_both_classes
from vqar_reward.data.splits import photo_position
from vqar_reward.errors import InputError
from vqar_reward.evaluation import ordering
from vqar_reward.evaluation.claim_accuracy import judged_claims, unseen_by
from vqar_reward.evaluation.heldout import without_photos
from vqar_reward.fitting.fit_grade import fit_to_preferences
from vqar_reward.reward.judged import Fitted, JudgedReward
from vqar_reward.reward.model import VQARReward
from vqar_reward.scorers.gate import Gate
from vqar_reward.stats import metrics, risk_control
from vqar_reward.stats.intervals import MIN_PHOTOS
from vqar_reward.stats.logistic import fit_logistic
from vqar_reward.stats.thresholds import best_thresholds

logger = logging.getLogger(__name__)

_FOLDS = 5  # of the cross-validation that gives the figures after calibrating
_MIN_PAIRS_OF_A_KIND = 10  # Thresholds need so many accepted captions, and so many rejected ones.
_LEAST_COSINE_SLOPE = 1.0  # Cosines vary so little that scores then hardly do, but they keep their order.
_LEAST_SLOPE_IN_A_BAND = 0.25  # Doubtful captions all score much alike, so the slope among them may be noise.
_ROUNDING = 1e-4  # of a logit. The captions that lie right on the gate must pass in any batch.


def calibrate(
    reward: Fitted,
    ratings: pd.DataFrame,
    *,
    max_bad_share: float | None = None,
    confidence: float = 0.95,
    needs_thresholds: bool = True,
) -> dict[str, float]:
    """Refit the reward's temperature, bias and thresholds in place. The order of its scores does not change.

    Returns ECE and the Brier score before and after. The second pair is cross-validated by photo. Ratings that are
    too few to choose thresholds on are refused, or without `needs_thresholds` leave the reward with none.
    Only a random sample sets a threshold, and never pairs that a reward's opinion chose for rating.
    A judge has no `train`, so its grade is refitted here too.

    Args:
        max_bad_share: Also set the gate: the lowest threshold at which, with `confidence`, at most this share of the
            passing captions is bad. If the ratings show none, it raises and changes nothing. Without it, an earlier
            gate is removed.
    """
    if max_bad_share is not None:
        check_promise(max_bad_share, confidence)
    config = reward.config
    if needs_thresholds:
        ratings = _without_chosen_pairs(ratings)
    ratings, _ = without_photos(ratings, set(config.trained_photos) - set(config.calibration_photos))
    keys = set(photo_keys(ratings))
    sample = random_sample(ratings)
    shortage = _too_few_for_thresholds(sample)
    ratings = ratings if shortage else sample  # Training may have only chosen pairs, and still needs probabilities.
    require_both_classes(ratings, "the ratings to calibrate on")
    gate_figures: dict[str, float] = {}
    if max_bad_share is not None:
        gate_logit, gate_figures = _find_gate(reward, sample, max_bad_share, confidence)
    elif shortage and needs_thresholds:
        raise InputError(f"{shortage} Rate more photos.")
    logits = reward.logits(ratings.image, ratings.caption, progress=True)
    shares = ratings.rating.to_numpy()
    if len(ratings) > len(sample):
        scale, bias = _rising_slope_and_intercept(logits, shares, _LEAST_SLOPE_IN_A_BAND)
    else:
        scale, bias = _slope_and_intercept(logits, shares)
    if scale <= 0:
        raise InputError(
            f"The reward's scores do not rise with these {len(ratings)} ratings, so calibrating would reverse its "
            "order. Check that yes means a good caption, and add ratings of more photos."
        )
    if max_bad_share is None:
        remove_gate(reward)
    else:
        threshold = float(expit(scale * (gate_logit - _ROUNDING) + bias))
        _set_gate(reward, Gate(threshold, float(max_bad_share), float(confidence), int(gate_figures["gate_photos"])))
    config.logit_scale = scale * config.logit_scale
    config.logit_bias = scale * config.logit_bias + bias
    cosines = reward.baseline().raw_logits(*as_pairs(ratings.image, ratings.caption), progress=False)
    slope, intercept = _rising_slope_and_intercept(cosines, shares, _LEAST_COSINE_SLOPE)
    config.cosine_calibration = [slope, intercept]
    if shortage:
        logger.warning("Warning: the reward gets no thresholds, so `filter` will need --threshold. %s", shortage)
    config.thresholds = {} if shortage else best_thresholds(expit(scale * logits + bias), shares > 0.5)
    config.cosine_thresholds = {} if shortage else best_thresholds(expit(slope * cosines + intercept), shares > 0.5)
    if isinstance(reward, JudgedReward) and len(pairs := ordering.from_ratings(ratings)):
        fit_to_preferences(reward, pairs)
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
    return size | figures | gate_figures


def check_promise(max_bad_share: float, confidence: float) -> None:
    if not 0 < max_bad_share < 1:
        raise InputError(f"--max-bad-share lies between 0 and 1, such as 0.05 for 5%. It is {max_bad_share:g}.")
    if not 0.5 <= confidence < 1:
        raise InputError(f"--confidence is at least 0.5 and under 1, such as 0.95 for 95%. It is {confidence:g}.")


def remove_gate(reward: Fitted) -> None:
    """All fitting calls this. A gate's promise is about one reward's scores, and the raters that it was set on."""
    if reward.config.gate:
        logger.warning("The earlier gate does not carry over. `vqar-reward calibrate --max-bad-share` sets a new one.")
    reward.config.gate = {}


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
    remove_gate(reward)
    earlier_scale, earlier_bias = config.claim_calibration
    config.claim_calibration = [scale * earlier_scale, scale * earlier_bias + bias]
    config.provenance.pop("order", None)  # The grade reads these probabilities, so that figure no longer holds.
    config.calibration_photos = sorted({*table.key, *config.calibration_photos})
    config.trained_photos = sorted({*table.key, *config.trained_photos})
    size = {"claims": len(table), "photos": photos}
    config.provenance["claim_recalibration"] = size
    after = _cross_validated(logits, is_true, table.key.factorize()[0] % _FOLDS)
    return size | {"bias_before": (expit(logits) - is_true).mean(), "bias_after": np.nanmean(after - is_true)}


def _without_chosen_pairs(ratings: pd.DataFrame) -> pd.DataFrame:
    sample = random_sample(ratings)
    chosen = "`route` or an unfinished `rate --uncertain-first` chose"
    if sample.empty:
        raise InputError(
            f"Thresholds need a random sample of your captions, and {chosen} all of these. Rate such a sample, from a "
            "table with no `route` or `review_reason` column. These ratings suit `train` and `check-gate`."
        )
    if left_out := len(ratings) - len(sample):
        logger.warning("Left out %d pairs that %s, since thresholds need a random sample.", left_out, chosen)
    return sample


def _find_gate(
    reward: Fitted, sample: pd.DataFrame, max_bad_share: float, confidence: float
) -> tuple[float, dict[str, float]]:
    """Its threshold as a logit, and its figures. Photos that chose any of the reward's numbers do not count."""
    is_seen = photo_keys(sample).isin(reward.calibration.trained_photos)
    if is_seen.all():
        raise InputError(
            "A gate needs photos that the reward has not been trained or calibrated on, and these ratings have none. "
            "Rate other photos, or pass as --model the reward from before it was calibrated on these."
        )
    drawn = one_caption_per_photo(sample[~is_seen])
    logits = reward.logits(drawn.image, drawn.caption, progress=True)
    bad = drawn.rating.to_numpy() <= 0.5
    threshold = risk_control.lowest_safe_threshold(logits, bad, max_bad_share, confidence)
    if threshold is None:
        needed = risk_control.samples_needed(logits, bad, max_bad_share, confidence)
        if needed:
            fix = f"It takes about {round(needed, 2 - len(str(needed))):,} such photos or more. Rate more"
        else:
            fix = "Even the captions that score highest are bad too often. Train the reward on other ratings"
        raise InputError(
            f"Nothing is stored. The {len(drawn):,} photos that are new to the reward show no threshold at which, "
            f"with {100 * confidence:g}% confidence, at most {100 * max_bad_share:g}% of the passing captions are bad. "
            f"{fix}, or raise --max-bad-share. One caption for each photo is enough."
        )
    passes = logits >= threshold
    return threshold, {"gate_photos": len(drawn), "gate_passed": int(passes.sum()), "gate_bad": int(bad[passes].sum())}


def _set_gate(reward: Fitted, gate: Gate) -> None:
    earlier = reward.config.gate
    reward.config.gate = gate._asdict()
    if reward.calibration.gate is None:  # It shares its config with a reward that scores otherwise.
        reward.config.gate = earlier
        raise InputError("A gate is set on a reward as it is saved. Pass it with its form critic, and not unpadded.")


def _too_few_for_thresholds(ratings: pd.DataFrame) -> str | None:
    """What they lack, if anything."""
    photos = photo_keys(ratings).nunique()
    accepted = int((ratings.rating > 0.5).sum())
    rejected = len(ratings) - accepted
    if photos >= MIN_PHOTOS and min(accepted, rejected) >= _MIN_PAIRS_OF_A_KIND:
        return None
    return (
        f"Thresholds need ratings of {MIN_PHOTOS} photos, with {_MIN_PAIRS_OF_A_KIND} accepted and "
        f"{_MIN_PAIRS_OF_A_KIND} rejected captions, in a random sample. Such ratings to calibrate on have {photos}, "
        f"with {accepted} and {rejected}."
    )


def _rising_slope_and_intercept(values: np.ndarray, shares: np.ndarray, least_slope: float) -> tuple[float, float]:
    """A negative slope would reverse the scorer's order."""
    slope, intercept = _slope_and_intercept(values, shares)
    if slope >= least_slope:
        return slope, intercept
    return least_slope, float(logit(shares.mean()) - least_slope * values.mean())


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
