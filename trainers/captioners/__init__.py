"""One small adapter for each family of captioners. A model with none gets the general one, which is slower.

An adapter encodes a photo once. Its samples share the prompt and the photo's keys and values: in decoding, in every
learning pass and in the reference model. No library class is patched, and `tests/test_fast_paths.py` holds
log-probabilities and gradients to those of the plain `transformers` forward pass.
"""

import pkgutil
from importlib import import_module
from typing import Any

from transformers.models.auto.modeling_auto import MODEL_FOR_IMAGE_TEXT_TO_TEXT_MAPPING_NAMES

from vqar_reward.errors import InputError
from vqar_trainers.captioners.captioner import FAMILIES, Captioner, Samples
from vqar_trainers.captioners.chat import Chat
from vqar_trainers.captioners.general import General

__all__ = ["Captioner", "Samples", "adapt", "family_of"]

# Each family enters `FAMILIES` when its module is imported.
for _module in pkgutil.iter_modules(__path__):
    import_module(f"{__name__}.{_module.name}")


def family_of(model_type: str, image_splitting: bool = False) -> type[Captioner]:
    if model_type not in MODEL_FOR_IMAGE_TEXT_TO_TEXT_MAPPING_NAMES:
        raise InputError(
            f"'{model_type}' models are not supported. Use a captioner that `AutoModelForImageTextToText` loads, "
            f"such as one of type {', '.join(FAMILIES)}."
        )
    family = FAMILIES.get(model_type, General)
    return General if image_splitting and family is Chat else family  # Tiles differ in number from photo to photo.


def adapt(
    model: Any,
    processor: Any,
    prompt: str | None = None,
    feature_cache: str | None = None,
    image_splitting: bool = False,
) -> Captioner:
    """The adapter for a stock or peft model."""
    family = family_of(model.config.model_type, image_splitting)
    return family(model, processor, prompt, feature_cache, image_splitting)
