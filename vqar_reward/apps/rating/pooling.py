"""Each task's answers, pooled into the rows that training reads and the figures that describe them."""

from collections.abc import Callable
from fractions import Fraction
from functools import cache
from typing import Any, NamedTuple

import numpy as np
import pandas as pd

from vqar_reward.apps.rating.marks import label_claims, marks_in
from vqar_reward.apps.rating.marks_table import read_marks
from vqar_reward.claims.splitting import split_claims
from vqar_reward.data.choices import CHOICES, DUEL, pool_choices, read_choices
from vqar_reward.data.labelled_claims import claims_row, is_marked
from vqar_reward.data.ratings import MAX_SKIPS, pool, read_tallies
from vqar_reward.data.routes import NO_REASON
from vqar_reward.data.sources import Source
from vqar_reward.data.splits import SPLITS, split_of
from vqar_reward.data.store import Task, content_of
from vqar_reward.errors import InputError

_MOST_BARS = 9  # With eight votes a pair there are nine ratings, and each still gets a bar.


class Pooled(NamedTuple):
    rows: pd.DataFrame  # to write
    splits: pd.Series  # of each row
    tallies: pd.DataFrame  # for `reliability`, in which `image` and `caption` name the thing that was judged
    figures: dict[str, Any]


class Pooling(NamedTuple):
    read: Callable[[Source], pd.DataFrame]  # a row for each answer, with its `rater`
    pool: Callable[[pd.DataFrame, Source], Pooled]


def _pool_votes(tallies: pd.DataFrame, source: Source) -> Pooled:
    pairs = pool(tallies, source)
    has_counts = not tallies.is_share.any()
    yes = (pairs.rating * pairs.votes).round().astype(int)
    splits = _splits(pairs.image)
    columns = {"yes": yes, "no": (pairs.votes - yes).astype(int)} if has_counts else {"rating": pairs.rating}
    if (pairs.review_reason != NO_REASON).any():
        columns["review_reason"] = pairs.review_reason
    eighths = np.bincount((pairs.rating * 8).round().astype(int), minlength=9)

    def statistics(split_pairs: pd.DataFrame) -> dict[str, float]:
        return {
            "photos": split_pairs.image.nunique(),
            "captions": split_pairs.caption.nunique(),
            "pairs": len(split_pairs),
            "votes": int(split_pairs.votes.sum()) if has_counts else np.nan,
            "mean_rating": float(split_pairs.rating.mean()),
            "accepted": float((split_pairs.rating > 0.5).mean()),
        }

    figures = {
        **_sizes(pairs, tallies, ["image", "caption"]),
        "histogram": {f"{eighth}/8": int(count) for eighth, count in enumerate(eighths)},
        "shares": _shares(pairs.rating, has_counts),
        "splits": {name: statistics(pairs[splits == name]) for name in SPLITS},
    }
    return Pooled(pairs[["image", "caption"]].assign(**columns), splits, tallies, figures)


def _pool_marks(answers: pd.DataFrame, source: Source) -> Pooled:
    rows = []
    for (image, caption), caption_answers in answers.groupby(["image", "caption"], sort=False):
        marks = [marks_in(vote) for vote in caption_answers.vote if vote != "skip"]
        skips = len(caption_answers) - len(marks)
        if marks and skips <= MAX_SKIPS:
            row = claims_row(image, caption, label_claims(caption, marks), "people")
            rows.append(row | {"source": caption_answers.source.iloc[0]})
    if not rows:
        raise InputError(f"{source} holds no usable marks: no caption has an answer, and two skips at most. Rate more.")
    table = pd.DataFrame(rows)
    table["split"] = _splits(table.image)

    def statistics(split_rows: pd.DataFrame) -> dict[str, float]:
        labels = [claim["label"] for claims in split_rows.claims for claim in claims]
        counts = {"claims": len(labels), "false": labels.count("false"), "unsure": labels.count("unsure")}
        return {"photos": split_rows.image.nunique(), "captions": len(split_rows)} | counts

    splits = {name: statistics(table[table.split == name]) for name in SPLITS}
    figures = _sizes(table, answers, ["image", "caption"]) | {"splits": splits}
    return Pooled(table, table.split, _by_claim(answers), figures)


def _by_claim(answers: pd.DataFrame) -> pd.DataFrame:
    """A claim that a rater left unmarked has their yes."""
    rows = []
    for answer in answers.itertuples():
        is_skipped = answer.vote == "skip"
        for claim in split_claims(answer.caption):
            is_false = not is_skipped and is_marked((claim.start, claim.end), marks_in(answer.vote))
            is_true = not (is_skipped or is_false)
            claim_key = f"{claim.start} {answer.caption}"
            rows.append((answer.image, claim_key, answer.rater, int(is_true), int(is_false), int(is_skipped)))
    return pd.DataFrame(rows, columns=["image", "caption", "rater", "yes", "no", "skips"])


def _pool_choices(answers: pd.DataFrame, source: Source) -> Pooled:
    duels = pool_choices(answers, source)
    splits = _splits(answers.image)
    duels["split"] = duels.image.map(dict(zip(answers.image, splits, strict=True)))
    one_hot = answers[["yes", "no", "ties", "skips"]].to_numpy()  # in the order of `CHOICES`
    votes = np.array(CHOICES)[one_hot.argmax(1)]

    def statistics(split_duels: pd.DataFrame) -> dict[str, float]:
        counts = {"votes": int(split_duels.votes.sum()), "ties": int(split_duels.ties.sum())}
        return {"photos": split_duels.image.nunique(), "pairs": len(split_duels)} | counts

    by_split = {name: statistics(duels[duels.split == name]) for name in SPLITS}
    figures = _sizes(duels, answers, DUEL) | {"splits": by_split}
    tallies = answers.assign(caption=answers.groupby(DUEL).ngroup())
    return Pooled(answers[[*DUEL, "rater"]].assign(vote=votes), splits, tallies, figures)


def _sizes(kept: pd.DataFrame, answers: pd.DataFrame, columns: list[str]) -> dict[str, Any]:
    return {"pairs": len(kept), "dropped_pairs": len(answers.drop_duplicates(columns)) - len(kept)}


def _splits(images: pd.Series) -> pd.Series:
    """Copies of a photo stay together, as they do in training."""
    splits = images.map(split_of)
    contents = images.map(cache(content_of))
    return splits.groupby(contents).transform("first")


def _shares(ratings: pd.Series, has_counts: bool) -> dict[str, int]:
    """How many pairs have each rating, or where there are many, each fifth of the scale."""

    def label_of(share: float) -> str:
        return str(Fraction(share).limit_denominator()) if has_counts else f"{share:.3g}"

    if ratings.nunique() <= _MOST_BARS:
        counts = ratings.sort_values().map(label_of).value_counts(sort=False)
        return {label: int(count) for label, count in counts.items()}
    fifths = (ratings * 5).round(9).astype(int)  # Rounding keeps a rating that lies on an edge from falling below it.
    fifth_counts = np.bincount(np.minimum(fifths, 4), minlength=5)  # A rating of 1 belongs to the last.
    return {f"{fifth / 5:g}\u2013{(fifth + 1) / 5:g}": int(count) for fifth, count in enumerate(fifth_counts)}


POOLINGS: dict[Task, Pooling] = {
    "votes": Pooling(read_tallies, _pool_votes),
    "claims": Pooling(read_marks, _pool_marks),
    "pairs": Pooling(read_choices, _pool_choices),
}
