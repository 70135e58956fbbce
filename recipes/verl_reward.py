"""A custom reward function for verl. Each row's `extra_info` needs an `image`: a path, bytes or an image cell.

    custom_reward_function.path=recipes/verl_reward.py +custom_reward_function.reward_kwargs.model=http://HOST:PORT

Without `model` it loads the fast reward in verl's own process.
"""

from functools import cache
from typing import Any

from vqar_reward import InputError, load_reward

_loaded = cache(load_reward)


def compute_score(
    data_source: str,
    solution_str: str,
    ground_truth: Any,
    extra_info: dict | None = None,
    model: str = "fast",
    **_: Any,
) -> float:
    if not extra_info or "image" not in extra_info:
        raise InputError("The VQAR reward needs the photo. Put it in each row's extra_info, as `image`.")
    return _loaded(model).as_trl_reward()(completions=[solution_str], image=[extra_info["image"]])[0]
