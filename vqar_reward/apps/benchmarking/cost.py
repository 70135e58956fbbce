"""What a scorer costs on pairs that no cache holds."""

import random
import time
from collections.abc import Mapping, Sequence
from string import ascii_lowercase

from vqar_reward.data.images import Photo
from vqar_reward.scorers.scorer import Scorer

# The timed sample is small, since no cache helps with it.
PHOTOS = 6
CAPTIONS = 5  # of each photo


def seconds_a_pair(scorer: Scorer, captions_by_photo: Mapping[str, Sequence[str]]) -> float:
    """Timing the sets themselves would flatter whichever scorer finds their features cached, by another or on disk."""
    rng = random.Random()  # A random pixel and a random word make a pair that no earlier run has met.
    photos = []
    captions = []
    for path, texts in captions_by_photo.items():
        picture = Photo(path).open().copy()
        picture.putpixel((0, 0), tuple(rng.randbytes(3)))
        photos += [Photo(picture)] * len(texts)
        for text in texts:
            random_word = "".join(rng.choices(ascii_lowercase, k=4))
            captions.append(f"{random_word} {text}")
    start = time.perf_counter()
    scorer.logits(photos, captions)
    return (time.perf_counter() - start) / len(captions)
