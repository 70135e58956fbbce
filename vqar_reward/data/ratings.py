"""Human ratings, whatever their form, as one row for each pair of photo and caption."""

import logging
import re
from collections.abc import Iterator
from dataclasses import replace
from pathlib import Path
from typing import NamedTuple

import numpy as np
import pandas as pd

from vqar_reward.data import routes
from vqar_reward.data.answers import count, rater_column, row_answers
from vqar_reward.data.cells import as_text, cell_at, has_cell, paths_in
from vqar_reward.data.flickr8k import Flickr8k
from vqar_reward.data.images import Photo
from vqar_reward.data.photo_sets import Example
from vqar_reward.data.sources import Record, Source, SourceLike
from vqar_reward.data.splits import position, split_of
from vqar_reward.data.store import Store, Task, is_store
from vqar_reward.errors import InputError
from vqar_reward.text.words import checked, normalise

logger = logging.getLogger(__name__)

MAX_SKIPS = 2  # A pair that more raters could not judge is dropped.
_MARK = r"\[\d+, *\d+\]"
MARKS = re.compile(rf"\[({_MARK}(, *{_MARK})*)?\]")  # a vote that lists the places of false words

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
    review_reason: str = routes.NO_REASON


def load_ratings(source: SourceLike, images: str | Path | None = None) -> pd.DataFrame:
    """Read a Flickr8k folder, the votes of `vqar-reward rate`, or a table of votes, counts or shares.

    Returns the columns `image` (a path), `caption`, `rating` (the share of yes), `votes`, `split` and
    `review_reason`, which is empty unless a reward's opinion chose the pair for rating. Rows of one pair are pooled,
    a `rating` counts as one vote, and a pair with more than two skips is dropped.
    """
    return pool(read_tallies(source, images), source)


def read_tallies(source: SourceLike, images: str | Path | None = None) -> pd.DataFrame:
    """The rows before they are pooled, with the fields of `_Tally`."""
    path = Path(source)
    source = Source.of(source, images)
    if Flickr8k.is_at(path):
        words = source.yes_words or source.no_words or source.skip_words
        if words or source.where or source.rater_column or source.rating_column or source.rating_scale:
            raise InputError(f"{path} is Flickr8k, whose votes have no columns to choose. Leave out those flags.")
        tallies = [
            _Tally(str(photo), caption, count(yes, "yes"), count(no, "no"))
            for photo, caption, yes, no in Flickr8k(path).crowd_votes()
        ]
    elif path.is_dir():
        raise InputError(
            f"{path} is a folder with no Flickr8k_text in it. Pass a ratings table, or a folder in which "
            "Flickr8k_text.zip and Flickr8k_Dataset.zip are unpacked."
        )
    else:
        tallies = list(_table(source))
    return without_repeats(pd.DataFrame(tallies, columns=_Tally._fields), ["caption"], source)


def pool(tallies: pd.DataFrame, name: SourceLike) -> pd.DataFrame:
    # The first reason is none, so a pair that is also in a random sample counts as part of that.
    reasons = pd.Categorical(tallies.review_reason, routes.REASONS, ordered=True)
    by_pair = tallies.assign(review_reason=reasons).groupby(["image", "caption"], sort=False, as_index=False)
    pairs = by_pair.agg({"yes": "sum", "no": "sum", "skips": "sum", "review_reason": "min"})
    pairs = pairs[(pairs.skips <= MAX_SKIPS) & (pairs.yes + pairs.no > 0)]
    if pairs.empty:
        raise InputError(f"{name} holds no usable ratings: no pair has a yes or a no, and two skips at most.")
    votes = pairs.yes + pairs.no
    rated = pairs[["image", "caption"]].assign(rating=pairs.yes / votes, votes=votes, split=pairs.image.map(split_of))
    return rated.assign(review_reason=pairs.review_reason.astype(str)).reset_index(drop=True)


def load_split(source: SourceLike, flickr8k_split: str, images: str | Path | None = None) -> pd.DataFrame:
    """One split of a Flickr8k folder, or all of a table."""
    ratings = load_ratings(source, images)
    return ratings[ratings.split == flickr8k_split] if Flickr8k.is_at(Path(source)) else ratings


def accepted_captions(ratings: pd.DataFrame) -> list[Example]:
    """Each photo with the captions that most raters accepted, normalised."""
    by_photo = ratings[ratings.rating > 0.5].groupby("image", sort=False).caption
    return [Example(Photo(image), list(dict.fromkeys(map(normalise, captions)))) for image, captions in by_photo]


def random_sample(ratings: pd.DataFrame) -> pd.DataFrame:
    """Without the pairs that a reward's opinion chose for rating."""
    if "review_reason" not in ratings:  # The caller made the table.
        return ratings
    return ratings[ratings.review_reason.fillna(routes.NO_REASON) == routes.NO_REASON]


def one_caption_per_photo(ratings: pd.DataFrame) -> pd.DataFrame:
    """Independent rows, since a photo's captions tend to be right or wrong together. A hash of each pair draws them."""
    keys = photo_keys(ratings)
    lots = [position(f"draw {key} {normalise(caption)}") for key, caption in zip(keys, ratings.caption, strict=True)]
    order = np.argsort(lots)
    return ratings.iloc[order][~keys.iloc[order].duplicated().to_numpy()]


def photo_keys(ratings: pd.DataFrame) -> pd.Series:
    """The content hash of each row's photo."""
    return ratings.image.map({path: Photo(path).key for path in ratings.image.unique()})


def pair_keys(ratings: pd.DataFrame) -> list[pd.Series]:
    """Group by these to match pairs across files, whatever their paths and their captions' case."""
    return [photo_keys(ratings), ratings.caption.map(normalise)]


def task_of(source: Source) -> Task:
    """Which question its raters answered. A table tells by its `vote` column, and for choices a `rival` beside it."""
    path = Path(source)
    if is_store(path):
        return Store(path).study().task
    first = next(answers_in(source), None) if path.is_file() else None
    if first is None or not has_cell(first.cells, "vote"):
        return "votes"
    if {"rival", "vote"} <= first.cells.keys():
        return "pairs"
    return "claims" if not source.rating_column and _holds_marks(source) else "votes"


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
    return as_text(cell_at(record.cells, rater_column(record.cells, source)))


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


def _holds_marks(source: Source) -> bool:
    """By the first vote that tells. An empty list may be no marks, or no raters' answers yet."""
    has_empty_list = False
    for record in answers_in(source):
        vote = as_text(cell_at(record.cells, "vote"))
        if vote.lower() not in ("", "skip", "[]"):
            return bool(MARKS.fullmatch(vote))
        has_empty_list |= vote == "[]"
    return has_empty_list


def _table(source: Source) -> Iterator[_Tally]:
    path = Path(source)
    if not path.is_file():
        raise InputError(f"There is no table at {path}. Check the path.")
    if (task := task_of(source)) != "votes":
        raise InputError(f"{path} holds no yes and no, but {_OTHER_TASKS[task]}.")
    _check_rating_column(source)
    blank = 0
    previous_row = None
    for record in answers_in(source):
        try:
            image, caption = photo_and_caption(record)
            answers = row_answers(record.cells, source)
            reason = routes.review_reason(record.cells)
            if len(answers) > 1 and record.row == previous_row:
                raise InputError("it has several captions and several ratings. Give each caption a row of its own.")
        except InputError as error:
            raise InputError(f"{record.where}: {error}") from None
        yield from (_Tally(image, caption, *answer, review_reason=reason) for answer in answers if answer)
        blank += answers.count(None)
        previous_row = record.row
    if blank:
        logger.warning("%s: left out %d rows whose rating is blank, or a mark such as NaN or n/a.", path, blank)


def _check_rating_column(source: Source) -> None:
    """Some row must have it. One that nobody has rated yet may not."""
    column = source.rating_column
    if column and not any(has_cell(record.cells, column) for record in answers_in(source)):
        first = next(answers_in(source), None)
        if first is not None:
            raise InputError(
                f"{source} has no '{column}' column; its columns are {paths_in(first.cells)}. Check --rating-column."
            )
