"""Ratings, choices and graded captions in one form, as which of two captions is preferred; and who agrees."""

from collections.abc import Mapping

import numpy as np
import pandas as pd

from vqar_reward.data.splits import photo_position
from vqar_reward.evaluation.protocols import rated_apart
from vqar_reward.scorers.scorer import Scorer
from vqar_reward.stats.intervals import Interval, compare_all, mean_of
from vqar_reward.stats.metrics import wins

# A row is two captions, each with its photo, and the `share` of readers who prefer the first. Rows of one `group`
# have captions in common, and their `weight` adds up to about the number of those.
COLUMNS = ["image", "caption", "rival_image", "rival", "share", "weight", "group"]
_MOST_PAIRS = 28  # of a group: all that eight captions make. More would cost much and tell little.
_LONE_CAPTIONS = 4  # in a group, of photos that have no other caption to be compared with


def from_ratings(ratings: pd.DataFrame) -> pd.DataFrame:
    """A photo's captions are compared with each other, and a photo's only caption with those of a few such photos."""
    is_lone = ~ratings.image.duplicated(keep=False)
    lone_group = ratings.image[is_lone].map(photo_position).rank(method="first") // _LONE_CAPTIONS
    return _within_groups(ratings, ratings.rating, ratings.image.where(~is_lone, lone_group.astype(str)))


def from_choices(choices: pd.DataFrame) -> pd.DataFrame:
    return choices.assign(rival_image=choices.image, weight=1.0, group=choices.image)[COLUMNS]


def from_ranks(labels: pd.DataFrame) -> pd.DataFrame:
    """Of what `load_grades` read: by the ranks, or in a group that lacks some, by the grades."""
    graded = labels[labels.added.isna()].drop_duplicates(["group", "caption"])
    is_ranked = graded["rank"].notna().groupby(graded.group).transform("all")
    return _within_groups(graded, graded.grade.where(~is_ranked, -graded["rank"]), graded.group)


def from_additions(labels: pd.DataFrame) -> pd.DataFrame:
    """Each longer caption against the one before it."""
    added = labels[labels.added.notna()]
    shares = (added.added == "true").astype(float)
    return added.assign(rival_image=added.image, rival=added.before, share=shares, weight=1.0)[COLUMNS]


def leads(scorer: Scorer, pairs: pd.DataFrame) -> np.ndarray:
    """How far each first caption's grade lies above its rival's."""
    captions, places = distinct_captions(pairs)
    grades = scorer.grades(captions.image, captions.caption, progress=True)
    return grades[places[:, 0]] - grades[places[:, 1]]


def agreement_on_order(
    scorers: Mapping[str, Scorer], pairs: pd.DataFrame
) -> tuple[dict[str, Interval], dict[str, dict[str, Interval]]]:
    """How often each scorer's grade prefers what readers did, and its paired lead over each later scorer."""
    pairs = pairs[pairs.share != 0.5]
    sides = np.where(pairs.share > 0.5, 1, -1)
    right = {name: wins(sides * leads(scorer, pairs), np.zeros(len(pairs))) for name, scorer in scorers.items()}
    return compare_all(mean_of, right, sides, pairs.group)


def distinct_captions(pairs: pd.DataFrame) -> tuple[pd.DataFrame, np.ndarray]:
    """Each `image` and `caption` once, photo by photo; and the places of every pair's two among them."""
    rivals = pairs[["rival_image", "rival"]].set_axis(["image", "caption"], axis=1)
    by_caption = pd.concat([pairs[["image", "caption"]], rivals]).groupby(["image", "caption"])
    captions = by_caption.size().index.to_frame(index=False)
    places = by_caption.ngroup().to_numpy(copy=True)  # of all the first captions, and then of all the rivals
    return captions, places.reshape(2, -1).T


def _within_groups(rows: pd.DataFrame, merits: pd.Series, groups: pd.Series) -> pd.DataFrame:
    better, worse = rated_apart(merits.to_numpy(), groups).T
    images = rows.image.to_numpy()
    captions = rows.caption.to_numpy()
    sides = {
        "image": images[better],
        "caption": captions[better],
        "rival_image": images[worse],
        "rival": captions[worse],
    }
    pairs = pd.DataFrame(sides).assign(share=1.0, group=groups.to_numpy()[better])
    pairs = pairs.sample(frac=1, random_state=0).groupby("group").head(_MOST_PAIRS)
    pairs_in_group = pairs.groupby("group").share.transform("size")
    return pairs.assign(weight=np.sqrt(2 / pairs_in_group))[COLUMNS]  # n captions make about n * n / 2 pairs.
