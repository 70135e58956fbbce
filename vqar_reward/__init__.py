"""How likely is a person to accept this caption for this photo?"""

from importlib import import_module
from typing import TYPE_CHECKING, Any

if TYPE_CHECKING:
    from vqar_reward.errors import InputError
    from vqar_reward.reward import VQARReward

__all__ = ["InputError", "VQARReward"]

# Importing transformers takes seconds, and `vqar-reward --help` must not wait for it.
_MODULES = {"InputError": "vqar_reward.errors", "VQARReward": "vqar_reward.reward"}


def __getattr__(name: str) -> Any:
    if name not in _MODULES:
        raise AttributeError(f"module {__name__!r} has no attribute {name!r}")
    return getattr(import_module(_MODULES[name]), name)
