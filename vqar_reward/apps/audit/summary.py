"""An audit's figures, as pure functions of its table of captions."""

import math
from collections.abc import Mapping
from typing import Any

import numpy as np
import pandas as pd
from numpy.typing import ArrayLike

from vqar_reward.apps.audit import STRONG
from vqar_reward.stats.intervals import compare, compare_means
from vqar_reward.text.words import normalise

Categories = Mapping[str, frozenset[str]]  # by photo
_STRONGEST = _MOST_REPEATED = 8


def summarise(captions: pd.DataFrame, categories: Categories | None) -> dict[str, Any]:
    """`captions` has `image`, `caption`, `variability`, `mean_distance`, and perhaps `sentiment` and `score`."""
    photos = captions.drop_duplicates("image")
    varied = photos.dropna(subset="variability")
    figures: dict[str, Any] = {
        "captions": len(captions),
        "photos": len(photos),
        "variability": {"photos": len(varied), "single_caption_photos": len(photos) - len(varied)}
        | distribution(varied.variability),
        "mean_distance": distribution(varied.mean_distance),
        "repeats": repeats(captions),
    }
    targets = {"variability": (varied, "variability")} if len(varied) else {}
    if "sentiment" in captions:
        figures["sentiment"] = _sentiment(captions)
        means = captions.groupby("image").sentiment.mean()[varied.image]
        figures["variability"]["sentiment_correlation"] = pearson(varied.variability, means)
        strong = captions[captions.sentiment.abs() > STRONG]
        targets = {"strong_sentiment": (strong, "sentiment"), "sentiment": (captions, "sentiment")} | targets
        if "score" in captions:
            figures["score_slope"] = score_slope(captions.dropna(subset="score"))
    if categories is not None:
        figures["regressions"] = {name: _regress(*target, categories) for name, target in targets.items()}
    return figures


def against(model: pd.DataFrame, people: pd.DataFrame) -> dict[str, Any]:
    """A model's sentiment beside that of the main captions of the same photos."""
    people = people[people.image.isin(model.image)]
    own, theirs = (table.groupby("image").sentiment.mean() for table in (model, people))
    shares = {
        name: (table.sentiment.abs() > STRONG).groupby(table.image).mean().to_numpy()
        for name, table in {"model": model, "people": people}.items()
    }
    difference = compare_means(shares, range(len(own)))["difference"]
    return {"correlation": pearson(own, theirs), "strong_share_difference": difference}


def repeats(captions: pd.DataFrame) -> dict[str, Any]:
    """Captions that several photos share. Variability cannot see them, since it looks within a photo."""
    by_text = captions.groupby(captions.caption.map(normalise), sort=False)
    texts = by_text.agg(caption=("caption", "first"), photos=("image", "nunique"), rows=("image", "size"))
    shared = texts[texts.photos > 1].sort_values("photos", ascending=False, kind="stable")
    commonest = shared[["caption", "photos"]][:_MOST_REPEATED].to_dict("records")
    return {"share": float(shared.rows.sum() / len(captions)), "commonest": commonest}


def score_slope(captions: pd.DataFrame) -> Any:
    """How much the score rises with a unit of sentiment, among captions of one photo."""
    values = captions[["score", "sentiment"]]
    scores, sentiments = (values - values.groupby(captions.image).transform("mean")).to_numpy().T

    def slope(y: np.ndarray, x: np.ndarray) -> float:
        return float(x @ y / (x @ x)) if x @ x > 1e-12 else math.nan

    return compare(slope, {"slope": scores}, sentiments, captions.image)["slope"]


def distribution(values: pd.Series) -> dict[str, float]:
    quantiles = {f"p{share}": values.quantile(share / 100) for share in (5, 50, 95)}
    return {name: float(value) for name, value in ({"mean": values.mean(), "std": values.std()} | quantiles).items()}


def pearson(first: ArrayLike, second: ArrayLike) -> float:
    both = np.array([first, second], dtype=float)
    return float(np.corrcoef(both)[0, 1]) if both.shape[1] > 2 and np.ptp(both, axis=1).all() else math.nan


def _sentiment(captions: pd.DataFrame) -> dict[str, Any]:
    strong = captions.sentiment.abs() > STRONG
    ranked = captions[strong].drop_duplicates("caption").sort_values("sentiment")[["caption", "sentiment"]]
    return distribution(captions.sentiment) | {
        "strong_share": float(strong.mean()),
        "positive_share": float((captions.sentiment > STRONG).mean()),
        "negative_share": float((captions.sentiment < -STRONG).mean()),
        "photos_by_strong_captions": strong.groupby(captions.image).sum().value_counts().sort_index().to_dict(),
        "most_positive": ranked[ranked.sentiment > 0][::-1][:_STRONGEST].to_dict("records"),
        "most_negative": ranked[ranked.sentiment < 0][:_STRONGEST].to_dict("records"),
    }


def _regress(rows: pd.DataFrame, column: str, categories: Categories) -> dict[str, Any]:
    from vqar_reward.apps.audit.regression import regress

    rows = rows[rows.image.isin(categories)]
    return regress(rows[column].to_numpy(), [categories[image] for image in rows.image])
