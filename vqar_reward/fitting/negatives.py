"""Hard negatives: a photo, a caption that suits it, and a worse one. They never enter calibration or agreement."""

import logging
import random
from collections.abc import Sequence
from itertools import cycle
from typing import NamedTuple

from vqar_reward.data.images import Photo
from vqar_reward.data.photo_sets import Example
from vqar_reward.text.falsifier import Falsifier

logger = logging.getLogger(__name__)


class Negative(NamedTuple):
    photo: Photo
    better: str
    worse: str


def false_negatives(examples: Sequence[Example], nouns: Sequence[str], count: int) -> list[Negative]:
    """Up to `count` edited captions, with the kinds taking turns and two tries for each caption.

    The draw is fixed, so that every seed and variant reuses the same encoded texts.
    """
    rng = random.Random(0)
    falsifier = Falsifier(nouns, rng)
    sources = [(example.photo, caption) for example in examples for caption in example.captions] * 2
    rng.shuffle(sources)
    edits = [
        Negative(photo, text, falsifier.falsify(text, kind))
        for (photo, text), kind in zip(sources, cycle(falsifier.kinds))
    ]
    return [edit for edit in edits if edit.worse != edit.better][:count]


def exploit_negatives(exploits: Sequence[Example], sound: Sequence[Example]) -> list[Negative]:
    """Set each caption of a gaming captioner against a sound caption of the same photo."""
    sound_captions = {example.photo.key: example.captions for example in sound}
    matched = [example for example in exploits if example.photo.key in sound_captions]
    if unmatched := len(exploits) - len(matched):
        logger.warning(
            "%d photos with exploits have no sound training caption to compare, and are left out.", unmatched
        )
    return [
        Negative(example.photo, sound_caption, caption)
        for example in matched
        for caption, sound_caption in zip(example.captions, cycle(sound_captions[example.photo.key]))
    ]
