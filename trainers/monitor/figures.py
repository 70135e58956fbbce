"""The monitor's figures, as pure functions of scored pairs."""

import math
from collections.abc import Sequence
from typing import NamedTuple

import numpy as np
from scipy.special import expit

from vqar_reward.claims.verdicts import shares
from vqar_reward.data.images import ImageLike
from vqar_reward.scorers.capabilities import KnowsItsTrainingCaptions
from vqar_reward.scorers.claim_verifier import as_verifier
from vqar_reward.scorers.estimates import FACTS
from vqar_reward.scorers.scorer import Scorer
from vqar_reward.stats import metrics, reweighting
from vqar_reward.text import health
from vqar_reward.text.words import words

MIN_EFFECTIVE_PAIRS = 50  # On fewer, a reweighted figure would be mostly noise.
# The annotations' counts of objects, and the key under which each is logged.
OF_OBJECTS = {"chair_s": "eval_chair_s", "chair_i": "eval_chair", "object_recall": "eval_object_recall"}


class Pair(NamedTuple):
    """What the reward makes of one pair. Processes exchange lists of these."""

    caption: str
    logit: float  # of its score
    place: np.ndarray  # of the caption among the reward's training captions, in standard deviations; or empty
    reward: float = math.nan  # its grade, for a caption that the policy wrote


def assess(reward: Scorer, photos: Sequence[ImageLike], captions: Sequence[str]) -> list[Pair]:
    logits = reward.logits(photos, captions, progress=True) - reward.midpoint
    places = np.empty((len(logits), 0))
    if isinstance(reward, KnowsItsTrainingCaptions):
        places = reward.caption_places(captions)
    return list(map(Pair, captions, logits.tolist(), places))


def count_claims(counter: Scorer, pairs: Sequence[tuple[ImageLike, str]]) -> list[dict[str, float]]:
    """Each caption's claims and facts by a verifier's `by_claims()`, with its grade or its tally."""
    photos = [photo for photo, _ in pairs]
    captions = [caption for _, caption in pairs]
    rows = []
    estimates = counter.estimates(photos, captions).rows()
    for verdicts, estimated in zip(as_verifier(counter).verdicts(photos, captions), estimates, strict=True):
        true, false = shares(verdicts).sum(0).tolist()
        facts = {name: estimated[name] for name in FACTS if name in estimated}
        rows.append({counter.kind: estimated["grade"], **facts, "true_claims": true, "false_claims": false})
    return rows


def scores(pairs: Sequence[Pair]) -> np.ndarray:
    return expit([pair.logit for pair in pairs])


def of_heldout(rated: Sequence[Pair], ratings: np.ndarray) -> dict[str, float]:
    measures = metrics.spearman, metrics.ece, metrics.brier
    return {f"heldout/{measure.__name__}": measure(scores(rated), ratings) for measure in measures}


def of_reweighted(rated: Sequence[Pair], ratings: np.ndarray, written: Sequence[Pair]) -> dict[str, float]:
    """Rho and ECE on the rated pairs that are like the policy's, in wording and in score, if enough are."""
    rated_features = np.array([[*pair.place, pair.logit] for pair in rated])
    written_features = np.array([[*pair.place, pair.logit] for pair in written])
    weights, effective_pairs = reweighting.importance_weights(rated_features, written_features)
    figures = {"reweighted/effective_pairs": effective_pairs}
    if effective_pairs >= MIN_EFFECTIVE_PAIRS:
        figures["reweighted/spearman"] = reweighting.weighted_spearman(scores(rated), ratings, weights)
        figures["reweighted/ece"] = metrics.ece(scores(rated), ratings, weights)
    return figures


def of_captions(written: Sequence[Pair]) -> dict[str, float]:
    captions = [pair.caption for pair in written]
    by_caption = {
        "eval_reward": [pair.reward for pair in written],
        "eval_score": scores(written),
        "eval_words": [len(words(caption)) for caption in captions],
        "eval_repetition": list(map(health.repeats_a_phrase, captions)),
        "eval_cut_off": list(map(health.is_cut_off, captions)),
    }
    figures = {name: float(np.asarray(values).mean()) for name, values in by_caption.items()}
    figures["eval_diversity"] = health.diversity(captions)
    centre = np.mean([pair.place for pair in written], axis=0)
    if centre.size:
        figures["eval_drift"] = float(np.linalg.norm(centre))
    return figures
