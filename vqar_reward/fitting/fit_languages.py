"""Put the heads' logits for other languages on the scale of their logits for English."""

from collections.abc import Mapping, Sequence

import numpy as np

from vqar_reward.data.images import Photo
from vqar_reward.reward.model import VQARReward
from vqar_reward.reward.topic import OTHER_LANGUAGES
from vqar_reward.runtime import inference
from vqar_reward.text.language import ENGLISH
from vqar_reward.text.words import normalise


def fit_languages(reward: VQARReward, photos: Sequence[Photo], captions: Mapping[str, Sequence[str]]) -> None:
    """`captions` has, for English and each other language, the same true caption of every photo.

    Each language's line gives its captions the mean logit that the English ones have with their own photos, and the
    mean that they have with the other photos. A language that is not among them gets the line of all together.
    """
    reward.config.language_lines = {}
    means = {language: _own_and_other(reward, photos, texts) for language, texts in captions.items()}
    english = means.pop(ENGLISH)
    means[OTHER_LANGUAGES] = np.mean(list(means.values()), axis=0)
    reward.config.language_lines = {language: np.polyfit(pair, english, 1).tolist() for language, pair in means.items()}


def _own_and_other(reward: VQARReward, photos: Sequence[Photo], captions: Sequence[str]) -> np.ndarray:
    texts = list(map(normalise, captions))
    with inference(reward.device):
        by_photo = reward.topic().of_groups(photos, [texts] * len(photos))
    logits = np.array([heads.mean(1).tolist() for heads in by_photo])
    is_own = np.eye(len(photos), dtype=bool)
    return np.array([logits[is_own].mean(), logits[~is_own].mean()])
