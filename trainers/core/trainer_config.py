"""The settings that every captioner's trainer takes."""

from dataclasses import dataclass, field
from typing import Any

from transformers import TrainingArguments

from vqar_reward import internals
from vqar_reward.captioning.prompts import MAX_NEW_TOKENS
from vqar_reward.errors import InputError
from vqar_trainers.core.launch import hardware

PROMPT = "A prefix for BLIP, or a chat model's message. By default the one it was trained with; '' for no prefix."
IMAGE_SPLITTING = "Show a chat model such as SmolVLM each photo's tiles too, which is many times as slow."


def option(default: Any, text: str) -> Any:
    """A dataclass field with its `--help` text."""
    return field(default=default, metadata={"help": text})


def settle(args: TrainingArguments) -> None:
    """Refuse the settings of `TrainingArguments` that captioners cannot honour, and keep a process to one GPU."""
    for name in ("per_device_train_batch_size", "per_device_eval_batch_size", "gradient_accumulation_steps"):
        if getattr(args, name) < 1:
            raise InputError(f"--{name} must be at least 1, got {getattr(args, name)}.")
    if args.eval_strategy != "no":
        raise InputError("Leave out --eval_strategy. The monitor evaluates by itself, every --eval_steps.")
    internals.use_one_gpu(args)  # DataParallel cannot split a list of photos.


@dataclass
class CaptionerConfig(TrainingArguments):
    """`TrainingArguments` in which a batch is counted in photos."""

    per_device_train_batch_size: int = option(8, "Photos, not captions, in each forward pass on each device.")
    per_device_eval_batch_size: int = option(16, "Photos captioned at once during evaluation.")
    max_completion_length: int = option(MAX_NEW_TOKENS, "The most tokens in a caption.")
    prompt: str | None = option(None, PROMPT)
    image_splitting: bool = option(False, IMAGE_SPLITTING)
    freeze_vision_encoder: bool = option(True, "Tune the decoder only, and encode each photo once.")
    feature_cache: str | None = option(None, "A folder that keeps the frozen encoders' outputs between runs.")
    bf16: bool | None = option(None, "Mixed precision. By default as launched, or on where the hardware has it.")
    logging_steps: float = option(10, "Log every this many steps.")
    save_total_limit: int | None = option(2, "How many checkpoints to keep.")
    remove_unused_columns: bool = option(False, "Unused: batches are lists of photos.")
    ddp_find_unused_parameters: bool | None = option(None, "By default on only when the vision encoder trains.")

    def __post_init__(self) -> None:
        self.dataloader_pin_memory = False  # Batches hold photos, not tensors.
        if self.ddp_find_unused_parameters is None:  # Some families never use their encoder's last layer or pooler.
            self.ddp_find_unused_parameters = not self.freeze_vision_encoder
        with hardware(self.use_cpu, self.bf16, self.fp16) as hardware_settings:
            for name, value in hardware_settings.items():
                setattr(self, name, value)
            super().__post_init__()
        settle(self)
