"""Is the policy growing gushing or monotonous? The audit's two measures, on its samples."""

from collections.abc import Sequence

import numpy as np
import torch
from transformers import Trainer

from vqar_reward.apps.audit import STRONG, variability
from vqar_reward.apps.audit.text_models import Embedder, Sentiment
from vqar_reward.captioning.prompts import MAX_NEW_TOKENS
from vqar_reward.data.images import Photo
from vqar_reward.runtime import batched
from vqar_trainers.captioners import Captioner
from vqar_trainers.core.trainer import through_forward

SAMPLES = 5  # for each photo, as many as COCO has
_BATCH = 8  # photos that are sampled at once, which bounds the memory


class Tone:
    def __init__(self, sentiment_model: str | None, embedding_model: str | None, device: torch.device) -> None:
        self._sentiment = Sentiment(sentiment_model, device) if sentiment_model else None
        self._embed = Embedder(embedding_model, device) if embedding_model else None

    def __call__(self, trainer: Trainer, captioner: Captioner, photos: Sequence[Photo]) -> list[dict[str, float]]:
        """Figures for each photo. Every process must call this, even with no photos."""
        groups = list(batched(_sample(trainer, captioner, photos), SAMPLES))
        columns = {}
        if self._sentiment:
            scores = self._sentiment([caption for group in groups for caption in group]).reshape(-1, SAMPLES)
            columns["eval_strong_sentiment"] = (np.abs(scores) > STRONG).mean(1)
        if self._embed:
            columns["eval_variability"] = variability.of_photos(groups, self._embed)[:, 0]
        return [{name: float(values[row]) for name, values in columns.items()} for row in range(len(photos))]


@torch.no_grad()
def _sample(trainer: Trainer, captioner: Captioner, photos: Sequence[Photo]) -> list[str]:
    length = getattr(trainer.args, "max_completion_length", None) or MAX_NEW_TOKENS
    temperature = getattr(trainer.args, "temperature", 1.0)
    generator = torch.Generator(captioner.device).manual_seed(0)  # Its own, so that watching does not change the run.

    def sample() -> list[str]:
        captions = []
        for batch in batched(photos, _BATCH):
            captions += captioner.sample(batch, SAMPLES, length, temperature, generator).texts
        return captions

    return through_forward(trainer, sample)
