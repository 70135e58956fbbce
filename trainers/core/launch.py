"""Precision and threads. Where it is given none, `accelerate launch` fills in float32 and one thread."""

import os
from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any

import joblib
import torch
from accelerate.utils import patch_environment

from vqar_reward.runtime import fast_dtype

_PRECISION = "ACCELERATE_MIXED_PRECISION"  # The launcher always sets it.


@contextmanager
def hardware(use_cpu: bool = False, bf16: bool | None = None, fp16: bool = False) -> Iterator[dict[str, bool]]:
    """The three settings to build `TrainingArguments` with, inside this block.

    A recipe's own flag decides the precision, then the launcher's choice of a half precision, and then the hardware.
    """
    accelerator = None if use_cpu else torch.accelerator.current_accelerator(check_available=True)
    if fp16 or bf16:
        precision = "fp16" if fp16 else "bf16"
    elif os.environ.get(_PRECISION, "no") != "no":
        precision = os.environ[_PRECISION]
    else:
        precision = "bf16" if fast_dtype(accelerator or torch.device("cpu")) == torch.bfloat16 else "no"
    if bf16 is False and precision == "bf16":
        precision = "no"
    with patch_environment(**{_PRECISION: precision}):  # transformers falls back on it when both flags are off.
        yield {"use_cpu": accelerator is None, "bf16": bool(bf16) or precision == "bf16", "fp16": precision == "fp16"}


def set_threads(args: Any, threads: int | None) -> None:
    """The launcher's one thread would starve a lone process that trains on the CPU, so by default it gets all cores."""
    is_launched_with_one = _PRECISION in os.environ and os.environ.get("OMP_NUM_THREADS") == "1"
    if threads is None and is_launched_with_one and args.device.type == "cpu" and args.world_size == 1:
        threads = joblib.cpu_count(only_physical_cores=True)
    if threads:
        torch.set_num_threads(threads)
