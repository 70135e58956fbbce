"""What `accelerate launch` was asked for, as opposed to the defaults that it fills in. A process sees both alike."""

import os
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from pathlib import Path
from typing import Any

import joblib
import psutil
import torch
from accelerate.commands.config import default_config_file
from accelerate.utils import patch_environment

from vqar_reward.runtime import fast_dtype

_PRECISION = "ACCELERATE_MIXED_PRECISION"


@contextmanager
def hardware(use_cpu: bool = False, bf16: bool | None = None, fp16: bool = False) -> Iterator[dict[str, bool]]:
    """The three settings to build `TrainingArguments` with, inside this block.

    A recipe's own flag decides the precision, then the launcher's flag or config, and then the hardware.
    """
    accelerator = None if use_cpu else torch.accelerator.current_accelerator(check_available=True)
    launched = os.environ.get(_PRECISION)
    if launched == "no" and _left_to_default("--mixed_precision", "--config_file") and not _has_default_config():
        launched = None
    native = "bf16" if fast_dtype(accelerator or torch.device("cpu")) == torch.bfloat16 else "no"
    precision = "fp16" if fp16 else "bf16" if bf16 else launched or native
    if bf16 is False and precision == "bf16":
        precision = "no"
    with patch_environment(**{_PRECISION: precision}):  # transformers falls back on it when both flags are off.
        yield {"use_cpu": accelerator is None, "bf16": bool(bf16) or precision == "bf16", "fp16": precision == "fp16"}


def use_all_cores(args: Any) -> None:
    """The launcher allows each process one thread unless told otherwise, which starves a lone CPU process."""
    starved = os.environ.get("OMP_NUM_THREADS") == "1" and args.device.type == "cpu" and args.world_size == 1
    if starved and _left_to_default("--num_cpu_threads", variable="OMP_NUM_THREADS"):
        torch.set_num_threads(joblib.cpu_count(only_physical_cores=True))


def _left_to_default(*flags: str, variable: str = "") -> bool:
    """Whether the launcher started this process, and was given none of these."""
    with suppress(psutil.Error):
        parent = psutil.Process(os.getppid())
        words = [word[:2] + word[2:].replace("-", "_") for word in parent.cmdline()]
        is_launcher = any("accelerate" in word for word in words) and any(word.endswith("launch") for word in words)
        return is_launcher and variable not in parent.environ() and not any(word.startswith(flags) for word in words)
    return False


def _has_default_config() -> bool:
    return Path(default_config_file).is_file()
