"""People's choices between two captions, made ready for training, and how often a reward makes the same."""

from typing import Any

import pandas as pd

from vqar_reward.data.ratings import photo_keys
from vqar_reward.errors import InputError
from vqar_reward.scorers.scorer import Scorer
from vqar_reward.stats.metrics import wins


def split_by_content(choices: pd.DataFrame) -> pd.DataFrame:
    """With each photo's `key`. Two copies of a photo stay together."""
    keys = photo_keys(choices)
    return choices.assign(key=keys, split=choices.split.groupby(keys).transform("first"))


def require_winners(choices: pd.DataFrame, *splits: str) -> None:
    for name in splits:
        if not (choices.share[choices.split == name] != 0.5).any():
            raise InputError(
                f"No choice in the {name} split has a winner. A photo's name decides its split, so have people choose "
                "for about 40 photos or more."
            )


def about_choices(scorers: dict[str, Scorer], choices: pd.DataFrame) -> dict[str, Any]:
    """For the provenance: how much there was to learn from, and how often each scorer picks people's winner.

    All scorers meet the same photos: those of the test split that none of them trained on.
    """
    train = choices[choices.split == "train"]
    seen = {key for scorer in scorers.values() for key in scorer.calibration.trained_photos}
    test = choices[(choices.split == "test") & ~choices.key.isin(seen) & (choices.share != 0.5)]

    def figures(scorer: Scorer) -> dict[str, float]:
        caption_won = wins(scorer.logits(test.image, test.caption), scorer.logits(test.image, test.rival))
        people_chose_caption = test.share > 0.5
        agreement = 1 - abs(caption_won - people_chose_caption)
        return {"pairs": len(test), "accuracy": float(agreement.mean())}

    tested = {name: figures(scorer) for name, scorer in scorers.items()} if len(test) else {}
    return {"photos": train.key.nunique(), "pairs": len(train), "test": tested}
