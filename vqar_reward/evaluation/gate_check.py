"""Whether a gate's promise still holds, by people's votes on captions that it published."""

from typing import NamedTuple

import pandas as pd

from vqar_reward.data import routes
from vqar_reward.data.ratings import one_caption_per_photo
from vqar_reward.errors import InputError
from vqar_reward.evaluation.heldout import without_photos
from vqar_reward.scorers.scorer import Scorer
from vqar_reward.stats.risk_control import share_bounds


class GateCheck(NamedTuple):
    captions: int  # one for each photo
    bad: int
    low: float  # Each bound on the share of bad captions holds with the gate's confidence.
    high: float
    holds: bool | None  # None where the limit lies between the bounds


def check_gate(reward: Scorer, ratings: pd.DataFrame) -> GateCheck:
    """`ratings` are as `load_ratings` reads them. Spot checks count, and so does a random sample of all captions."""
    gate = reward.gate()
    ratings = ratings[ratings.review_reason.isin([routes.SPOT_CHECK, routes.NO_REASON])]
    if ratings.empty:
        raise InputError("These ratings hold no spot checks. Rate more of the rows that `route` sent to review.")
    ratings, _ = without_photos(ratings, reward.calibration.trained_photos)
    drawn = one_caption_per_photo(ratings)
    published = drawn[reward.score(drawn.image, drawn.caption, progress=True) >= gate.threshold]
    if published.empty:
        raise InputError(f"{reward.name} would publish none of these captions. Pass the --model that routed them.")
    bad = int((published.rating <= 0.5).sum())
    low, high = share_bounds(bad, len(published), gate.confidence)
    is_unclear = low <= gate.max_bad_share < high
    return GateCheck(len(published), bad, low, high, None if is_unclear else high <= gate.max_bad_share)
