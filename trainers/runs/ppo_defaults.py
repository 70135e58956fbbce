"""The settings with which the captioners in examples/tuned were made. PPO uses them where the user names no others."""

import logging
from collections.abc import Collection
from typing import Any

from vqar_reward.captioning.prompts import is_chat, recorded_prompt
from vqar_trainers.runs.arguments import ModelArguments

logger = logging.getLogger(__name__)

ONE_LINERS = {"learning_rate": 1e-3, "beta": 0.02, "temperature": 0.7, "max_steps": 64}
PARAGRAPHS = {
    "learning_rate": 5e-4,
    "beta": 0.01,
    "max_steps": 48,
    "per_device_train_batch_size": 4,
    "num_generations": 6,
    "num_iterations": 1,
    "max_completion_length": 96,
}
PARAGRAPH_PROMPT = "Describe this image in detail."
# The flags of which it matters whether the user gave them.
FLAGS = {*ONE_LINERS, *PARAGRAPHS, "use_peft", "num_train_epochs"}


def choose_lora(model_args: ModelArguments, args: Any, given: Collection[str]) -> None:
    """LoRA's learning rate is a hundred times a whole model's, so a user who names a rate also says which it is for."""
    if "use_peft" not in given and "learning_rate" not in given and args.freeze_vision_encoder:
        model_args.use_peft = True
    elif "use_peft" not in given:
        logger.info("This tunes the model's own weights. Add --use_peft for a LoRA adapter.")


def fill_in(args: Any, given: Collection[str], model: Any, processor: Any) -> None:
    """For a run that tunes an adapter. A chat model writes paragraphs, unless it is given too few tokens for one."""
    has_room = "max_completion_length" not in given or args.max_completion_length >= PARAGRAPHS["max_completion_length"]
    writes_paragraphs = is_chat(model, processor) and has_room
    if writes_paragraphs and args.prompt is None and recorded_prompt(processor) is None:
        args.prompt = PARAGRAPH_PROMPT
    settings = PARAGRAPHS if writes_paragraphs else ONE_LINERS
    kept = {*given, "max_steps"} if "num_train_epochs" in given else given
    defaults = {name: value for name, value in settings.items() if name not in kept}
    vars(args).update(defaults)
    if defaults:
        flags = " ".join(f"--{name} {value}" for name, value in defaults.items())
        logger.info("Using the defaults for %s: %s", "paragraphs" if writes_paragraphs else "one-liners", flags)
