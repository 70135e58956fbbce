"""Caption sources as tables for an audit, with a row for each caption. No photo is opened."""

import logging
import math
import re
from collections import Counter
from collections.abc import Iterator
from pathlib import Path
from typing import Any

import pandas as pd

from vqar_reward.data.images import Photo
from vqar_reward.data.sources import Record, Source
from vqar_reward.data.splits import photo_position
from vqar_reward.data.tables import find_column, require_column
from vqar_reward.errors import InputError
from vqar_reward.text.words import normalise

logger = logging.getLogger(__name__)


def read_captions(source: Source, category_column: str | None = None) -> pd.DataFrame:
    """The columns `row`, `image`, `file_name`, `image_id`, `caption`, `score` and `categories`."""
    rows = []
    empty_rows = 0
    for record in source:
        try:
            if not _text(record.caption) or not normalise(record.caption):
                empty_rows += 1
                continue
            cells = record.cells
            category_cell = cells.get(require_column("the row", cells, category_column)) if category_column else None
            score = _number(cells.get(find_column(cells, "score") or "score"))
            image = image_name(record)
            image_id = _text(cells.get("image_id")) or None
            rows.append((record.row, image, record.caption.strip(), image_id, score, _categories(category_cell)))
        except InputError as error:
            raise InputError(f"{record.where}: {error}") from None
    if not rows:
        raise InputError(f"{source.name} has no captions. Name their column with --caption-column.")
    if empty_rows:
        logger.warning("Left out %d rows of %s that have no caption.", empty_rows, source.name)
    table = pd.DataFrame(rows, columns=["row", "image", "caption", "image_id", "score", "categories"])
    return table.assign(file_name=[Path(image).name for image in table.image])


def image_name(record: Record) -> str:
    if record.image is None:
        raise InputError("The image cell is empty. Name the photo, so that its captions can be grouped.")
    if isinstance(record.image, Path):
        return str(record.image.absolute())
    return str(record.image) if isinstance(record.image, str | int) else Photo(record.image).key


def photos_of(source: Source, names: pd.Series) -> Iterator[tuple[str, Photo]]:
    """Each named photo once. The source is read again, so that embedded photos are never all in memory."""
    wanted = set(names)
    for record in source:
        if record.image is not None and (name := image_name(record)) in wanted:
            wanted.remove(name)
            yield name, Photo(record.image)


def matched(other: pd.DataFrame, captions: pd.DataFrame, name: str) -> pd.DataFrame:
    """`other`'s rows for the photos of `captions`, found by path, or else by a unique file name or `image_id`."""
    images = other.image.where(other.image.isin(captions.image))
    for key in ("file_name", "image_id"):
        photos = captions[[key, "image"]].dropna().drop_duplicates()
        unambiguous = photos.drop_duplicates(key, keep=False)
        image_by_key = dict(zip(unambiguous[key], unambiguous.image, strict=True))
        images = images.fillna(other[key].map(image_by_key))
    if images.isna().all():
        raise InputError(f"{name} shares no photo with the captions. Pass a model's captions of the same photos.")
    if unmatched := images.isna().sum():
        logger.warning("Left out %d captions of %s, whose photos have no other caption.", unmatched, name)
    return other.assign(image=images).dropna(subset="image")


def sample_photos(captions: pd.DataFrame, others: list[pd.DataFrame], count: int) -> list[str]:
    """A fixed pseudo-random choice, which starts with the photos that the most of `others` cover."""
    covered = Counter(image for table in others for image in table.image.unique())
    return sorted(captions.image.unique(), key=lambda image: (-covered[image], photo_position(image)))[:count]


def _categories(cell: Any) -> frozenset[str]:
    """A list, or text divided by commas, semicolons or bars."""
    parts = cell if isinstance(cell, list) else re.split(r"[,;|]", _text(cell))
    if isinstance(cell, dict) or any(isinstance(part, dict | list) for part in parts):
        raise InputError("The category cell is nested. Give a list of names, or names between commas.")
    names = (_text(part).strip(" []\"'").lower() for part in parts)
    return frozenset(name for name in names if name)


def _text(cell: Any) -> str:
    return "" if cell is None or (isinstance(cell, float) and math.isnan(cell)) else str(cell).strip()


def _number(cell: Any) -> float:
    try:
        return float(cell)
    except (TypeError, ValueError):
        return math.nan
