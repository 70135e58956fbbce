"""FSDP and DeepSpeed, set up so that a captioner trains under them as it does without."""

from typing import Any

from torch.distributed.fsdp import FSDPModule, MixedPrecisionPolicy, fully_shard
from transformers import Trainer

from vqar_reward.errors import InputError

_DTYPES = {"bf16": "bfloat16", "fp16": "float16"}


def prepare_sharding(trainer: Trainer, autocasts: bool) -> None:
    """Call it after any copy of the model is made. `autocasts` says that the trainer brings its own precision.

    Processes decode captions of different lengths. If weights were gathered layer by layer, they would gather them a
    different number of times, and hang. So the model is gathered whole, once for each pass.
    """
    state = trainer.accelerator.state
    if trainer.is_fsdp_enabled:
        _shard_whole(trainer.model, state.fsdp_plugin, autocasts)
    elif trainer.is_deepspeed_enabled:
        _keep_float32(state.deepspeed_plugin, trainer.args.mixed_precision)


def shard_reference(model: Any, accelerator: Any) -> Any:
    """TRL's frozen copy of the starting model, whole like the policy. Since 1.21, TRL leaves that to Accelerate."""
    _shard_whole(model, accelerator.state.fsdp_plugin, autocasts=False)
    return model.eval()


def _shard_whole(model: Any, plugin: Any, autocasts: bool) -> None:
    """Left to itself, Accelerate splits off the embeddings and the head even with NO_WRAP, which unties them."""
    if plugin.fsdp_version != 2:
        raise InputError("Captioners need FSDP 2. Set `fsdp_version: 2`, as in recipes/accelerate/fsdp.yaml.")
    if not isinstance(model, FSDPModule):
        precision = MixedPrecisionPolicy()
        if not autocasts and plugin.mixed_precision_policy:
            precision = plugin.mixed_precision_policy
        fully_shard(model, reshard_after_forward=False, mp_policy=precision, offload_policy=plugin.cpu_offload)


def _keep_float32(plugin: Any, precision: str) -> None:
    """DeepSpeed's own half precision rounds the weights in place, and so rounds small updates out of a saved model."""
    if plugin.zero_stage == 3:
        raise InputError("ZeRO stage 3 would hang on captions of unequal length. Use stage 2, or fsdp.yaml.")
    plugin.deepspeed_config.update(bf16={"enabled": False}, fp16={"enabled": False})
    if precision in _DTYPES:
        plugin.deepspeed_config["torch_autocast"] = {"enabled": True, "dtype": _DTYPES[precision]}
