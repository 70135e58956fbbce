"""Clocks, memory and operation counts for the speed benchmarks."""

import multiprocessing
import time
from collections.abc import Callable
from concurrent.futures import ProcessPoolExecutor
from typing import Any, TypeVar

import numpy as np
import torch

from vqar_reward.runtime import choose_device

Result = TypeVar("Result")
DEVICE = choose_device(None)


def now() -> float:
    """The time once the device has done all that it was given."""
    if DEVICE.type != "cpu":
        torch.accelerator.synchronize()
    return time.perf_counter()


def seconds(work: Callable[..., Any], *args: Any) -> float:
    start = now()
    work(*args)
    return now() - start


def spread(values: Any) -> str:
    """The median of repeats, and their range."""
    return f"{np.median(values):.3g} [{min(values):.3g}, {max(values):.3g}]"


def matmul_flops(dtype: torch.dtype) -> float:
    """The most operations a second that this device reaches on a large matrix product."""
    size = 2048 if DEVICE.type == "cpu" else 8192
    matrix = torch.randn(size, size, device=DEVICE).to(dtype)
    return 2 * size**3 / min(seconds(torch.mm, matrix, matrix) for _ in range(10))


def hardware(dtype: torch.dtype, flops: float) -> str:
    name = torch.cuda.get_device_name() if DEVICE.type == "cuda" else f"{DEVICE}, {torch.get_num_threads()} threads"
    return f"{name}, torch {torch.__version__}. Matrix products in {dtype} reach {flops / 1e9:,.0f} GFLOP/s."


def in_new_process(work: Callable[..., Result], *args: Any) -> Result:
    """So that its peak memory and Accelerate's state are its own. A fork server starts small, unlike this process."""
    with ProcessPoolExecutor(1, multiprocessing.get_context("forkserver")) as pool:
        return pool.submit(work, *args).result()
