"""The one loader behind every `--model` and `--reward_name_or_path`."""

import os
from collections.abc import Mapping
from functools import cache, partial
from pathlib import Path
from typing import Any

from vqar_reward.errors import InputError
from vqar_reward.reward.model import VQARReward
from vqar_reward.scorers.chat_client import is_endpoint
from vqar_reward.scorers.endpoint import Endpoint
from vqar_reward.scorers.remote import Remote
from vqar_reward.scorers.scorer import Scorer
from vqar_reward.scorers.screened import Screened


def load_reward(
    name: str | os.PathLike | None = None, *, request_options: Mapping[str, Any] | None = None, **options: Any
) -> Scorer:
    """The scorer of that name, ready to score.

    Args:
        name: "fast", which is the default; "unpadded", the same with `unpadded=True`; "strict"; "cosine", the
            calibrated baseline; a reward's folder or Hub id; the URL of `vqar-reward serve`; or that of a chat model,
            such as one that ends in /v1. A folder wins over a name.
        request_options: For a chat model's URL: fields to add to each request, such as `reasoning_effort`. None as a
            value leaves a field out. By default they are the JSON object in $VQAR_REQUEST_OPTIONS.
        options: As for `VQARReward.from_pretrained`, such as `device`, `dtype` and `feature_cache`.
    """
    is_url = str(name).startswith(("http://", "https://"))
    if is_url and is_endpoint(str(name)):
        return Endpoint(str(name), options.get("feature_cache"), request_options)
    if request_options is not None:
        raise InputError("request_options are for a chat model's URL, such as one that ends in /v1. Leave them out.")
    if is_url:
        return Remote(str(name), baseline=cache(partial(load_reward, "cosine", **options)))
    if name == "cosine" and not Path(name).is_dir():
        return VQARReward.from_pretrained(**options).baseline()
    if name == "unpadded" and not Path(name).is_dir():
        name = "fast"
        options = options | {"unpadded": True}
    return VQARReward.from_pretrained(name, **options).preload()


def screened(reward: Scorer, threshold: float, form: bool) -> Scorer:
    """`reward`, asked only about the pairs to which the fast reward gives `threshold` or more."""
    fast = VQARReward.from_pretrained(device=getattr(reward, "device", None))
    if isinstance(reward, VQARReward):
        fast.share_backbone(reward)
    return Screened(fast if form else fast.without_form(), threshold, reward)
