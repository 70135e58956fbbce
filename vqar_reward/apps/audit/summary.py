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
_SHOWN_STRONGEST = 8  # captions of each sign
_SHOWN_REPEATS = 8


def summarise(captions: pd.DataFrame, categories: Categories | None) -> dict[str, Any]:
    """`captions` has `image`, `caption`, `variability`, `mean_distance`, and perhaps `sentiment` and `score`."""
    photos = captions.drop_duplicates("image")
    varied = photos.dropna(subset="variability")  # those with two captions or more
    photo_counts = {"photos": len(varied), "single_caption_photos": len(photos) - len(varied)}
    figures: dict[str, Any] = {
        "captions": len(captions),
        "photos": len(photos),
        "variability": photo_counts | distribution(varied.variability),
        "mean_distance": distribution(varied.mean_distance),
        "repeats": repeats(captions),
    }
    # Each regression has its rows, and the column that it explains.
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
        figures["regressions"] = {name: _regress(rows, column, categories) for name, (rows, column) in targets.items()}
    return figures


def against(model: pd.DataFrame, people: pd.DataFrame) -> dict[str, Any]:
    """A model's sentiment beside that of the main captions of the same photos."""
    people = people[people.image.isin(model.image)]
    model_means = model.groupby("image").sentiment.mean()
    people_means = people.groupby("image").sentiment.mean()
    shares = {"model": _strong_share_by_photo(model), "people": _strong_share_by_photo(people)}
    difference = compare_means(shares, range(len(model_means)))["difference"]
    return {"correlation": pearson(model_means, people_means), "strong_share_difference": difference}


def repeats(captions: pd.DataFrame) -> dict[str, Any]:
    """Captions that several photos share. Variability cannot see them, since it looks within a photo."""
    by_text = captions.groupby(captions.caption.map(normalise), sort=False)
    texts = by_text.agg(caption=("caption", "first"), photos=("image", "nunique"), rows=("image", "size"))
    shared = texts[texts.photos > 1].sort_values("photos", ascending=False, kind="stable")
    commonest = shared[["caption", "photos"]][:_SHOWN_REPEATS].to_dict("records")
    return {"share": float(shared.rows.sum() / len(captions)), "commonest": commonest}


def score_slope(captions: pd.DataFrame) -> Any:
    """How much the score rises with a unit of sentiment, among captions of one photo."""
    values = captions[["score", "sentiment"]]
    centred = values - values.groupby(captions.image).transform("mean")
    scores, sentiments = centred.to_numpy().T

    def slope(drawn_scores: np.ndarray, drawn_sentiments: np.ndarray) -> float:
        squares = drawn_sentiments @ drawn_sentiments  # Where sentiment never varies, only rounding is left of this.
        return float(drawn_sentiments @ drawn_scores / squares) if squares > 1e-12 else math.nan

    return compare(slope, {"slope": scores}, sentiments, captions.image)["slope"]


def distribution(values: pd.Series) -> dict[str, float]:
    quantiles = {f"p{percent}": float(values.quantile(percent / 100)) for percent in (5, 50, 95)}
    return {"mean": float(values.mean()), "std": float(values.std())} | quantiles


def pearson(first: ArrayLike, second: ArrayLike) -> float:
    both = np.array([first, second], dtype=float)
    is_defined = both.shape[1] > 2 and np.ptp(both, axis=1).all()  # It needs three points, and both must vary.
    return float(np.corrcoef(both)[0, 1]) if is_defined else math.nan


def _strong_share_by_photo(captions: pd.DataFrame) -> np.ndarray:
    is_strong = captions.sentiment.abs() > STRONG
    return is_strong.groupby(captions.image).mean().to_numpy()


def _sentiment(captions: pd.DataFrame) -> dict[str, Any]:
    is_strong = captions.sentiment.abs() > STRONG
    ranked = captions[is_strong].drop_duplicates("caption").sort_values("sentiment")[["caption", "sentiment"]]
    return distribution(captions.sentiment) | {
        "strong_share": float(is_strong.mean()),
        "positive_share": float((captions.sentiment > STRONG).mean()),
        "negative_share": float((captions.sentiment < -STRONG).mean()),
        "photos_by_strong_captions": is_strong.groupby(captions.image).sum().value_counts().sort_index().to_dict(),
        "most_positive": ranked[ranked.sentiment > 0][::-1][:_SHOWN_STRONGEST].to_dict("records"),
        "most_negative": ranked[ranked.sentiment < 0][:_SHOWN_STRONGEST].to_dict("records"),
    }


def _regress(rows: pd.DataFrame, column: str, categories: Categories) -> dict[str, Any]:
    from vqar_reward.apps.audit.regression import regress

    rows = rows[rows.image.isin(categories)]
    return regress(rows[column].to_numpy(), [categories[image] for image in rows.image])
