"""The arguments of `score`, as matching lists of photos and captions."""

import os
from collections.abc import Callable, Iterable, Mapping, Sequence
from typing import Any

import numpy as np
import torch

from vqar_reward.data.images import Photo
from vqar_reward.errors import InputError
from vqar_reward.text.words import checked


def as_pairs(images: Any, captions: Any) -> tuple[list[Photo], list[str]]:
    if isinstance(captions, str) or not isinstance(captions, Iterable):
        captions = [captions]
    texts = list(map(checked, captions))
    if _is_one_image(images):
        return [Photo.of(images)] * len(texts), texts
    images = list(images)
    if len(images) != len(texts):
        raise InputError(
            f"Got {len(images)} images and {len(texts)} captions. Pass one image for each caption, "
            "or a single image, not in a list, for all of them."
        )
    # An image that is passed many times is read and hashed once.
    names = [image if isinstance(image, str | os.PathLike) else id(image) for image in images]
    distinct = dict(zip(names, images, strict=True))
    photos = {name: Photo.of(image) for name, image in distinct.items()}
    return [photos[name] for name in names], texts


def as_photos(images: Any) -> list[Photo]:
    return [Photo.of(image) for image in ([images] if _is_one_image(images) else images)]


def flattened(photos: Sequence[Photo], groups: Sequence[Sequence[str]]) -> tuple[list[Photo], list[str]]:
    """From several texts for each photo to matching lists."""
    repeated = [photo for photo, group in zip(photos, groups, strict=True) for _ in group]
    return repeated, [text for group in groups for text in group]


def each_pair(
    work: Callable[[list[Photo], list[str]], list],
    pairs: list[tuple[Photo, str]],
    failed: Callable[[InputError], Any] = str,
) -> list:
    """`work`'s result for each pair, or what `failed` makes of the pair's error.

    A file that is cut short fails only when it is decoded, so the batch is halved until that pair stands alone.
    """
    try:
        return work([photo for photo, _ in pairs], [caption for _, caption in pairs])
    except InputError as error:
        if len(pairs) < 2:
            return [failed(error)]
        half = len(pairs) // 2
        return each_pair(work, pairs[:half], failed) + each_pair(work, pairs[half:], failed)


def _is_one_image(images: Any) -> bool:
    if isinstance(images, torch.Tensor) or (isinstance(images, np.ndarray) and images.dtype.kind in "buif"):
        return images.ndim != 4
    return isinstance(images, str | bytes | Mapping) or not isinstance(images, Iterable)
