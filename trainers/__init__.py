"""Trainers that tune image captioners on the VQAR reward."""

from importlib import import_module
from typing import TYPE_CHECKING, Any

if TYPE_CHECKING:
    from vqar_reward.data.photo_sets import load_photo_set
    from vqar_trainers.monitor import RewardMonitor
    from vqar_trainers.ppo_trainer import PPOConfig, PPOTrainer
    from vqar_trainers.rewards import detail_reward, repetition_reward
    from vqar_trainers.trl_blip import blip_trainer

__all__ = [
    "PPOConfig",
    "PPOTrainer",
    "RewardMonitor",
    "blip_trainer",
    "detail_reward",
    "load_photo_set",
    "repetition_reward",
]

_MODULES = {
    "PPOConfig": "vqar_trainers.ppo_trainer",
    "PPOTrainer": "vqar_trainers.ppo_trainer",
    "RewardMonitor": "vqar_trainers.monitor",
    "blip_trainer": "vqar_trainers.trl_blip",
    "detail_reward": "vqar_trainers.rewards",
    "load_photo_set": "vqar_reward.data.photo_sets",
    "repetition_reward": "vqar_trainers.rewards",
}


def __getattr__(name: str) -> Any:
    if name not in _MODULES:
        raise AttributeError(f"module {__name__!r} has no attribute {name!r}")
    return getattr(import_module(_MODULES[name]), name)
