"""Captions that people graded, as Composite (Aditya et al., 2015) and Nebula (Matsuda et al., 2024) have them."""

import math
from pathlib import Path

import pandas as pd

from vqar_reward.data.cells import as_text
from vqar_reward.data.tables import find_column, read_rows, require_column
from vqar_reward.errors import InputError


def load_studies(path: Path, images: Path) -> pd.DataFrame:
    """The columns `image`, `caption`, `rating`, `kind` and `set`.

    `kind` is "human" where a person wrote the caption, and `set` names the raters, whose scale is their own.
    Unlike `load_ratings`, it keeps every row and its own scale: pooling would add grades, and tau-c counts them.
    """
    rows = []
    for number, row in read_rows(path):
        image, caption, grade = (
            as_text(row[require_column(path, row, name)]) for name in ("image", "caption", "rating")
        )
        if not math.isfinite(rating := float(pd.to_numeric(grade, errors="coerce"))):
            raise InputError(f"{path}, row {number}: the rating is {grade!r}. It must be a number.")
        kind, raters = (as_text(row.get(find_column(row, name) or name)) for name in ("kind", "set"))
        rows.append((str(images / image), caption, rating, kind.lower(), raters))
    return pd.DataFrame(rows, columns=["image", "caption", "rating", "kind", "set"])
