"""A device `pretend:0` that computes on the CPU, and refuses what CUDA refuses. It needs a process of its own.

It notes each place where a real GPU would make the host wait. It has no autocast, and uses private APIs of torch.
"""

import os
import sys
from copy import deepcopy

import torch
from torch.utils._python_dispatch import return_and_correct_aliasing
from torch.utils._pytree import tree_leaves, tree_map_only
from torch.utils.backend_registration import _DummyBackendModule, _setup_privateuseone_for_python_backend

DEVICE = "pretend:0"
WAITS = []  # as file and line

aten = torch.ops.aten
_INDEXING = ("index", "index_put", "index_put_", "_index_put_impl_")
_READS_BACK = ("_local_scalar_dense", "is_nonzero", "nonzero", "equal", "masked_select", "_unique2")
_FACTORIES = ("empty.memory_format", "empty_strided", "arange", "arange.start", "arange.start_step", "eye", "eye.m")
_device_generators = set()
_libraries = []  # A library's kernels last as long as it does.


class DeviceTensor(torch.Tensor):
    __torch_function__ = torch._C._disabled_torch_function_impl

    def __new__(cls, values):
        layout = values.shape, values.stride(), values.storage_offset()
        tensor = cls._make_wrapper_subclass(cls, *layout, dtype=values.dtype, device=DEVICE)
        tensor.on_host = values
        return tensor

    @classmethod
    def __torch_dispatch__(cls, op, _, args=(), kwargs=None):
        return _run(op, args, kwargs or {})

    def tolist(self):
        _wait()
        return self.on_host.tolist()

    def numpy(self, force=False):
        if not force:
            raise TypeError(f"A tensor on {DEVICE} has no numpy view. Call .cpu() first.")
        return self.on_host.numpy()

    # Saving finds tied weights by their memory, while torch's own aliasing needs the wrapper's.
    def untyped_storage(self):
        in_torch = f"{os.sep}torch{os.sep}" in sys._getframe(1).f_code.co_filename
        return super().untyped_storage() if in_torch else self.on_host.untyped_storage()

    def storage(self):
        return self.on_host.storage()

    def data_ptr(self):
        return self.on_host.data_ptr()

    def __reduce_ex__(self, protocol):
        return self.on_host.__reduce_ex__(protocol)

    def __deepcopy__(self, memo):
        twin = DeviceTensor(deepcopy(self.on_host, memo))
        if isinstance(self, torch.nn.Parameter):
            return torch.nn.Parameter(twin, self.requires_grad)
        return twin.requires_grad_(self.requires_grad)

    def __repr__(self):
        return f"{self.on_host} on {DEVICE}"


def _is_on_host(value):
    return isinstance(value, torch.Tensor) and not isinstance(value, DeviceTensor)


def _wait():
    frame = sys._getframe()
    while frame and not frame.f_globals.get("__name__", "").startswith("vqar_"):
        frame = frame.f_back
    if frame:
        WAITS.append(f"{frame.f_globals['__name__']}:{frame.f_lineno}")


def _enforce_rules(op, args, kwargs):
    name, strangers = op.overloadpacket.__name__, list(filter(_is_on_host, tree_leaves((args, kwargs))))
    if name in _INDEXING:  # Indices alone may come from the host.
        strangers = list(filter(_is_on_host, (args[0], *args[2:])))
        if any(_is_on_host(index) or (index is not None and index.dtype == torch.bool) for index in args[1]):
            _wait()
    written = args[0] if op._schema.is_mutable or name in _INDEXING else None
    if name == "copy_":
        is_queued = any(args[2:]) and not _is_on_host(args[0])  # a non-blocking copy to the device
        if strangers and args[0].numel() and not is_queued:
            _wait()
    elif any(tensor.dim() or tensor is written for tensor in strangers):
        raise RuntimeError(f"{op} got tensors on both {DEVICE} and the CPU.")
    if name in _READS_BACK or kwargs.get("device") == torch.device("cpu"):
        _wait()
    if kwargs.get("generator") and kwargs["generator"]._cdata not in _device_generators:
        raise RuntimeError(f"{op} on {DEVICE} got a generator of the CPU.")


def _run(op, args, kwargs):
    _enforce_rules(op, args, kwargs)
    plain_args, plain_kwargs = tree_map_only(DeviceTensor, lambda tensor: tensor.on_host, (args, kwargs))
    result = op(*plain_args, **plain_kwargs | ({"device": "cpu"} if kwargs.get("device") else {}))
    if (
        result is None
        or kwargs.get("device") == torch.device("cpu")
        or (op is aten.copy_.default and _is_on_host(args[0]))
    ):
        return result
    result = tree_map_only(torch.Tensor, DeviceTensor, result)
    has_inputs = any(isinstance(value, torch.Tensor) for value in tree_leaves((args, kwargs)))
    return (
        return_and_correct_aliasing(op, args, kwargs, result)
        if has_inputs and op is not aten.resize_.default
        else result
    )


class _Backend(_DummyBackendModule):
    def get_amp_supported_dtype(self):
        return [torch.bfloat16, torch.float16]

    def get_rng_state(self, *_, **__):
        return torch.get_rng_state()

    def set_rng_state(self, state, *_, **__):
        torch.set_rng_state(state)

    def synchronize(self, *_):
        pass


class _Generator(torch.Generator):
    def __new__(cls, device="cpu"):
        generator = super().__new__(cls, "cpu")
        (_device_generators.discard if torch.device(device).type == "cpu" else _device_generators.add)(generator._cdata)
        return generator

    def __init__(self, device="cpu"):
        pass


def install():
    """Make it this process's accelerator."""
    _setup_privateuseone_for_python_backend("pretend", _Backend())
    _libraries.append(library := torch.library.Library("aten", "IMPL"))
    for name in _FACTORIES:  # These take no tensor, so no subclass hears of them.
        function, _, overload = name.partition(".")
        op = getattr(getattr(aten, function), overload or "default")
        library.impl(name, lambda *args, op=op, **kwargs: _run(op, args, kwargs), "PrivateUse1")
    library.impl(
        "_copy_from", lambda source, target, *rest: _run(aten.copy_.default, (target, source, *rest), {}), "PrivateUse1"
    )
    torch.Generator = _Generator
    torch.autograd.set_multithreading_enabled(False)
    torch.accelerator.empty_cache = torch.accelerator.synchronize = lambda *_: None
    os.environ["ACCELERATE_TORCH_DEVICE"] = DEVICE
