"""How far raters agree, as pure functions. A figure that the votes cannot support is NaN."""

import math
from typing import Any

import numpy as np
import pandas as pd

from vqar_reward.data.ratings import MAX_SKIPS

MIN_VOTES_OF_A_KIND = 5
LOW_AGREEMENT = 0.6
_ANSWERS = ["yes", "no", "ties"]
# A rater spoils a small team's votes if they gave this share of them, and alpha would be this much higher without.
_LARGE_SHARE, _LARGE_GAIN = 0.1, 0.3


def summary(tallies: pd.DataFrame) -> dict[str, Any]:
    """Of rows with `image`, `caption`, `rater`, and counts of `yes`, `no`, `skips` and perhaps `ties`."""
    alpha, raters = _alpha(tallies), rater_agreement(tallies)
    # Among three, one who guesses can pass for careful by luck, or leave too few majorities to be judged by.
    for name in raters.index[raters.answers >= _LARGE_SHARE * raters.answers.sum()]:
        rest = tallies[tallies.rater != name]
        if _alpha(rest) - alpha > _LARGE_GAIN and _shared(rest) >= 4 * MIN_VOTES_OF_A_KIND:
            raters.loc[name, "disagrees"] = True
    outliers = tallies.rater.isin(raters.index[raters.disagrees])
    return {
        "alpha": alpha,
        "shared": _shared(tallies),
        "alpha_without_outliers": _alpha(tallies[~outliers]) if outliers.any() else math.nan,
        "raters": raters.to_dict("index"),
    }


def krippendorff_alpha(*answers: np.ndarray) -> float:
    """From each pair's count of each answer: 1 less the disagreement within pairs over that between any two votes."""
    counts = np.array(answers, dtype=float)
    counts = counts[:, counts.sum(0) > 1]

    def disagreement(votes: np.ndarray) -> np.ndarray:
        return (votes.sum(0) ** 2 - (votes**2).sum(0)) / (votes.sum(0) - 1)

    if counts.any(1).sum() < 2:
        return math.nan
    return float(1 - disagreement(counts).sum() / disagreement(counts.sum(1)))


def retest_differences(first: np.ndarray, second: np.ndarray) -> dict[str, float]:
    """Of two rounds' shares of yes for the same pairs."""
    differences = pd.Series(first - second, dtype=float)
    close = differences.abs().round(9) <= 0.25
    return {
        "pairs": len(differences),
        "mean": differences.mean(),
        "std": differences.std(),
        "within_0.25": close.mean(),
    }


def rater_agreement(tallies: pd.DataFrame) -> pd.DataFrame:
    """For each rater, the mean of two shares: yes where most others said yes, and no where most said no.

    Guessing, or always giving one answer, scores 0.5 however rare good captions are.
    """
    cast = tallies[tallies.rater != ""]
    own = cast.groupby(["image", "caption", "rater"])[[*cast.filter(_ANSWERS), "skips"]].sum()
    lean = own.yes - own.no
    others = np.sign(lean.groupby(["image", "caption"]).transform("sum") - lean)

    judged = (lean != 0).groupby(["image", "caption"]).transform("sum") > 2  # Of two who differ, either may be right.

    def agrees(side: int) -> pd.Series:
        met = (others == side) & (lean != 0) & judged
        count = met.groupby("rater").sum()
        return ((met & (np.sign(lean) == side)).groupby("rater").sum() / count).where(count >= MIN_VOTES_OF_A_KIND)

    totals = own.groupby("rater").sum()
    agreement = (agrees(1) + agrees(-1)) / 2
    return pd.DataFrame(
        {
            "answers": totals.sum(axis=1).astype(int),
            "share_yes": totals.yes / (totals.yes + totals.no),
            "agreement": agreement,
            "disagrees": agreement < LOW_AGREEMENT,
        }
    ).sort_values("agreement")


def _counts(tallies: pd.DataFrame) -> pd.DataFrame:
    """Of each answer, for each pair that is kept. Ratings that are shares have none."""
    pairs = tallies.groupby(["image", "caption"])[[*tallies.filter(_ANSWERS), "skips"]].sum()
    has_counts = not np.any(tallies.get("is_share", False))
    return pairs[(pairs.skips <= MAX_SKIPS) & has_counts].filter(_ANSWERS)


def _alpha(tallies: pd.DataFrame) -> float:
    return krippendorff_alpha(*_counts(tallies).to_numpy().T)


def _shared(tallies: pd.DataFrame) -> int:
    return int((_counts(tallies).sum(axis=1) > 1).sum())
