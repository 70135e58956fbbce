"""Sentences about photos that people marked as true or false, such as SNLI's."""

from pathlib import Path
from typing import NamedTuple

from vqar_reward.data.images import Photo
from vqar_reward.data.splits import photo_position
from vqar_reward.data.tables import find_column, read_rows, require_column
from vqar_reward.errors import InputError
from vqar_reward.text.words import normalise

# A neutral sentence may be either, so it teaches nothing.
_LABELS = {"entailment": True, "true": True, "contradiction": False, "false": False, "neutral": None}
_SPLITS = ("train", "tune", "dev", "validation", "test")


class Statements(NamedTuple):
    """What is said about one photo, normalised."""

    photo: Photo
    true: list[str]
    false: list[str]


def load_statements(path: str | Path, images: str | Path | None = None, split: str = "train") -> list[Statements]:
    """The photos that have both true and false sentences, in a fixed random order.

    The table has `image`, `sentence` or `caption`, and `label`. If it has a `split` column, only `split` is read.
    """
    path, found = Path(path), dict[str, Statements]()
    for number, row in read_rows(path):
        columns = (require_column(path, row, *names) for names in (["image"], ["sentence", "caption"], ["label"]))
        image, sentence, label = (str(row[column]).strip() for column in columns)
        if label.lower() not in _LABELS:
            raise InputError(f"{path}, row {number}: the label is {label!r}. Use one of {', '.join(_LABELS)}.")
        part = normalise(str(row.get(find_column(row, "split") or "", split)))
        if part not in _SPLITS:
            raise InputError(f"{path}, row {number}: the split is {part!r}. Use one of {', '.join(_SPLITS)}.")
        if _LABELS[label.lower()] is not None and part == split:
            said = found.setdefault(image, Statements(Photo(Path(images or path.parent, image)), [], []))
            side = said.true if _LABELS[label.lower()] else said.false
            side += {normalise(sentence)}.difference(side)
    both = [found[image] for image in sorted(found, key=photo_position) if found[image].true and found[image].false]
    if not both:
        raise InputError(f"No photo in the {split} rows of {path} has both a true and a false sentence. Add some.")
    return both
