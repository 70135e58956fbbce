"""Photos with their reference captions, if they have any, in a list that training can index."""

import logging
from collections import defaultdict
from collections.abc import Iterable, Iterator
from dataclasses import dataclass, field
from pathlib import Path
from typing import Protocol

from tqdm.auto import tqdm

from vqar_reward.data.images import PHOTO_SUFFIXES, Member, Photo
from vqar_reward.data.records import Record
from vqar_reward.data.sources import Source, SourceLike
from vqar_reward.data.tables import Row
from vqar_reward.errors import InputError

logger = logging.getLogger(__name__)


@dataclass(frozen=True)
class Example:
    photo: Photo
    captions: list[str]
    columns: Row = field(default_factory=dict)  # the cells of the photo's first row, for reward functions


class PhotoSet(Protocol):
    """A list of examples, or something that reads them on demand."""

    def __len__(self) -> int: ...
    def __getitem__(self, index: int, /) -> Example: ...
    def __iter__(self) -> Iterator[Example]: ...


def load_photo_set(
    source: SourceLike, split: str | None = None, images: str | Path | None = None, config: str | None = None
) -> PhotoSet:
    """Read a Flickr8k folder, a folder of photos, shards, COCO JSON, a table or a Hub dataset. No photo is opened.

    `split` is by default "train", or all of a table. `config` applies to the Hub, and `images` is the folder that the
    photo names in a file are relative to. A `Source` brings its own. All rows of one photo become one example.
    """
    rows = source if isinstance(source, Source) else Source(source, images, split, config, default_split="train")
    photos: PhotoSet = _DatasetPhotos(rows) if rows.is_dataset else _by_photo(rows)
    if not len(photos):
        raise InputError(f"{source} holds no photos. Expected files ending in {', '.join(sorted(PHOTO_SUFFIXES))}.")
    return photos


def _by_photo(records: Iterable[Record]) -> list[Example]:
    examples: dict[Path | Member, Example] = {}
    for record in records:
        if isinstance(record.image, InputError):
            logger.warning("%s It is left out.", record.image)
            continue
        if not isinstance(record.image, Path | Member):
            raise InputError(f"{record.where}: {record.why_no_file}")
        if record.image not in examples:
            examples[record.image] = Example(Photo(record.image), [], record.cells)
        examples[record.image].captions.extend(_captions([record]))
    return list(examples.values())


def _captions(records: list[Record]) -> list[str]:
    for record in records:
        if not isinstance(record.caption, str | None):
            cause = f"A caption must be text or a list of texts, got {type(record.caption).__name__}."
            raise InputError(f"{record.where}: {record.fault or cause}")
    return [record.caption for record in records if record.caption and record.caption.strip()]


class _DatasetPhotos:
    def __init__(self, source: Source) -> None:
        self._source = source
        self._rows = source.dataset()
        by_photo: dict[int, list[int]] = defaultdict(list)
        for record in tqdm(self._records(range(len(self._rows))), "Finding each photo's rows", delay=2):
            by_photo[record.photo_id].append(record.row)
        self._groups = [sorted(set(rows)) for rows in by_photo.values()]

    def __len__(self) -> int:
        return len(self._groups)

    def __getitem__(self, index: int) -> Example:
        records = list(self._records(self._groups[index]))
        # An empty cell becomes an unreadable photo, which is reported like any other.
        return Example(Photo(records[0].image or b"", records[0].where), _captions(records), records[0].cells)

    def __iter__(self) -> Iterator[Example]:
        return (self[index] for index in range(len(self)))

    def _records(self, rows: Iterable[int]) -> Iterator[Record]:
        name = self._source.name
        return self._source.records(name, ((row, self._rows[row]) for row in rows), Path(name))
