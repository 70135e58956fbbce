"""Devices, precision and batches."""

from collections import deque
from collections.abc import Callable, Iterable, Iterator
from concurrent.futures import Future, ThreadPoolExecutor
from contextlib import contextmanager, nullcontext
from itertools import islice
from typing import Any, TypeVar

import torch
from torch.nn.attention import SDPBackend, sdpa_kernel

from vqar_reward.errors import InputError

Item = TypeVar("Item")
Result = TypeVar("Result")
# For every `from_pretrained`. On a GPU, a model otherwise fetches kernels from the Hub at each `train()` and `eval()`,
# which fails offline, and a copy of it runs other kernels than it does.
PLAIN_KERNELS = {"use_kernels": False}


def choose_device(device: str | torch.device | None) -> torch.device:
    """A user's choice, or else the accelerator if there is one."""
    try:
        return torch.empty(0, device=device or torch.accelerator.current_accelerator(True) or "cpu").device
    except (RuntimeError, AssertionError) as error:
        raise InputError(f"The device '{device}' is not available: {str(error).splitlines()[0]}. Try cpu.") from None


def fast_dtype(device: torch.device) -> torch.dtype:
    """bfloat16 where the hardware multiplies it natively, otherwise float32."""
    if device.type == "cuda":
        native = torch.cuda.is_bf16_supported(including_emulation=False)
    else:
        can_tell = device.type == "cpu" and hasattr(torch.cpu, "get_capabilities")  # An older torch cannot.
        native = can_tell and torch.cpu.get_capabilities().get("avx512_bf16", False)
    return torch.bfloat16 if native else torch.float32


def encoder_dtype(dtype: str | torch.dtype | None) -> torch.dtype | None:
    """A user's choice as a torch dtype, or None for the fastest."""
    name = str(dtype).removeprefix("torch.")
    if name not in ("None", "auto", "float32", "bfloat16", "float16"):
        raise InputError(f"dtype must be float32, bfloat16, float16 or auto, got {name}.")
    return getattr(torch, name, None)


@contextmanager
def inference(device: torch.device) -> Iterator[None]:
    """No gradients, and none of a caller's mixed precision."""
    with torch.no_grad(), torch.autocast(device.type, enabled=False):
        yield


@contextmanager
def changing_shapes(device: torch.device) -> Iterator[None]:
    """For attention whose shapes differ from call to call. On a recent GPU, cuDNN would build a plan for each."""
    without_cudnn = [SDPBackend.FLASH_ATTENTION, SDPBackend.EFFICIENT_ATTENTION, SDPBackend.MATH]
    with sdpa_kernel(without_cudnn) if device.type == "cuda" else nullcontext():
        yield


def to_device(values: Any, device: torch.device) -> torch.Tensor:
    """On `device`, without making the host wait for the work that is queued there. On Apple's that is not safe."""
    return torch.as_tensor(values).to(device, non_blocking=device.type != "mps")


def batched(items: Iterable[Item], size: int) -> Iterator[list[Item]]:
    iterator = iter(items)
    return iter(lambda: list(islice(iterator, size)), [])  # It stops at the first empty batch.


def prefetch(work: Callable[[Item], Result], items: Iterable[Item], distance: int, threads: int) -> Iterator[Result]:
    """`map`, with threads working on up to `distance` items while the caller uses the earlier results."""
    with ThreadPoolExecutor(threads) as pool:
        pending: deque[Future[Result]] = deque()
        for item in items:
            pending.append(pool.submit(work, item))
            if len(pending) > distance:
                yield pending.popleft().result()
        while pending:
            yield pending.popleft().result()
