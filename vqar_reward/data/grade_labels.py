"""Captions that a reader graded side by side, with their facts counted. They teach a reward's grade."""

import logging
import math
from collections.abc import Sequence
from functools import cache
from pathlib import Path
from typing import Any

import pandas as pd

from vqar_reward.data.locating import PhotoFinder
from vqar_reward.data.splits import split_of
from vqar_reward.data.tables import Row, read_rows
from vqar_reward.errors import InputError
from vqar_reward.text.words import checked

logger = logging.getLogger(__name__)

FORMAT_VERSION = 1  # A row without one has this version.
ADDITIONS = "filler", "paraphrase", "true", "false"  # Only a true one makes a caption better.
_RANGES = {"grade": (1, 10), "true_facts": (0, 1000), "false_facts": (0, 1000), "filler": (0, 1)}


def load_grades(paths: str | Path | Sequence[str | Path], images: str | Path | None = None) -> pd.DataFrame:
    """Read files of graded captions, whose photos are named relative to `images`, or to the file.

    A row has a `grade`, a `rank`, `true_facts`, `false_facts` and `filler`; or it is the caption `before` with a
    sentence `added`. Captions are compared only within a `group`: those of one photo in one file.
    """
    rows = []
    for path in map(Path, [paths] if isinstance(paths, str | Path) else paths):
        if path.suffix.lower() != ".jsonl":
            raise InputError(f"Graded captions are JSON Lines, with a caption on each line. {path} must end in .jsonl.")
        finder = PhotoFinder(Path(images or path.parent), cache(logger.warning), is_named=bool(images))
        for number, row in read_rows(path):
            try:
                cells = _about(row, finder)
                if row.get("added"):
                    cells |= _addition(row)
                else:
                    cells |= _labels(row)
            except InputError as error:
                raise InputError(f"{path}, row {number}: {error}") from None
            rows.append(cells | {"group": f"{path} {cells['image']}"})
    columns = ["image", "caption", "source", "split", "labeller", "group", *_RANGES, "rank", "before", "added"]
    table = pd.DataFrame(rows, columns=columns)
    if table.grade.isna().all():
        raise InputError("There is no graded caption. Each needs a `grade`, `true_facts`, `false_facts` and `filler`.")
    return table


def _about(row: Row, finder: PhotoFinder) -> dict[str, Any]:
    if row.get("format_version", FORMAT_VERSION) != FORMAT_VERSION:
        raise InputError(f"it has format version {row['format_version']}. Upgrade vqar-reward to read it.")
    for key in ("image", "caption"):
        if not isinstance(row.get(key), str):
            raise InputError(f"it needs `{key}`, as a string.")
    image, _ = finder.locate(row["image"])
    if not (isinstance(image, Path) and image.is_file()):
        raise InputError(f"{image} does not exist. Pass the photos' folder as --grade-images.")
    labeller = row.get("labeller") or "model"  # A file that does not say is not credited to people.
    if labeller not in ("people", "model"):
        raise InputError(f"the labeller is {labeller!r}. Use people or model.")
    about = {"image": str(image), "caption": checked(row["caption"]), "source": str(row.get("source") or "")}
    return about | {"split": split_of(image.name), "labeller": labeller}


def _labels(row: Row) -> dict[str, float]:
    labels = {name: _number(row, name, *limits) for name, limits in _RANGES.items()}
    return labels | {"rank": math.nan if row.get("rank") is None else _number(row, "rank", 1, 1000)}


def _addition(row: Row) -> dict[str, str]:
    kind = str(row["added"]).lower()
    if kind not in ADDITIONS or not isinstance(row.get("before"), str):
        raise InputError(f"an addition needs the caption `before` it, and `added` as one of {', '.join(ADDITIONS)}.")
    return {"before": checked(row["before"]), "added": kind}


def _number(row: Row, name: str, least: float, most: float) -> float:
    value = row.get(name)
    if isinstance(value, bool) or not isinstance(value, int | float) or not least <= value <= most:
        raise InputError(f"`{name}` is {value!r}. It must be a number from {least} to {most}.")
    return float(value)
