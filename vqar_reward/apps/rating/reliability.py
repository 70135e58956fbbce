"""How far raters agree, as pure functions. A figure that the votes cannot support is NaN."""

import math
from typing import Any

import numpy as np
import pandas as pd

from vqar_reward.data.ratings import MAX_SKIPS

MIN_VOTES_OF_A_KIND = 5  # With fewer, a rater's share of agreement is mostly luck.
LOW_AGREEMENT = 0.6  # a little above the 0.5 that guessing scores
_ANSWERS = ["yes", "no", "ties"]
# A rater spoils a small team's votes if they gave this share of them, and alpha would be this much higher without.
_LARGE_SHARE = 0.1
_LARGE_GAIN = 0.3


def summary(tallies: pd.DataFrame) -> dict[str, Any]:
    """Of rows with `image`, `caption`, `rater`, and counts of `yes`, `no`, `skips` and perhaps `ties`."""
    alpha = _alpha(tallies)
    raters = rater_agreement(tallies)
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


def interval_alpha(votes: np.ndarray, sums: np.ndarray, squares: np.ndarray) -> float:
    """The same for grades, which disagree by their squared difference. For grades of 0 and 1 the two are equal.

    It takes each pair's number of grades, their sum, and the sum of their squares.
    """
    moments = np.array([votes, sums, squares], dtype=float)
    moments = moments[:, moments[0] > 1]

    def disagreement(totals: np.ndarray) -> np.ndarray:
        count, total, total_of_squares = totals
        return (count * total_of_squares - total**2) / (count - 1)

    if not moments.size:
        return math.nan
    expected = disagreement(moments.sum(1))
    if np.isclose(expected, 0):
        return math.nan
    return float(1 - disagreement(moments).sum() / expected)


def retest_differences(first: np.ndarray, second: np.ndarray) -> dict[str, float]:
    """Of two rounds' shares of yes for the same pairs."""
    differences = pd.Series(first - second, dtype=float)
    close = differences.abs().round(9) <= 0.25  # Rounding keeps a difference of exactly a quarter inside.
    return {
        "pairs": len(differences),
        "mean": differences.mean(),
        "std": differences.std(),
        "within_0.25": close.mean(),
    }


def rater_agreement(tallies: pd.DataFrame) -> pd.DataFrame:
    """For each rater, the mean of two shares: yes where most others said yes, and no where most said no.

    Guessing, or always giving one answer, scores 0.5 however rare good captions are. A grade above the middle of its
    scale counts as a yes.
    """
    pair = ["image", "caption"]
    named = tallies[tallies.rater != ""]
    votes = named.groupby([*pair, "rater"])[[*named.filter(_ANSWERS), "skips"]].sum()
    lean = (votes.yes - votes.no).round(9)  # Grades are fractions, whose sums are not exact.
    others_lean = (lean.groupby(pair).transform("sum") - lean).round(6)
    others_side = np.sign(others_lean)  # 1 where most of the pair's other raters said yes, and -1 where most said no
    took_a_side = lean != 0
    has_three_raters = took_a_side.groupby(pair).transform("sum") > 2  # Of two who differ, either may be right.

    def agrees(side: int) -> pd.Series:
        is_tested = (others_side == side) & took_a_side & has_three_raters
        tested = is_tested.groupby("rater").sum()
        agreed = (is_tested & (np.sign(lean) == side)).groupby("rater").sum()
        return (agreed / tested).where(tested >= MIN_VOTES_OF_A_KIND)

    totals = votes.groupby("rater").sum()
    agreement = (agrees(1) + agrees(-1)) / 2
    return pd.DataFrame(
        {
            "answers": totals.sum(axis=1).round().astype(int),
            "share_yes": totals.yes / (totals.yes + totals.no),
            "agreement": agreement,
            "disagrees": agreement < LOW_AGREEMENT,
        }
    ).sort_values("agreement")


def _totals(tallies: pd.DataFrame, columns: list[str]) -> pd.DataFrame:
    """Of those `columns` that it has, for each pair that is kept."""
    pairs = tallies.groupby(["image", "caption"])[[*tallies.filter(columns), "skips"]].sum()
    return pairs[pairs.skips <= MAX_SKIPS].filter(columns)


def _alpha(tallies: pd.DataFrame) -> float:
    if not np.any(tallies.get("is_share", False)):
        return krippendorff_alpha(*_totals(tallies, _ANSWERS).to_numpy().T)
    # A grade is one vote, of which `yes` is a part. Any other row counts grades of 1 and of 0.
    squares = np.where(tallies.is_share, tallies.yes**2, tallies.yes)
    graded = tallies.assign(votes=(tallies.yes + tallies.no).round(), squares=squares)
    return interval_alpha(*_totals(graded, ["votes", "yes", "squares"]).to_numpy().T)


def _shared(tallies: pd.DataFrame) -> int:
    """How many pairs have two votes or more."""
    votes_by_pair = _totals(tallies, _ANSWERS).sum(axis=1).round()
    return int((votes_by_pair > 1).sum())
