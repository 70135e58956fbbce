"""Every use of a private API of torch, transformers or TRL, by either package.

None has a public equivalent. `tests/test_internals.py` says which one a new release of a library has broken.
"""

import sys
from collections import OrderedDict
from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager
from typing import Any
from unittest import mock

from torch import Tensor, nn
from transformers import PreTrainedModel

_HOOKS = "_forward_pre_hooks", "_forward_hooks"


class Float32Model(PreTrainedModel):
    """A model that keeps torch's initialisation, and its float32 under any parent's `half()`."""

    def _init_weights(self, module: nn.Module) -> None:
        pass

    def _apply(self, fn: Callable[[Tensor], Tensor], recurse: bool = True) -> Any:
        def keeping_dtype(tensor: Tensor) -> Tensor:
            moved = fn(tensor)
            return moved if moved.dtype == tensor.dtype else tensor.to(moved.device)

        return super()._apply(keeping_dtype, recurse)


@contextmanager
def already_entered(model: nn.Module) -> Iterator[None]:
    """Inside a model's own `forward`, let it be called again without its hooks, with which FSDP gathers its weights."""
    set_aside = {name: vars(model).pop(name) for name in (*_HOOKS, "generate") if name in vars(model)}
    vars(model).update({name: OrderedDict() for name in _HOOKS})
    try:
        yield
    finally:
        vars(model).update(set_aside)


def use_one_gpu(args: Any) -> None:
    """Keep `Trainer` from wrapping a lone process's model in `DataParallel`."""
    args._n_gpu = min(args.n_gpu, 1)


def save_without_pushing(trainer: Any, folder: str) -> None:
    """`Trainer.save_model` otherwise uploads the whole output folder under `push_to_hub`."""
    trainer.save_model(folder, _internal_call=True)


def load_weights(trainer: Any, checkpoint: str) -> None:
    """Without taking a training step."""
    trainer._load_from_checkpoint(checkpoint)


def become(model: nn.Module, subclass: type) -> None:
    """Give a loaded model the methods of a subclass that adds no state. TRL loads its reference model by itself."""
    if type(model).__name__.startswith("FSDP"):  # FSDP has given it a subclass of its own, which must stay first.
        subclass = type(type(model).__name__, (type(model), subclass), {})
    if not issubclass(subclass, type(model)):
        raise TypeError(f"Expected a stock {subclass.__base__}, got {type(model)}.")
    model.__class__ = subclass


@contextmanager
def sharding_reference_by(trainer_class: type, shard: Callable[[nn.Module, Any], nn.Module]) -> Iterator[None]:
    """While one of TRL's trainers is built, `shard(model, accelerator)` prepares its reference model for FSDP."""
    modules = {sys.modules[base.__module__] for base in trainer_class.__mro__}
    with ExitStack() as stack:
        for module in modules:
            if hasattr(module, "prepare_fsdp"):
                stack.enter_context(mock.patch.object(module, "prepare_fsdp", shard))
        yield


def around_checkpoints(trainer: Any, decorator: Callable[[Callable], Callable]) -> None:
    trainer._save_checkpoint = decorator(trainer._save_checkpoint)


def save_checkpoint(trainer: Any) -> None:
    """Between two steps, though none is due."""
    trainer._save_checkpoint(trainer.model_wrapped, None)
