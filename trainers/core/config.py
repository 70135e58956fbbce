"""The settings that every captioner's trainer takes."""

import os
from dataclasses import dataclass, field
from typing import Any

import joblib
import torch
from transformers import TrainingArguments

from vqar_reward import internals
from vqar_reward.errors import InputError
from vqar_reward.runtime import fast_dtype


def option(default: Any, text: str) -> Any:
    """A dataclass field with its `--help` text."""
    return field(default=default, metadata={"help": text})


def hardware_defaults(use_cpu: bool = False) -> dict[str, bool]:
    """bf16 where it is native. transformers allows it on a CPU only when told to use one."""
    accelerator = None if use_cpu else torch.accelerator.current_accelerator(check_available=True)
    return {"use_cpu": accelerator is None, "bf16": fast_dtype(accelerator or torch.device("cpu")) == torch.bfloat16}


def settle(args: TrainingArguments) -> None:
    """Refuse the settings of `TrainingArguments` that captioners cannot honour, and keep a process to one GPU."""
    for name in ("per_device_train_batch_size", "per_device_eval_batch_size", "gradient_accumulation_steps"):
        if getattr(args, name) < 1:
            raise InputError(f"--{name} must be at least 1, got {getattr(args, name)}.")
    if args.eval_strategy != "no":
        raise InputError("Leave out --eval_strategy. The monitor evaluates by itself, every --eval_steps.")
    internals.use_one_gpu(args)  # DataParallel cannot split a list of photos.


def use_all_cores(args: TrainingArguments) -> None:
    """`accelerate launch` allows each process one thread, which starves a lone process that has no GPU."""
    launched = "ACCELERATE_MIXED_PRECISION" in os.environ and os.environ.get("OMP_NUM_THREADS") == "1"
    if launched and args.device.type == "cpu" and args.world_size == 1:
        torch.set_num_threads(joblib.cpu_count(only_physical_cores=True))


@dataclass
class CaptionerConfig(TrainingArguments):
    """`TrainingArguments` in which a batch is counted in photos."""

    per_device_train_batch_size: int = option(8, "Photos, not captions, in each forward pass on each device.")
    per_device_eval_batch_size: int = option(16, "Photos captioned at once during evaluation.")
    max_completion_length: int = option(32, "The most tokens in a caption.")
    prompt: str | None = option(None, "A text prefix for BLIP, or the user's message for a chat model.")
    freeze_vision_encoder: bool = option(True, "Tune the decoder only, and encode each photo once.")
    feature_cache: str | None = option(None, "A folder that keeps the frozen encoders' outputs between runs.")
    bf16: bool | None = option(None, "Mixed precision. By default it is on where the hardware has native bfloat16.")
    logging_steps: float = option(10, "Log every this many steps.")
    save_total_limit: int | None = option(2, "How many checkpoints to keep.")
    remove_unused_columns: bool = option(False, "Unused: batches are lists of photos.")
    ddp_find_unused_parameters: bool | None = option(None, "By default on only when the vision encoder trains.")

    def __post_init__(self) -> None:
        hardware = hardware_defaults(getattr(self, "use_cpu", False))
        self.use_cpu = hardware["use_cpu"]
        self.dataloader_pin_memory = False  # Batches hold photos, not tensors.
        if self.bf16 is None:
            self.bf16 = hardware["bf16"] and not self.fp16
        if self.ddp_find_unused_parameters is None:  # Some families never use their encoder's last layer or pooler.
            self.ddp_find_unused_parameters = not self.freeze_vision_encoder
        super().__post_init__()
        settle(self)
