"""Ratings of photos that a reward has never learned from."""

import logging
from collections.abc import Collection

import pandas as pd

from vqar_reward.data.ratings import photo_keys
from vqar_reward.errors import InputError

logger = logging.getLogger(__name__)


def without_photos(ratings: pd.DataFrame, trained_on: Collection[str]) -> tuple[pd.DataFrame, int]:
    """Drop the rows whose photo's content hash is in `trained_on`, and count those photos."""
    seen = photo_keys(ratings).isin(trained_on)
    left_out = ratings.image[seen].nunique()
    if seen.all():
        raise InputError(f"The reward was trained on all {left_out} of these photos. Use ratings of other photos.")
    if left_out:
        logger.warning(
            "Left out %d of %d photos, because the reward trained on them.", left_out, ratings.image.nunique()
        )
    return ratings[~seen], left_out
