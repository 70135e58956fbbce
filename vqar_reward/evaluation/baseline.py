"""A reward's scores beside the free baseline's."""

from collections.abc import Sequence
from functools import cache
from typing import Any

import numpy as np
from scipy.special import expit

from vqar_reward.data.images import ImageLike
from vqar_reward.scorers.base import Scorer
from vqar_reward.scorers.loading import load_reward


def cosine_for(reward: Scorer, **options: Any) -> Scorer:
    """That of its own backbone, or for a scorer that has none, that of the packaged rewards', loaded with `options`."""
    return reward.ability("baseline")() if reward.can("baseline") else _packaged_cosine(**options)


def beside_cosine(reward: Scorer, images: Sequence[ImageLike], captions: Sequence[str]) -> dict[str, np.ndarray]:
    """In float64, in which high scores do not round to a tie."""
    scorers = {"reward": reward, "cosine": cosine_for(reward)}
    logits = {name: one.logits(images, captions, progress=True) - one.midpoint for name, one in scorers.items()}
    return {name: expit(values.astype(float)) for name, values in logits.items()}


@cache
def _packaged_cosine(**options: Any) -> Scorer:
    return load_reward("cosine", **options)
