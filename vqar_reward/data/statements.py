"""Sentences about photos that people marked as true or false, such as SNLI's."""

import logging
from collections.abc import Collection
from functools import cache
from pathlib import Path
from typing import NamedTuple

from vqar_reward.data.cells import as_text
from vqar_reward.data.images import Photo
from vqar_reward.data.locating import PhotoFinder
from vqar_reward.data.records import Record
from vqar_reward.data.splits import photo_position
from vqar_reward.data.tables import Row, find_column, read_rows, require_column
from vqar_reward.errors import InputError
from vqar_reward.text.words import normalise

logger = logging.getLogger(__name__)

# A neutral sentence may be either, so it teaches nothing.
_LABELS = {"entailment": True, "true": True, "contradiction": False, "false": False, "neutral": None}
_SPLITS = ("train", "tune", "dev", "validation", "test")


class Statements(NamedTuple):
    """What is said about one photo, normalised."""

    photo: Photo
    true: list[str]
    false: list[str]


def load_statements(
    path: str | Path, images: str | Path | None = None, splits: Collection[str] = ("train",)
) -> list[Statements]:
    """The photos that have both true and false sentences, in a fixed random order.

    The table has `image`, `sentence` or `caption`, and `label`. If it has a `split` column, only `splits` are read.
    """
    path = Path(path)
    by_photo: dict[Path, Statements] = {}
    photos = PhotoFinder(Path(images or path.parent), cache(logger.warning), is_named=bool(images))
    for number, row in read_rows(path):
        cell = as_text(row[require_column(path, row, "image")])
        sentence = as_text(row[require_column(path, row, "sentence", "caption")])
        label = as_text(row[require_column(path, row, "label")])
        where = f"{path}, row {number}"
        if label.lower() not in _LABELS:
            raise InputError(f"{where}: the label is {label!r}. Use one of {', '.join(_LABELS)}.")
        is_true = _LABELS[label.lower()]
        if _split_of(row, where) not in (*splits, None) or is_true is None or not sentence:
            continue
        image, fault = photos.locate(cell)
        if not isinstance(image, Path):
            raise InputError(f"{where}: {Record(path, number, row, image, sentence, fault).why_no_file}")
        statements = by_photo.setdefault(image, Statements(Photo(image), [], []))
        side = statements.true if is_true else statements.false
        normalised = normalise(sentence)
        if normalised not in side:
            side.append(normalised)
    both = [statements for statements in by_photo.values() if statements.true and statements.false]
    both.sort(key=lambda statements: photo_position(statements.photo.name))
    if not both:
        named = " or ".join(splits)
        raise InputError(f"No photo in the {named} rows of {path} has both a true and a false sentence. Add some.")
    return both


def _split_of(row: Row, where: str) -> str | None:
    """None in a table without splits. Splits under another name are refused, or test rows would be trained on."""
    if column := find_column(row, "split"):
        if (part := normalise(as_text(row[column]))) not in _SPLITS:
            raise InputError(f"{where}: the split is {part!r}. Use one of {', '.join(_SPLITS)}.")
        return part
    for name, cell in row.items():
        if as_text(cell).lower() in (*_SPLITS, "val") and not find_column([name], "image", "sentence", "caption"):
            raise InputError(f"{where}: the column '{name}' holds {cell!r}. If it gives the splits, name it `split`.")
    return None
