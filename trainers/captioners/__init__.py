"""One small adapter for each family of captioners. A new family is a new file in this folder."""

import pkgutil
from importlib import import_module
from typing import Any

from vqar_reward.errors import InputError
from vqar_trainers.captioners.base import FAMILIES, Captioner, Samples

__all__ = ["Captioner", "Samples", "adapt", "family_of"]

for _module in pkgutil.iter_modules(__path__):
    import_module(f"{__name__}.{_module.name}")


def family_of(model_type: str) -> type[Captioner]:
    if model_type not in FAMILIES:
        raise InputError(f"'{model_type}' models are not supported. Use a captioner of type {', '.join(FAMILIES)}.")
    return FAMILIES[model_type]


def adapt(model: Any, processor: Any, prompt: str | None = None, feature_cache: str | None = None) -> Captioner:
    """The adapter for a stock or peft model."""
    return family_of(model.config.model_type)(model, processor, prompt, feature_cache)
