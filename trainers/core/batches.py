"""A batch of photos, each decoded once, in a loader's worker, for the captioner and every reward to share."""

import math
from collections.abc import Callable, Iterator, Sized
from dataclasses import dataclass, replace
from typing import NamedTuple

import numpy as np
from PIL import Image
from torch.utils.data import Dataset, Sampler

from vqar_reward.data.images import Photo
from vqar_reward.data.photo_sets import Example, PhotoSet
from vqar_reward.data.pixels import PhotoNeeds
from vqar_reward.errors import InputError

_BLANK = Image.new("RGB", (64, 64), "grey")  # Stands in for an unreadable photo, whose captions are then ignored.


class Repeat(NamedTuple):
    """In a sampler's order: a photo that comes again for a further pass, and has been decoded for the first."""

    row: int


@dataclass
class PhotoBatch:
    examples: list[Example]
    errors: list[str | None]  # why each photo could not be read

    @property
    def photos(self) -> list[Photo]:
        return [example.photo for example in self.examples]


class DecodedPhotos(Dataset):
    """Photos at no more than the size that is needed, with their pixels as each model takes them."""

    def __init__(self, photos: PhotoSet, needs: PhotoNeeds) -> None:
        self._photos = photos
        self._needs = needs

    def __len__(self) -> int:
        return len(self._photos)

    def __getitem__(self, index: int | Repeat) -> tuple[Example, str | None]:
        is_repeat = isinstance(index, Repeat)
        example = self._photos[index.row if isinstance(index, Repeat) else index]
        photo = Photo(example.photo, example.photo.name, self._needs.side)
        try:
            if not is_repeat:
                photo.decode()
                for preprocessor in self._needs.preprocessors:
                    preprocessor.keep_resized(photo)
        except InputError as error:
            return replace(example, photo=blank_photo()), str(error)
        return replace(example, photo=photo), None


def blank_photo() -> Photo:
    return Photo(_BLANK)


def collate(rows: list[tuple[Example, str | None]]) -> dict[str, PhotoBatch]:
    """`Trainer` wants a dictionary."""
    return {"batch": PhotoBatch([example for example, _ in rows], [error for _, error in rows])}


class RolloutSampler(Sampler[int | Repeat]):
    """Shuffled photos in windows of one optimiser step, each window repeated for every pass.

    The order depends on the seed and the epoch alone. The epoch follows from `steps_taken`, since `set_epoch` does not
    reach a sampler that is both sharded and resumed. The last window is filled from the start, so that every process
    always has a whole batch.
    """

    def __init__(self, photos: Sized, window: int, passes: int, seed: int, steps_taken: Callable[[], int]) -> None:
        self._photos = len(photos)
        self._window = window
        self._windows = math.ceil(self._photos / window)
        self._passes = passes
        self._seed = seed
        self._steps_taken = steps_taken

    def __len__(self) -> int:
        return self._windows * self._window * self._passes

    def __iter__(self) -> Iterator[int | Repeat]:
        epoch = self._steps_taken() // (self._windows * self._passes)
        order = np.random.default_rng([self._seed, epoch]).permutation(self._photos)
        for window in np.resize(order, (self._windows, self._window)).tolist():
            yield from window
            for _ in range(self._passes - 1):
                yield from map(Repeat, window)
