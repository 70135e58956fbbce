"""Human ratings, whatever their form, as one row for each pair of photo and caption."""

import logging
import math
from collections.abc import Iterator
from pathlib import Path
from typing import Any, NamedTuple

import pandas as pd

from vqar_reward.data import store
from vqar_reward.data.flickr8k import Flickr8k
from vqar_reward.data.images import Photo
from vqar_reward.data.photo_sets import Example
from vqar_reward.data.splits import split_of
from vqar_reward.data.tables import Row, find_column, read_rows, require_column
from vqar_reward.errors import InputError
from vqar_reward.text.words import normalise

logger = logging.getLogger(__name__)

MAX_SKIPS = 2
_VOTES = {
    **dict.fromkeys(("yes", "y", "true", "1", "1.0"), (1.0, 0.0, 0)),
    **dict.fromkeys(("no", "n", "false", "0", "0.0"), (0.0, 1.0, 0)),
    "skip": (0.0, 0.0, 1),
}


class _Tally(NamedTuple):
    image: str
    caption: str
    yes: float
    no: float
    skips: float = 0
    is_share: bool = False  # `yes` and `no` are then the two parts of one vote
    rater: str = ""


def load_ratings(source: str | Path, images: str | Path | None = None) -> pd.DataFrame:
    """Read a Flickr8k folder, the votes of `vqar-reward rate`, or a table of votes, counts or shares.

    Returns the columns `image` (a path), `caption`, `rating` (the share of yes), `votes` and `split`. Rows of one
    pair are pooled, a `rating` counts as one vote, and a pair with more than two skips is dropped.
    """
    return pool(read_tallies(source, images), source)


def read_tallies(source: str | Path, images: str | Path | None = None) -> pd.DataFrame:
    """The rows before they are pooled, with the fields of `_Tally`."""
    path = Path(source)
    if Flickr8k.is_at(path):
        tallies = [
            _Tally(str(photo), caption, _number(yes, "yes", f"{path}"), _number(no, "no", f"{path}"))
            for photo, caption, yes, no in Flickr8k(path).crowd_votes()
        ]
    elif path.is_dir():
        raise InputError(f"{path} is a folder with no Flickr8k_text in it. Pass a Flickr8k folder or a ratings table.")
    else:
        tallies = list(_table(path, Path(images or path.parent)))
    table = pd.DataFrame(tallies, columns=_Tally._fields)
    # Captions that differ only in case or spacing score the same, so they are one caption, spelt as it first was.
    table["caption"] = table.groupby([table.image, table.caption.map(normalise)]).caption.transform("first")
    repeated = (table.rater != "") & table.duplicated(["image", "caption", "rater"], keep="last")
    if repeated.any():
        logger.warning("%s: left out %d rows whose rater answered for the same pair again.", path, repeated.sum())
    return table[~repeated]


def pool(tallies: pd.DataFrame, name: str | Path) -> pd.DataFrame:
    pairs = tallies.groupby(["image", "caption"], sort=False, as_index=False)[["yes", "no", "skips"]].sum()
    pairs = pairs[(pairs.skips <= MAX_SKIPS) & (pairs.yes + pairs.no > 0)]
    if pairs.empty:
        raise InputError(f"{name} holds no usable ratings: no pair has a yes or a no, and two skips at most.")
    votes = pairs.yes + pairs.no
    rated = pairs[["image", "caption"]].assign(rating=pairs.yes / votes, votes=votes, split=pairs.image.map(split_of))
    return rated.reset_index(drop=True)


def load_split(source: str | Path, flickr8k_split: str, images: str | Path | None = None) -> pd.DataFrame:
    """One split of a Flickr8k folder, or all of a table."""
    ratings = load_ratings(source, images)
    return ratings[ratings.split == flickr8k_split] if Flickr8k.is_at(Path(source)) else ratings


def accepted_captions(ratings: pd.DataFrame) -> list[Example]:
    """Each photo with the captions that most raters accepted, normalised."""
    by_photo = ratings[ratings.rating > 0.5].groupby("image", sort=False).caption
    return [Example(Photo(image), list(dict.fromkeys(map(normalise, captions)))) for image, captions in by_photo]


def photo_keys(ratings: pd.DataFrame) -> pd.Series:
    """The content hash of each row's photo."""
    return ratings.image.map({path: Photo(path).key for path in ratings.image.unique()})


def pair_keys(ratings: pd.DataFrame) -> list[pd.Series]:
    """Group by these to match pairs across files, whatever their paths and their captions' case."""
    return [photo_keys(ratings), ratings.caption.map(normalise)]


def is_store(path: Path) -> bool:
    return path.suffix.lower() == store.SUFFIX


def require_both_classes(ratings: pd.DataFrame, name: str) -> None:
    accepted = int((ratings.rating > 0.5).sum())
    if accepted in (0, len(ratings)):
        raise InputError(
            f"People accepted {accepted} of the {len(ratings)} pairs in {name}. "
            "Add ratings, so that it has both accepted and rejected captions."
        )


def _table(path: Path, root: Path) -> Iterator[_Tally]:
    for number, row in enumerate(store.Store(path).votes(), 1) if is_store(path) else read_rows(path):
        where = f"{path}, row {number}"
        image, caption = (row[require_column(path, row, name)] for name in ("image", "caption"))
        if not (isinstance(image, str) and image.strip() and isinstance(caption, str)):
            raise InputError(f"{where}: `image` must be a path and `caption` must be text.")
        rater = row.get(find_column(row, "rater") or "rater")
        yield _Tally(
            str(root / image.strip()), caption, *_tally(row, where), "" if rater is None else str(rater).strip()
        )


def _tally(row: Row, where: str) -> tuple[float, float, float, bool]:
    vote, yes, no, rating = (find_column(row, name) for name in ("vote", "yes", "no", "rating"))
    skip = find_column(row, "skip", "skips", "skipped")
    if vote:
        answer = str(row[vote]).strip().lower()
        if answer not in _VOTES:
            raise InputError(f"{where}: the vote is {row[vote]!r}. Use yes/no/skip, 1/0 or true/false.")
        return *_VOTES[answer], False
    if yes and no:
        skips = _number(row[skip] or 0, "skip", where) if skip else 0
        return _number(row[yes], "yes", where), _number(row[no], "no", where), skips, False
    if rating:
        share = _number(row[rating], "rating", where, most=1)
        return share, 1 - share, 0, True
    raise InputError(f"{where} has no rating. Add a `vote` column, `yes` and `no` counts, or a `rating` from 0 to 1.")


def _number(cell: Any, column: str, where: str, most: float = math.inf) -> float:
    try:
        value = float(cell)
    except (TypeError, ValueError):
        value = math.nan
    is_share = most == 1
    if not (0 <= value <= most and (is_share or value.is_integer())):
        expected = "a number from 0 to 1, such as 0.75" if is_share else "a whole number, 0 or more"
        raise InputError(f"{where}: `{column}` is {cell!r}. It must be {expected}.")
    return value
