"""What an audit can add where the photos are at hand."""

from collections.abc import Iterable

import pandas as pd
import torch
from tqdm.auto import tqdm

from vqar_reward.captioning.generation import generate
from vqar_reward.captioning.loading import load_captioner
from vqar_reward.captioning.prompts import MAX_NEW_TOKENS
from vqar_reward.data.images import Photo
from vqar_reward.runtime import batched
from vqar_reward.scorers.capabilities import as_tagger
from vqar_reward.scorers.scorer import Scorer

TAGS = 5  # for each photo
# These bound how many photos are in memory at once.
_SCORING_BATCH = 32
_CAPTIONING_BATCH = 8


def score_and_tag(
    reward: Scorer, photos: Iterable[tuple[str, Photo]], captions: pd.DataFrame
) -> tuple[pd.Series, dict[str, frozenset[str]]]:
    """Each caption's score, and each photo's best object labels."""
    tags: dict[str, frozenset[str]] = {}
    scores = pd.Series(0.0, captions.index)
    rows_of = captions.groupby("image").groups
    for batch in batched(tqdm(photos, "Scoring photos", len(rows_of), delay=2), _SCORING_BATCH):
        photo_by_name = dict(batch)
        labels = as_tagger(reward).tag(list(photo_by_name.values()))
        for name, photo_labels in zip(photo_by_name, labels, strict=True):
            tags[name] = frozenset(photo_labels[:TAGS])
        rows = captions.loc[[row for name in photo_by_name for row in rows_of[name]]]
        scores[rows.index] = reward.score([photo_by_name[name] for name in rows.image], rows.caption)
    return scores, tags


def write_captions(
    name: str, photos: Iterable[tuple[str, Photo]], min_length: int, device: torch.device
) -> pd.DataFrame:
    """Greedy captions of at least `min_length` tokens."""
    captioner, processor = load_captioner(name)
    captioner.to(device)
    lengths: dict = {"min_new_tokens": min_length, "max_new_tokens": min_length + MAX_NEW_TOKENS}
    rows: list[tuple[str, str]] = []
    for batch in batched(tqdm(photos, "Captioning", delay=2), _CAPTIONING_BATCH):
        photo_by_name = dict(batch)
        captions, _ = generate(captioner, processor, list(photo_by_name.values()), 1, None, **lengths)
        rows += zip(photo_by_name, captions, strict=True)
    return pd.DataFrame(rows, columns=["image", "caption"])
