"""Trainers that tune image captioners on the VQAR reward."""

from importlib import import_module
from typing import TYPE_CHECKING, Any

if TYPE_CHECKING:
    from vqar_reward.data.photo_sets import load_photo_set as load_photo_set
    from vqar_trainers.monitor.callback import RewardMonitor as RewardMonitor
    from vqar_trainers.objectives.best_of_n import BestOfNConfig as BestOfNConfig
    from vqar_trainers.objectives.best_of_n import BestOfNTrainer as BestOfNTrainer
    from vqar_trainers.objectives.ppo import PPOConfig as PPOConfig
    from vqar_trainers.objectives.ppo import PPOTrainer as PPOTrainer
    from vqar_trainers.objectives.trl_blip import blip_trainer as blip_trainer
    from vqar_trainers.rewards import brevity_reward as brevity_reward
    from vqar_trainers.rewards import detail_reward as detail_reward
    from vqar_trainers.rewards import object_reward as object_reward
    from vqar_trainers.rewards import repetition_reward as repetition_reward

_MODULES = {
    "BestOfNConfig": "vqar_trainers.objectives.best_of_n",
    "BestOfNTrainer": "vqar_trainers.objectives.best_of_n",
    "PPOConfig": "vqar_trainers.objectives.ppo",
    "PPOTrainer": "vqar_trainers.objectives.ppo",
    "RewardMonitor": "vqar_trainers.monitor.callback",
    "blip_trainer": "vqar_trainers.objectives.trl_blip",
    "brevity_reward": "vqar_trainers.rewards",
    "detail_reward": "vqar_trainers.rewards",
    "load_photo_set": "vqar_reward.data.photo_sets",
    "object_reward": "vqar_trainers.rewards",
    "repetition_reward": "vqar_trainers.rewards",
}
__all__ = [*_MODULES]


def __getattr__(name: str) -> Any:
    if name not in _MODULES:
        raise AttributeError(f"module {__name__!r} has no attribute {name!r}")
    return getattr(import_module(_MODULES[name]), name)
