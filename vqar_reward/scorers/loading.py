"""The one loader behind every `--model` and `--reward_name_or_path`."""

import os
from functools import cache, partial
from pathlib import Path
from typing import Any

from vqar_reward.scorers.base import Scorer
from vqar_reward.scorers.endpoint import Endpoint, is_endpoint
from vqar_reward.scorers.remote import Remote
from vqar_reward.scorers.screened import Screened
from vqar_reward.scorers.vqar.reward import VQARReward


def load_reward(name: str | os.PathLike | None = None, **options: Any) -> Scorer:
    """The scorer of that name, ready to score.

    Args:
        name: "fast", which is the default; "unpadded", the same with `unpadded=True`; "strict"; "cosine", the
            calibrated baseline; a reward's folder or Hub id; the URL of `vqar-reward serve`; or that of a chat model,
            which ends in /v1. A folder wins over a name.
        options: As for `VQARReward.from_pretrained`, such as `device`, `dtype` and `feature_cache`.
    """
    if str(name).startswith(("http://", "https://")):
        if is_endpoint(str(name)):
            return Endpoint(str(name), options.get("feature_cache"))
        return Remote(str(name), baseline=cache(partial(load_reward, "cosine", **options)))
    if name == "cosine" and not Path(name).is_dir():
        return VQARReward.from_pretrained(**options).baseline()
    if name == "unpadded" and not Path(name).is_dir():
        name, options = "fast", options | {"unpadded": True}
    return VQARReward.from_pretrained(name, **options).preload()


def screened(reward: Scorer, threshold: float, form: bool) -> Scorer:
    """`reward`, asked only about the pairs to which the fast reward gives `threshold` or more."""
    fast = VQARReward.from_pretrained(device=getattr(reward, "device", None))
    if isinstance(reward, VQARReward):
        fast.share_backbone(reward)
    return Screened(fast if form else fast.without_form(), threshold, reward)
