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


def score_and_tag(
    reward: Scorer, photos: Iterable[tuple[str, Photo]], captions: pd.DataFrame
) -> tuple[pd.Series, dict[str, frozenset[str]]]:
    """Each caption's score, and each photo's best object labels."""
    tags: dict[str, frozenset[str]] = {}
    scores = pd.Series(0.0, captions.index)
    rows_of = captions.groupby("image").groups
    for batch in map(dict, batched(tqdm(photos, "Scoring photos", len(rows_of), delay=2), 32)):
        labels = as_tagger(reward).tag(list(batch.values()))
        tags |= {name: frozenset(row[:TAGS]) for name, row in zip(batch, labels, strict=True)}
        rows = captions.loc[[row for name in batch for row in rows_of[name]]]
        scores[rows.index] = reward.score([batch[name] for name in rows.image], rows.caption)
    return scores, tags


def write_captions(
    name: str, photos: Iterable[tuple[str, Photo]], min_length: int, device: torch.device
) -> pd.DataFrame:
    """Greedy captions of at least `min_length` tokens."""
    captioner, processor = load_captioner(name)
    captioner.to(device)
    lengths: dict = {"min_new_tokens": min_length, "max_new_tokens": min_length + MAX_NEW_TOKENS}
    rows: list[tuple[str, str]] = []
    for batch in map(dict, batched(tqdm(photos, "Captioning", delay=2), 8)):
        written, _ = generate(captioner, processor, list(batch.values()), 1, None, **lengths)
        rows += zip(batch, written, strict=True)
    return pd.DataFrame(rows, columns=["image", "caption"])
