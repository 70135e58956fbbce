"""Human ratings, whatever their form, as one row for each pair of photo and caption."""

import logging
import math
import re
from collections.abc import Iterator
from dataclasses import replace
from pathlib import Path
from typing import NamedTuple

import pandas as pd

from vqar_reward.data.cells import as_text, cell_at, has_cell, paths_in
from vqar_reward.data.flickr8k import Flickr8k
from vqar_reward.data.images import Photo
from vqar_reward.data.photo_sets import Example
from vqar_reward.data.sources import Record, Source, SourceLike
from vqar_reward.data.splits import split_of
from vqar_reward.data.store import Store, Task, is_store
from vqar_reward.data.tables import Row, find_column
from vqar_reward.errors import InputError
from vqar_reward.text.words import checked, normalise

logger = logging.getLogger(__name__)

MAX_SKIPS = 2
_VOTES = {
    **dict.fromkeys(("yes", "y", "true", "1", "1.0"), (1.0, 0.0, 0)),
    **dict.fromkeys(("no", "n", "false", "0", "0.0"), (0.0, 1.0, 0)),
    "skip": (0.0, 0.0, 1),
}
_WORDS = {vote for vote in _VOTES if vote.isalpha()}  # In a column of the user's naming, a digit is a grade.
# How pandas, R, databases and people mark a missing value, and a spreadsheet's errors such as #DIV/0!.
_MISSING = re.compile(
    r"-?nan|n[/.]?a\.?|<na>|null|none|\\N|[-\u2013\u2014.?]+|#[a-z][a-z/0]*[!?]|#n/?[av]", re.IGNORECASE
)

_OTHER_TASKS = {
    "claims": "marks on false words. Run `aggregate` on it, and pass the all.jsonl that it writes as --claims",
    "pairs": "choices between captions. Pass it to `aggregate`, to `compare`, or to `train` as --choices",
}


class _Tally(NamedTuple):
    image: str
    caption: str
    yes: float
    no: float
    skips: float = 0
    is_share: bool = False  # `yes` and `no` are then the two parts of one vote
    rater: str = ""


def load_ratings(source: SourceLike, images: str | Path | None = None) -> pd.DataFrame:
    """Read a Flickr8k folder, the votes of `vqar-reward rate`, or a table of votes, counts or shares.

    Returns the columns `image` (a path), `caption`, `rating` (the share of yes), `votes` and `split`. Rows of one
    pair are pooled, a `rating` counts as one vote, and a pair with more than two skips is dropped.
    """
    return pool(read_tallies(source, images), source)


def read_tallies(source: SourceLike, images: str | Path | None = None) -> pd.DataFrame:
    """The rows before they are pooled, with the fields of `_Tally`."""
    source, path = Source.of(source, images), Path(source)
    if Flickr8k.is_at(path):
        if source.where or source.rater_column or source.rating_column or source.rating_scale:
            raise InputError(f"{path} is Flickr8k, whose votes have no columns to choose. Leave out those flags.")
        tallies = [
            _Tally(str(photo), caption, _count(yes, "yes"), _count(no, "no"))
            for photo, caption, yes, no in Flickr8k(path).crowd_votes()
        ]
    elif path.is_dir():
        raise InputError(f"{path} is a folder with no Flickr8k_text in it. Pass a Flickr8k folder or a ratings table.")
    else:
        tallies = list(_table(source))
    return without_repeats(pd.DataFrame(tallies, columns=_Tally._fields), ["caption"], source)


def pool(tallies: pd.DataFrame, name: SourceLike) -> pd.DataFrame:
    pairs = tallies.groupby(["image", "caption"], sort=False, as_index=False)[["yes", "no", "skips"]].sum()
    pairs = pairs[(pairs.skips <= MAX_SKIPS) & (pairs.yes + pairs.no > 0)]
    if pairs.empty:
        raise InputError(f"{name} holds no usable ratings: no pair has a yes or a no, and two skips at most.")
    votes = pairs.yes + pairs.no
    rated = pairs[["image", "caption"]].assign(rating=pairs.yes / votes, votes=votes, split=pairs.image.map(split_of))
    return rated.reset_index(drop=True)


def load_split(source: SourceLike, flickr8k_split: str, images: str | Path | None = None) -> pd.DataFrame:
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


def task_of(source: Source) -> Task:
    """Which question its raters answered. A table holds choices if it has the columns `rival` and `vote`."""
    path = Path(source)
    if is_store(path):
        return Store(path).study().task
    first = next(answers_in(source), None) if path.is_file() else None
    return "pairs" if first and {"rival", "vote"} <= first.cells.keys() else "votes"


def answers_in(source: Source) -> Iterator[Record]:
    """The rows of a table, or of the file that `rate` wrote."""
    path = Path(source)
    source = replace(source, one_caption_per_file=True)  # People rated the whole text.
    return source.records(path, enumerate(Store(path).votes(), 1), path) if is_store(path) else iter(source)


def photo_and_caption(record: Record) -> tuple[str, str]:
    if not isinstance(record.image, Path):
        raise InputError(record.why_no_file)
    if not isinstance(record.caption, str):
        raise InputError(f"it has no text as its caption. Name one of {paths_in(record.cells)} with --caption-column.")
    return str(record.image), checked(record.caption)


def rater_of(record: Record, source: Source) -> str:
    column = _named(record.cells, source.rater_column, "--rater-column") if source.rater_column else "rater"
    return as_text(cell_at(record.cells, column))


def without_repeats(answers: pd.DataFrame, texts: list[str], source: Source) -> pd.DataFrame:
    """Each rater's last answer for each pair. `texts` are the columns that hold captions."""
    # Captions that differ only in case or spacing score the same, so they are one caption, spelt as it first was.
    for column in texts:
        answers[column] = answers.groupby([answers.image, answers[column].map(normalise)])[column].transform("first")
    repeated = (answers.rater != "") & answers.duplicated(["image", *texts, "rater"], keep="last")
    if repeated.any():
        logger.warning("%s: left out %d rows whose rater answered for the same pair again.", source, repeated.sum())
    return answers[~repeated]


def require_both_classes(ratings: pd.DataFrame, name: str) -> None:
    accepted = int((ratings.rating > 0.5).sum())
    if accepted in (0, len(ratings)):
        raise InputError(
            f"People accepted {accepted} of the {len(ratings)} pairs in {name}. "
            "Add ratings, so that it has both accepted and rejected captions."
        )


def _table(source: Source) -> Iterator[_Tally]:
    path, blank = Path(source), 0
    if not path.is_file():
        raise InputError(f"There is no table at {path}. Check the path.")
    if (task := task_of(source)) != "votes":
        raise InputError(f"{path} holds no yes and no, but {_OTHER_TASKS[task]}.")
    for record in answers_in(source):
        try:
            image, caption = photo_and_caption(record)
            tally, rater = _tally(record.cells, source), rater_of(record, source)
        except InputError as error:
            raise InputError(f"{record.where}: {error}") from None
        if tally:
            yield _Tally(image, caption, *tally, rater)
        blank += not tally
    if blank:
        logger.warning("%s: left out %d rows whose rating is blank, or a mark such as NaN or n/a.", path, blank)


def _tally(row: Row, source: Source) -> tuple[float, float, float, bool] | None:
    vote, yes, no, rating = (find_column(row, name) for name in ("vote", "yes", "no", "rating"))
    if source.rating_column:
        rating = _named(row, source.rating_column, "--rating-column")
        vote, yes = rating if _answer(row, rating).lower() in _WORDS else None, None
    if not (columns := [vote] if vote else [yes, no] if yes and no else [rating] if rating else []):
        raise InputError(
            "it has no rating. Add a `vote` column, `yes` and `no` counts or a `rating`, or name one of "
            f"{paths_in(row)} with --rating-column."
        )
    if source.rating_scale and columns != [rating]:
        source.notify(f"--rating-scale has no effect on the votes in {columns}. Name the grades with --rating-column.")
    cells = [_answer(row, column) for column in columns]
    if not any(cells):
        return None
    if vote:
        if cells[0].lower() not in _VOTES:
            raise InputError(f"the vote is {cells[0]!r}. Use yes/no/skip, 1/0 or true/false.")
        return *_VOTES[cells[0].lower()], False
    if yes and no:
        skips = _answer(row, find_column(row, "skip", "skips", "skipped") or "skip") or "0"
        return _count(cells[0], "yes"), _count(cells[1], "no"), _count(skips, "skip"), False
    share = _share(cells[0], columns[0], *(source.rating_scale or (0, 1)))
    return share, 1 - share, 0, True


def _named(row: Row, column: str, flag: str) -> str:
    if not has_cell(row, column):
        raise InputError(f"it has no '{column}' column; its columns are {paths_in(row)}. Check {flag}.")
    return column


def _answer(row: Row, column: str) -> str:
    """Empty where the cell only says that there is none."""
    text = as_text(cell_at(row, column))
    return "" if _MISSING.fullmatch(text) else text


def _count(cell: str, column: str) -> float:
    if not (_number(cell) >= 0 and _number(cell).is_integer()):
        raise InputError(f"`{column}` is {cell!r}. It must be a whole number, 0 or more.")
    return _number(cell)


def _share(cell: str, column: str, worst: float, best: float) -> float:
    share = (_number(cell.replace(",", ".")) - worst) / (best - worst or math.nan)
    if not 0 <= share <= 1:
        raise InputError(
            f"`{column}` is {cell!r}. It must be a number from {worst:g} to {best:g}; "
            "for other grades, pass the worst and the best, as in --rating-scale 1 5."
        )
    return share


def _number(cell: str) -> float:
    try:
        return float(cell)
    except ValueError:
        return math.nan
