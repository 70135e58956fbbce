"""Fit a strict reward's probe to true and false claims, and its weight to people's ratings."""

from collections.abc import Sequence

import numpy as np
import pandas as pd
import torch
from sklearn.linear_model import LogisticRegression
from torch import Tensor
from torch.nn import functional as F

from vqar_reward.data.images import Photo
from vqar_reward.data.pairs import as_pairs
from vqar_reward.errors import InputError
from vqar_reward.runtime import inference
from vqar_reward.scorers.vqar.model import flattened
from vqar_reward.scorers.vqar.reward import VQARReward
from vqar_reward.scorers.vqar.truth import UNRELATED, all_true
from vqar_reward.stats.logistic import fit_logistic
from vqar_reward.text.claims import claim_texts
from vqar_reward.text.words import normalise
from vqar_reward.training.lessons import Lesson

_FOLDS = 4
_INVERSE_PENALTY = 3.0  # of the probe, on features whose squares sum to about two
_MARKED_TRUE_CLAIMS = 0.06
_RANKED_LESSONS = 60  # Three numbers need no more, and each text costs a pass through the backbone.
# For each kind of `Lesson.preferences`. A vague statement is true, so its loss to a caption counts least.
_RANKING_WEIGHTS = (0.25, 0.25, 0.08, 0.25)
_STEPS = 400

ClaimLogits = dict[tuple[str, str], float]  # by photo key and claim


def fit_truth(reward: VQARReward, lessons: Sequence[Lesson], ratings: pd.DataFrame) -> None:
    """`ratings` must be of photos that the heads did not learn from, or the heads would seem to need no help."""
    _fit_mix(reward, lessons[:_RANKED_LESSONS], _fit_probe(reward, lessons), ratings)


def _fit_probe(reward: VQARReward, lessons: Sequence[Lesson]) -> ClaimLogits:
    """Returns each claim's logit from a probe that never saw its photo."""
    rows = [(n, claim) for n, lesson in enumerate(lessons) for claim in lesson.claims]
    labels = [lessons[n].labels.get(claim) for n, claim in rows]
    known, true = np.array([label is not None for label in labels]), np.array([bool(label) for label in labels])
    folds, places = np.array([n % _FOLDS for n, _ in rows]), {row: at for at, row in enumerate(rows)}
    if any(len(set(true[known & (folds != fold)])) < 2 for fold in range(_FOLDS)):
        raise InputError("The verifier needs sound captions of more photos. Pass --captioned-photos or --statements.")
    twins = [
        [places.get((n, text), -1) for text in pair] for n, one in enumerate(lessons) for pair in one.twins + one.pleas
    ]
    pairs = np.array([pair for pair in twins if -1 not in pair], dtype=int).reshape(-1, 2)

    photos = [lessons[n].photo for n, _ in rows]
    states = reward.verifier.read(photos, [claim for _, claim in rows], progress=True).cpu().numpy()
    mean, spread = states.mean(0), (states.std(0) + 1e-6) * np.sqrt(states.shape[1] / 2)
    features = np.column_stack([(states - mean) / spread, np.ones(len(states))]).astype(np.float32)

    def weights(used: np.ndarray) -> np.ndarray:
        """A twin differs from its caption in the false detail alone, so their difference is a lesson too."""
        better, worse = pairs[used[pairs[:, 0]]].T
        values = np.concatenate([features[used & known], features[better] - features[worse]])
        targets = np.concatenate([true[used & known], np.ones(len(better), dtype=bool)])
        return LogisticRegression(C=_INVERSE_PENALTY, fit_intercept=False, max_iter=500).fit(values, targets).coef_[0]

    unseen = np.choose(folds, [features @ weights(folds != fold) for fold in range(_FOLDS)])
    slope = abs(fit_logistic(torch.tensor(unseen[known])[:, None], torch.tensor(true[known]).float())[0].item())
    # Statements are vague and easy, so the line is drawn by the captions wherever there are some.
    specific = np.array([any(claim in claim_texts(text) for text in lessons[n].captions) for n, claim in rows])
    cut = np.quantile(unseen[specific if specific.any() else known & true], _MARKED_TRUE_CLAIMS)
    *final, bias = weights(np.ones(len(rows), dtype=bool))
    with torch.no_grad():
        reward.truth.probe.weight.copy_(torch.tensor(slope * np.array(final) / spread))
        reward.truth.probe.bias.fill_(slope * (bias - cut - np.array(final) / spread @ mean))
    return {(photo.key, claim): slope * (z - cut) for photo, (_, claim), z in zip(photos, rows, unseen, strict=True)}


def _fit_mix(reward: VQARReward, lessons: Sequence[Lesson], unseen: ClaimLogits, ratings: pd.DataFrame) -> None:
    """Raters' pairs are mostly unrelated and say little about details, so each kind of preference counts as well."""
    rated = _evidence(reward, *as_pairs(ratings.image, ratings.caption), unseen)
    shares = torch.tensor(ratings.rating.to_numpy(), dtype=torch.float32, device=reward.device)
    ranked = []
    for weight, *kind in zip(_RANKING_WEIGHTS, *(lesson.preferences for lesson in lessons), strict=True):
        if any(kind):
            sides = ([[pair[side] for pair in pairs] for pairs in kind] for side in (0, 1))
            better, worse = (_evidence(reward, *flattened([one.photo for one in lessons], s), unseen) for s in sides)
            ranked.append((weight, better, worse))

    truth, line = reward.truth, torch.tensor([1.0, 0.0], device=reward.device, requires_grad=True)
    optimiser = torch.optim.Adam([truth.weight, truth.centre, truth.sharpness, line], 0.05)

    def logits(topic: Tensor, true: Tensor) -> Tensor:
        return line[0] * (topic + truth(topic, true)) + line[1]

    for _ in range(_STEPS):
        loss = F.binary_cross_entropy_with_logits(logits(*rated), shares)
        for weight, better, worse in ranked:
            loss = loss + weight * F.softplus(logits(*worse) - logits(*better)).mean()
        optimiser.zero_grad()
        loss.backward()
        optimiser.step()


def _evidence(
    reward: VQARReward, photos: list[Photo], captions: list[str], unseen: ClaimLogits
) -> tuple[Tensor, Tensor]:
    """Each pair's logits of being on topic and of being true. The second does not count where the first is low."""
    claims = list(map(claim_texts, captions))
    with inference(reward.device):
        topic = reward.best_topic(photos, list(map(normalise, captions)), claims, progress=True).mean(1)
    claims = [own if related else () for own, related in zip(claims, (topic > UNRELATED).tolist(), strict=True)]
    owners, texts = flattened(photos, claims)
    found = reward.claim_logits(owners, texts, progress=True).tolist()
    logits = [unseen.get((photo.key, text), logit) for photo, text, logit in zip(owners, texts, found, strict=True)]
    return topic, all_true(topic.new_tensor(logits), list(map(len, claims)))
