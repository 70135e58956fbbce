"""A reward's scores beside the free baseline's."""

from collections.abc import Sequence
from functools import cache
from typing import Any

import numpy as np
from scipy.special import expit

from vqar_reward.data.images import ImageLike
from vqar_reward.registry import load_reward
from vqar_reward.scorers.scorer import Scorer


def cosine_for(reward: Scorer, **options: Any) -> Scorer:
    """That of its own backbone, or for a scorer that has none, that of the packaged rewards', loaded with `options`."""
    return reward.baseline() or _packaged_cosine(**options)


def beside_cosine(reward: Scorer, images: Sequence[ImageLike], captions: Sequence[str]) -> dict[str, np.ndarray]:
    scorers = {"reward": reward, "cosine": cosine_for(reward)}
    return {name: exact_scores(scorer, images, captions) for name, scorer in scorers.items()}


def exact_scores(scorer: Scorer, images: Sequence[ImageLike], captions: Sequence[str]) -> np.ndarray:
    """In float64, in which high scores do not round to a tie."""
    logits = scorer.logits(images, captions, progress=True) - scorer.midpoint
    return expit(logits.astype(float))


@cache
def _packaged_cosine(**options: Any) -> Scorer:
    return load_reward("cosine", **options)
