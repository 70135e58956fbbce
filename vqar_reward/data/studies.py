"""Captions that people graded, as Composite (Aditya et al., 2015), Nebula and Polaris have them."""

import logging
import math
from pathlib import Path

import pandas as pd

from vqar_reward.data.cells import as_text
from vqar_reward.data.folders import is_photo
from vqar_reward.data.locating import PhotoFinder
from vqar_reward.data.tables import Dialect, find_column, read_rows, require_column
from vqar_reward.errors import InputError

logger = logging.getLogger(__name__)


def load_studies(path: Path, images: Path) -> pd.DataFrame:
    """The columns `image`, `caption`, `rating`, `kind` and `set`.

    `kind` is "human" where a person wrote the caption, and `set` names the raters, whose scale is their own.
    Unlike `load_ratings`, it keeps every row and its own scale: pooling would add grades, and tau-c counts them.
    """
    rows = []
    finder = PhotoFinder(images, logger.warning)
    for number, row in read_rows(path, Dialect(image_column="imgid")):
        # Each column's second name is Nebula's and Polaris's.
        image = as_text(row[require_column(path, row, "image", "imgid")])
        caption = as_text(row[require_column(path, row, "caption", "mt")])
        grade = as_text(row[require_column(path, row, "rating", "score")])
        if not image:
            raise InputError(f"{path}, row {number} names no photo. Fill it in, or remove the row.")
        rating = float(pd.to_numeric(grade, errors="coerce"))
        if not math.isfinite(rating):
            raise InputError(f"{path}, row {number}: the rating is {grade!r}. It must be a number.")
        kind = as_text(row.get(find_column(row, "kind") or "kind"))
        raters = as_text(row.get(find_column(row, "set") or "set"))
        photo = images / image if is_photo(image) else finder.locate(image).image  # An id has no extension.
        rows.append((str(photo), caption, rating, kind.lower(), raters))
    if not any(caption for _, caption, *_ in rows):
        raise InputError(f"{path} holds no captions. Download or write it again.")
    return pd.DataFrame(rows, columns=["image", "caption", "rating", "kind", "set"])
