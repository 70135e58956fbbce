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
from vqar_reward.data.sources import Source
from vqar_reward.data.splits import SPLITS, split_of
from vqar_reward.data.store import Task, content_of
from vqar_reward.errors import InputError

_MOST_BARS = 9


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
    eighths = np.bincount((pairs.rating * 8).round().astype(int), minlength=9)

    def statistics(own: pd.DataFrame) -> dict[str, float]:
        return {
            "photos": own.image.nunique(),
            "captions": own.caption.nunique(),
            "pairs": len(own),
            "votes": int(own.votes.sum()) if has_counts else np.nan,
            "mean_rating": float(own.rating.mean()),
            "accepted": float((own.rating > 0.5).mean()),
        }

    figures = {
        **_sizes(pairs, tallies, ["image", "caption"]),
        "histogram": {f"{n}/8": int(count) for n, count in enumerate(eighths)},
        "shares": _shares(pairs.rating, has_counts),
        "splits": {name: statistics(pairs[splits == name]) for name in SPLITS},
    }
    return Pooled(pairs[["image", "caption"]].assign(**columns), splits, tallies, figures)


def _pool_marks(answers: pd.DataFrame, source: Source) -> Pooled:
    rows = []
    for (image, caption), own in answers.groupby(["image", "caption"], sort=False):
        marks = [marks_in(vote) for vote in own.vote if vote != "skip"]
        if marks and len(own) - len(marks) <= MAX_SKIPS:
            rows.append(
                claims_row(image, caption, label_claims(caption, marks), "people") | {"source": own.source.iloc[0]}
            )
    if not rows:
        raise InputError(f"{source} holds no usable marks: no caption has an answer, and two skips at most. Rate more.")
    table = pd.DataFrame(rows)
    table["split"] = _splits(table.image)

    def statistics(own: pd.DataFrame) -> dict[str, float]:
        labels = [claim["label"] for claims in own.claims for claim in claims]
        counts = {"claims": len(labels), "false": labels.count("false"), "unsure": labels.count("unsure")}
        return {"photos": own.image.nunique(), "captions": len(own)} | counts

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
            votes = map(int, (not (is_skipped or is_false), is_false, is_skipped))
            rows.append((answer.image, f"{claim.start} {answer.caption}", answer.rater, *votes))
    return pd.DataFrame(rows, columns=["image", "caption", "rater", "yes", "no", "skips"])


def _pool_choices(answers: pd.DataFrame, source: Source) -> Pooled:
    duels = pool_choices(answers, source)
    splits = _splits(answers.image)
    duels["split"] = duels.image.map(dict(zip(answers.image, splits, strict=True)))
    votes = np.array(CHOICES)[answers[["yes", "no", "ties", "skips"]].to_numpy().argmax(1)]

    def statistics(own: pd.DataFrame) -> dict[str, float]:
        counts = {"votes": int(own.votes.sum()), "ties": int(own.ties.sum())}
        return {"photos": own.image.nunique(), "pairs": len(own)} | counts

    figures = _sizes(duels, answers, DUEL) | {
        "splits": {name: statistics(duels[duels.split == name]) for name in SPLITS}
    }
    tallies = answers.assign(caption=answers.groupby(DUEL).ngroup())
    return Pooled(answers[[*DUEL, "rater"]].assign(vote=votes), splits, tallies, figures)


def _sizes(kept: pd.DataFrame, answers: pd.DataFrame, columns: list[str]) -> dict[str, Any]:
    return {"pairs": len(kept), "dropped_pairs": len(answers.drop_duplicates(columns)) - len(kept)}


def _splits(images: pd.Series) -> pd.Series:
    """Copies of a photo stay together, as they do in training."""
    return images.map(split_of).groupby(images.map(cache(content_of))).transform("first")


def _shares(ratings: pd.Series, has_counts: bool) -> dict[str, int]:
    """How many pairs have each rating, or where there are many, each fifth of the scale."""
    if ratings.nunique() <= _MOST_BARS:
        name = (lambda share: str(Fraction(share).limit_denominator())) if has_counts else "{:.3g}".format
        counts = ratings.sort_values().map(name).value_counts(sort=False)
        return {label: int(count) for label, count in counts.items()}
    fifths = np.bincount(np.minimum((ratings * 5).round(9).astype(int), 4), minlength=5)
    return {f"{at / 5:g}\u2013{(at + 1) / 5:g}": int(count) for at, count in enumerate(fifths)}


POOLINGS: dict[Task, Pooling] = {
    "votes": Pooling(read_tallies, _pool_votes),
    "claims": Pooling(read_marks, _pool_marks),
    "pairs": Pooling(read_choices, _pool_choices),
}
