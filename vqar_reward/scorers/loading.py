"""The one loader behind every `--model` and `--reward_name_or_path`."""

import os
from pathlib import Path
from typing import Any

from vqar_reward.scorers.base import Scorer
from vqar_reward.scorers.vqar.reward import VQARReward


def load_reward(name: str | os.PathLike | None = None, **options: Any) -> Scorer:
    """The scorer of that name, ready to score.

    Args:
        name: A reward's folder or Hub id, or "cosine" for the packaged reward's calibrated baseline. By default the
            packaged reward. A folder wins over a name.
        options: As for `VQARReward.from_pretrained`, such as `device`, `dtype` and `feature_cache`.
    """
    if name == "cosine" and not Path(name).is_dir():
        return VQARReward.from_pretrained(**options).baseline()
    return VQARReward.from_pretrained(name, **options).preload()
