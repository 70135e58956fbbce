"""What a run learns from. Each checkpoint records it, so that a resumed run cannot silently become another."""

import hashlib
import logging
import re
from pathlib import Path
from typing import Any

import numpy as np
import torch
from transformers import TrainerCallback

from vqar_reward.data.photo_sets import PhotoSet
from vqar_reward.errors import InputError
from vqar_reward.files import read_json

logger = logging.getLogger(__name__)

Settings = dict[str, Any]

# A run's length, its logging, its monitor and its hardware may change. A recipe has only some of these.
_BINDING_FLAGS = """
    learning_rate lr_scheduler_type warmup_steps weight_decay optim adam_beta1 adam_beta2 adam_epsilon max_grad_norm
    seed beta target_kl epsilon temperature num_generations num_iterations max_completion_length beam_search
    image_splitting freeze_vision_encoder algorithm loss_type lora_r lora_alpha load_in_4bit
    lora_target_modules lora_dropout use_rslora use_dora lr_scheduler_kwargs model_revision
    false_claim_cost pessimism brevity_weight detail_weight object_weight repetition_weight
""".split()
# These are no flags, so a message names them so.
_INPUTS = {"reward": "another reward", "photos": "other photos", "start": "another starting model"}
_SAMPLED_PHOTOS = 32  # Hashing all of a large set would take minutes.
_NEW_RUN = "To change that, start a new run from it with --model_name_or_path."


class RecordSettings(TrainerCallback):
    """They go into the trainer's state, which is the file that marks a checkpoint as whole."""

    def __init__(self, settings: Settings) -> None:
        self._settings = settings

    def on_train_begin(self, args: Any, state: Any, control: Any, **_: Any) -> None:
        state.stateful_callbacks[RecordSettings.__name__] = {"args": {}, "attributes": self._settings}


def binding_flags(*groups: Any) -> Settings:
    return {name: getattr(group, name) for group in groups for name in _BINDING_FLAGS if hasattr(group, name)}


def photos_digest(photos: PhotoSet) -> str:
    """Of their number and of some spread among them, by content, so that a set may move."""
    rows = np.unique(np.linspace(0, len(photos) - 1, _SAMPLED_PHOTOS).astype(int)).tolist()
    keys = [photos[row].photo.key for row in rows]
    return hashlib.sha256(f"{len(photos)} {keys}".encode()).hexdigest()


def without_precision(fingerprint: str) -> str:
    """The hardware picks a reward's precision, and a run may resume on other hardware."""
    return re.sub(r"torch\.\w+", "", fingerprint)


def require_same_settings(checkpoint: Path, settings: Settings) -> None:
    recorded = _recorded(checkpoint)
    if not recorded:
        logger.warning("Warning: %s does not record its reward and photos. Check that these are the same.", checkpoint)
        recorded = _learning_rate(checkpoint)
    if Path(recorded.get("start", "")).name == Path(settings["start"]).name:  # Its folder may have moved.
        recorded.pop("start", None)
    for name, earlier in recorded.items():
        if settings.get(name, earlier) != earlier:
            difference = _INPUTS.get(name, f"--{name} {earlier}, not {settings[name]}")
            raise InputError(f"{checkpoint} was trained with {difference}. Resume with the run's own. {_NEW_RUN}")


def recorded_start(checkpoint: Path) -> str | None:
    """The model that its run began with."""
    return _recorded(checkpoint).get("start")


def _recorded(checkpoint: Path) -> Settings:
    """Nothing, before version 0.4."""
    callbacks = read_json(checkpoint / "trainer_state.json").get("stateful_callbacks") or {}
    return callbacks.get(RecordSettings.__name__, {}).get("attributes", {})


def _learning_rate(checkpoint: Path) -> Settings:
    schedule = torch.load(checkpoint / "scheduler.pt") if (checkpoint / "scheduler.pt").exists() else {}
    return {"learning_rate": schedule["base_lrs"][0]} if "base_lrs" in schedule else {}
