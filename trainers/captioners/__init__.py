"""One small adapter for each family of captioners."""

from typing import Any

from vqar_reward.errors import InputError
from vqar_trainers.captioners.base import Captioner, Samples
from vqar_trainers.captioners.blip import Blip
from vqar_trainers.captioners.chat import Chat

__all__ = ["Captioner", "Samples", "adapt", "family_of"]

_FAMILIES: dict[str, type[Captioner]] = {name: family for family in (Blip, Chat) for name in family.model_types}


def family_of(model_type: str) -> type[Captioner]:
    if model_type not in _FAMILIES:
        raise InputError(f"'{model_type}' models are not supported. Use a captioner of type {', '.join(_FAMILIES)}.")
    return _FAMILIES[model_type]


def adapt(model: Any, processor: Any, prompt: str | None = None, feature_cache: str | None = None) -> Captioner:
    """The adapter for a stock or peft model."""
    return family_of(model.config.model_type)(model, processor, prompt, feature_cache)
