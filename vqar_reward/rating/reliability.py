"""How far raters agree, as pure functions. A figure that the votes cannot support is NaN."""

import math

import numpy as np
import pandas as pd

MIN_VOTES_OF_A_KIND = 5
LOW_AGREEMENT = 0.6


def krippendorff_alpha(yes: np.ndarray, no: np.ndarray) -> float:
    """From each pair's counts: 1 less the disagreement within pairs over that between any two votes."""
    yes, no = yes[yes + no > 1], no[yes + no > 1]
    if not (yes.any() and no.any()):
        return math.nan
    within, between = (yes * no / (yes + no - 1)).sum(), yes.sum() * no.sum() / ((yes + no).sum() - 1)
    return float(1 - within / between)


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
    own = cast.groupby(["image", "caption", "rater"])[["yes", "no", "skips"]].sum()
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
