"""Photos with their reference captions, if they have any, in a list that training can index."""

from collections import defaultdict
from collections.abc import Iterable, Iterator
from dataclasses import dataclass
from pathlib import Path
from typing import Protocol

from vqar_reward.data.images import Photo
from vqar_reward.data.sources import PHOTO_SUFFIXES, Record, Source
from vqar_reward.errors import InputError


@dataclass(frozen=True)
class Example:
    photo: Photo
    captions: list[str]


class PhotoSet(Protocol):
    """A list of examples, or something that reads them on demand."""

    def __len__(self) -> int: ...
    def __getitem__(self, index: int, /) -> Example: ...
    def __iter__(self) -> Iterator[Example]: ...


def load_photo_set(
    source: str | Path, split: str = "train", images: str | Path | None = None, config: str | None = None
) -> PhotoSet:
    """Read a Flickr8k folder, a folder of photos, a COCO JSON file, a table or a Hub dataset. No photo is opened.

    `split` applies to Flickr8k and the Hub, `config` to the Hub, and `images` is the folder that the photo names
    in a file are relative to.
    """
    rows = Source(source, images, split, config)
    photos: PhotoSet = _DatasetPhotos(rows) if rows.is_dataset else _by_photo(rows)
    if not len(photos):
        raise InputError(f"{source} holds no photos. Expected files ending in {', '.join(sorted(PHOTO_SUFFIXES))}.")
    return photos


def _by_photo(records: Iterable[Record]) -> list[Example]:
    captions: dict[Path, list[str]] = defaultdict(list)
    for record in records:
        if not isinstance(record.image, Path):
            raise InputError(f"{record.where}: the image cell must hold a path. For embedded photos, pass the folder.")
        captions[record.image] += _captions([record])
    return [Example(Photo(path), texts) for path, texts in captions.items()]


def _captions(records: list[Record]) -> list[str]:
    for record in records:
        if not isinstance(record.caption, str | None):
            raise InputError(f"{record.where}: a caption must be text or a list of texts, got {record.caption!r}.")
    return [record.caption for record in records if record.caption and record.caption.strip()]


class _DatasetPhotos:
    def __init__(self, source: Source) -> None:
        self._source, self._rows = source, source.dataset()

    def __len__(self) -> int:
        return len(self._rows)

    def __getitem__(self, index: int) -> Example:
        name = self._source.name
        records = list(self._source.records(name, [(index, self._rows[index])], Path(name)))
        # An empty cell becomes an unreadable photo, which is reported like any other.
        return Example(Photo(records[0].image or b"", records[0].where), _captions(records))

    def __iter__(self) -> Iterator[Example]:
        return (self[index] for index in range(len(self)))
