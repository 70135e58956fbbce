"""Fit a reward's grade. Its weights are corrected from where they stand, so few labels do no harm."""

import numpy as np
import pandas as pd
import torch
from torch import Tensor

from vqar_reward.data.pairs import as_pairs
from vqar_reward.data.splits import photo_position
from vqar_reward.errors import InputError
from vqar_reward.evaluation import ordering
from vqar_reward.reward.grade import COUNTED_TERMS, ERRORS, GRADE_TERMS, as_facts, fact_terms, grade_terms
from vqar_reward.reward.grade_evidence import GradeEvidence
from vqar_reward.reward.judged import Fitted
from vqar_reward.scorers.estimates import BEST_GRADE, WORST_GRADE, Estimates
from vqar_reward.stats.bradley_terry import fit_bradley_terry
from vqar_reward.stats.ridge import ridge_correction

MOST_CAPTIONS = 50_000  # Their terms are held in memory, at about 30 kB a caption.
_FOLDS = 5  # The grade's weights learn from counts that were fitted without each caption's fold.
# Penalties on standardised weights, and how many graded captions an addition counts as. Cross-validation on the
# packaged rewards' training photos chose them.
_COUNT_PENALTY = 1.0
_STATE_PENALTY = 2000.0
_GRADE_PENALTY = 5.0
_ADDITION_WEIGHT = 4.0
# Three of the four kinds of addition are for the worse, so a true detail counts as much as those together.
_TRUE_DETAIL_WEIGHT = 3.0
_TYPICAL_WORDS = 20  # A caption of this length has a weight of one. A longer one's counts are noisier.
_BORROWING_GROUP = 4  # Every fourth group lends a caption to another photo.
_SIGNS = dict.fromkeys([*ERRORS, "filler"], -1) | {"form_penalty": 1}  # No data may make a fault pay.
_LEAST_SPREAD = 1e-3  # for a term that never varies


def fit_to_preferences(reward: Fitted, pairs: pd.DataFrame) -> None:
    """From pairs as `ordering` makes them. The grades keep their mean and their spread, or if new, fill the scale."""
    pairs = _at_most(pairs, MOST_CAPTIONS // 2)
    captions, pair_rows = ordering.distinct_captions(pairs)
    evidence = _evidence(reward, captions)
    on_device = evidence.to(reward.device)
    earlier = Estimates(*reward.grade(on_device).cpu().numpy().T).grade
    logits = _fit_weights(reward, grade_terms(evidence, reward.grade.facts(on_device).cpu()), pair_rows, pairs)
    mean = earlier.mean()
    spread = earlier.std()
    if not spread:  # The scale then spans two standard deviations each way.
        mean = (BEST_GRADE + WORST_GRADE) / 2
        spread = (BEST_GRADE - WORST_GRADE) / 4
    slope = spread / (logits.std() or 1.0)
    reward.grade.line.copy_(torch.tensor([slope, mean - slope * logits.mean()]))


def fit_to_labels(reward: Fitted, labels: pd.DataFrame) -> None:
    """From what `load_grades` read: first the counts of facts, and then the grade and its scale."""
    graded = labels[labels.added.isna()]
    if graded.image.nunique() < 2 * _FOLDS:
        raise InputError(
            f"The grade needs graded captions of {2 * _FOLDS} photos outside the test split, and has "
            f"{graded.image.nunique()}. Grade more."
        )
    graded = pd.concat([graded, _borrowed(graded)], ignore_index=True)
    additions = ordering.from_additions(labels)
    additions["weight"] = np.where(additions.share == 1, _TRUE_DETAIL_WEIGHT, 1.0)
    pairs = pd.concat([ordering.from_ranks(graded), additions])
    if pairs.empty:
        raise InputError("No photo has two captions that are graded apart. Grade several captions of each.")

    # Paired with itself, a graded caption gets its row among the others.
    self_pairs = graded.assign(rival_image=graded.image, rival=graded.caption)
    captions, rows = ordering.distinct_captions(pd.concat([self_pairs, pairs]))
    graded_rows = rows[: len(graded), 0]
    pair_rows = rows[len(graded) :]
    addition_rows = pair_rows[len(pairs) - len(additions) :]
    evidence = _evidence(reward, captions)
    folds = (captions.image.map(photo_position).rank(method="dense") % _FOLDS).to_numpy()

    kinds = labels.added.dropna().to_numpy()
    unseen_facts = _fit_facts(reward, evidence, folds, graded, graded_rows, kinds, addition_rows)
    logits = _fit_weights(reward, grade_terms(evidence, unseen_facts), pair_rows, pairs)
    slope, intercept = np.polyfit(logits[graded_rows], graded.grade, 1)
    if not slope > 0:
        raise InputError("The grades fall as the ranks get better. Give the best caption rank 1 and the highest grade.")
    reward.grade.line.copy_(torch.tensor([slope, intercept]))
    reward.config.counts_facts = True


def _at_most(pairs: pd.DataFrame, count: int) -> pd.DataFrame:
    """Whole groups, drawn at random. More would not move so few weights."""
    sizes = pairs.groupby("group").size().sample(frac=1, random_state=0)
    return pairs[pairs.group.isin(sizes.index[sizes.cumsum() <= count])]


def _borrowed(graded: pd.DataFrame) -> pd.DataFrame:
    """Some captions under another photo, where all that they tell is false. Captioners' own are seldom so wrong."""
    lent = graded.groupby("group").sample(1, random_state=0).iloc[::_BORROWING_GROUP]
    other_photo = {column: np.roll(lent[column], 1) for column in ("image", "group")}
    last_rank = graded["rank"].max() + 1
    wrong = lent.assign(true_facts=0.0, false_facts=lent.true_facts + lent.false_facts, grade=WORST_GRADE)
    return wrong.assign(rank=last_rank, **other_photo)[lent.image.to_numpy() != other_photo["image"]]


def _fit_facts(
    reward: Fitted,
    evidence: GradeEvidence,
    folds: np.ndarray,
    graded: pd.DataFrame,
    graded_rows: np.ndarray,
    addition_kinds: np.ndarray,
    addition_rows: np.ndarray,
) -> Tensor:
    """Correct the counts, and return every caption's facts from a correction that never saw its photo."""
    terms = fact_terms(evidence).double().numpy()
    words = evidence.counted("words").numpy()
    labelled = np.column_stack([graded.true_facts, graded.false_facts, graded.filler * words[graded_rows]])

    # An addition tells how the counts change: by one fact, or by its own words of filler.
    longer, before = addition_rows.T
    is_filler = np.isin(addition_kinds, ["filler", "paraphrase"])
    added_words = words[longer] - words[before]
    changes = np.column_stack([addition_kinds == "true", addition_kinds == "false", is_filler * added_words])

    features = np.concatenate([terms[graded_rows], terms[longer] - terms[before]])
    start = reward.grade.fact_weights.cpu().double().numpy().T
    residuals = np.concatenate([labelled, changes]) - features @ start
    caption_weights = 2 * _TYPICAL_WORDS / (words[graded_rows] + _TYPICAL_WORDS)
    weights = np.concatenate([caption_weights, np.full(len(longer), _ADDITION_WEIGHT)])
    is_count = np.arange(terms.shape[1]) < COUNTED_TERMS
    penalties = np.where(is_count, _COUNT_PENALTY, _STATE_PENALTY) * _widened(reward.grade.fact_spreads, terms) ** 2

    row_folds = folds[np.concatenate([graded_rows, longer])]
    unseen = np.empty((len(terms), start.shape[1]))
    for fold in np.unique(folds):
        others = row_folds != fold
        correction = ridge_correction(features[others], residuals[others], weights[others], penalties)
        unseen[folds == fold] = terms[folds == fold] @ (start + correction)
    final = start + ridge_correction(features, residuals, weights, penalties)
    reward.grade.fact_weights.copy_(torch.from_numpy(final.T))
    return as_facts(torch.from_numpy(unseen).float(), evidence)


def _fit_weights(reward: Fitted, terms: Tensor, pair_rows: np.ndarray, pairs: pd.DataFrame) -> np.ndarray:
    """Correct the weights by which caption of each pair is preferred. Returns each caption's logit."""
    values = terms.double().numpy()
    differences = values[pair_rows[:, 0]] - values[pair_rows[:, 1]]
    spreads = _widened(reward.grade.spreads, np.concatenate([differences, -differences]))
    weights = fit_bradley_terry(
        differences,
        pairs.share.to_numpy(float),
        pairs.weight.to_numpy(float),
        start=reward.grade.weights.cpu().double().numpy(),
        penalties=_GRADE_PENALTY * spreads**2,
        signs=np.array([_SIGNS.get(name, 0) for name in GRADE_TERMS]),
    )
    reward.grade.weights.copy_(torch.from_numpy(weights))
    return values @ weights


def _widened(spreads: Tensor, terms: np.ndarray) -> np.ndarray:
    """Raise the stored `spreads` to those of `terms`, and return them."""
    widest = np.maximum(spreads.cpu().numpy(), terms.std(0).clip(min=_LEAST_SPREAD))
    spreads.copy_(torch.from_numpy(widest))
    return widest


def _evidence(reward: Fitted, captions: pd.DataFrame) -> GradeEvidence:
    if len(captions) > MOST_CAPTIONS:
        raise InputError(
            f"The grade learns from {MOST_CAPTIONS:,} captions at most, not {len(captions):,}. Pass fewer."
        )
    return reward.grade_evidence(*as_pairs(captions.image, captions.caption), progress=True)
