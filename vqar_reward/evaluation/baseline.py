"""The backbone's plain cosine, which costs nothing to use and which a reward has to beat."""

from collections.abc import Iterable

import numpy as np
import torch
from scipy.special import expit

from vqar_reward.data.images import ImageLike
from vqar_reward.data.pairs import as_pairs
from vqar_reward.reward import VQARReward


def cosines(reward: VQARReward, images: Iterable[ImageLike], captions: Iterable[str]) -> np.ndarray:
    chunks = reward.encoders.pairs(*as_pairs(images, captions))
    return torch.cat([(photos * texts).sum(1) for photos, texts, _ in chunks]).cpu().numpy()


def beside_cosine(reward: VQARReward, images: Iterable[ImageLike], captions: Iterable[str]) -> dict[str, np.ndarray]:
    """Scores from the reward, and from its backbone's cosine calibrated on the same ratings."""
    images, captions = list(images), list(captions)
    scale, bias = reward.config.cosine_calibration
    return {
        "reward": expit(reward.logits(images, captions, progress=True).astype(float)),
        "cosine": expit(scale * cosines(reward, images, captions).astype(float) + bias),
    }
