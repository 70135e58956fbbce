"""A reward's scores beside the free baseline's."""

from collections.abc import Sequence

import numpy as np
from scipy.special import expit

from vqar_reward.data.images import ImageLike
from vqar_reward.scorers.base import Scorer


def beside_cosine(reward: Scorer, images: Sequence[ImageLike], captions: Sequence[str]) -> dict[str, np.ndarray]:
    """In float64, in which high scores do not round to a tie."""
    scorers = {"reward": reward, "cosine": reward.ability("baseline")()}
    return {name: expit(one.logits(images, captions, progress=True).astype(float)) for name, one in scorers.items()}
