"""Take two steps, write nothing, and say what the whole run would cost."""

import logging
import math
import time
from typing import Any

import psutil
import torch
from transformers import Trainer, TrainerCallback
from transformers.integrations import get_reporting_integration_callbacks

from vqar_trainers.core.trainer import CaptionerTrainer
from vqar_trainers.core.trainer_config import CaptionerConfig
from vqar_trainers.monitor.callback import RewardMonitor

logger = logging.getLogger(__name__)

_CUT = "cut_captions", "completions/clipped_ratio"  # the share that reach the limit, as we log it and as TRL does


class _TwoSteps(TrainerCallback):
    def __init__(self) -> None:
        self.seconds: list[float] = []

    def on_train_begin(self, *_: Any, **__: Any) -> None:
        self._since = time.perf_counter()

    def on_step_end(self, args: Any, state: Any, control: Any, **_: Any) -> None:
        self.seconds.append(time.perf_counter() - self._since)
        self._since = time.perf_counter()
        control.should_training_stop |= len(self.seconds) == 2
        control.should_save = False
        control.should_log = True

    def on_epoch_end(self, args: Any, state: Any, control: Any, **_: Any) -> None:
        control.should_save = False


class AnnounceRequests(TrainerCallback):
    """For a reward that asks a server about each claim."""

    def on_train_begin(self, args: Any, state: Any, control: Any, **_: Any) -> None:
        rows = args.train_batch_size * args.gradient_accumulation_steps * args.world_size
        in_rollout = rows * _copies(args) if isinstance(args, CaptionerConfig) else rows
        rollouts = math.ceil((state.max_steps - state.global_step) / args.num_iterations)
        captions = in_rollout * rollouts
        if state.is_world_process_zero:
            logger.warning(
                "This run will write %s captions, and make a request for each new claim in them.", f"{captions:,}"
            )


def dry_run(trainer: Trainer) -> None:
    args = trainer.args
    timer = _TwoSteps()
    for callback in (RewardMonitor, *get_reporting_integration_callbacks(args.report_to)):
        trainer.remove_callback(callback)
    trainer.add_callback(timer)
    trainer.train()
    if not trainer.is_world_process_zero():
        return

    rows = args.train_batch_size * args.gradient_accumulation_steps * args.world_size
    copies = _copies(args)
    photos = rows if isinstance(trainer, CaptionerTrainer) else rows // copies  # TRL counts a batch in captions.
    passes = getattr(args, "num_iterations", 1)
    # Only the first of several passes samples. With one pass, the second step is the same work, warmed up.
    step_seconds = timer.seconds[-1]
    if passes > 1:
        step_seconds = (timer.seconds[0] + (passes - 1) * timer.seconds[-1]) / passes
    logger.info("The inputs are good. Nothing was saved.")
    logger.info("Global batch: %d photos%s", photos, f", {photos * copies} captions" if copies > 1 else "")
    logger.info("Peak memory: %.1f GiB on %s", peak_bytes(args.device) / 2**30, args.device)
    cut_share = max((entry.get(key, 0) for entry in trainer.state.log_history for key in _CUT), default=0)
    if cut_share:
        logger.warning(
            "Warning: %.0f%% of the samples were cut at %d tokens. --max_completion_length raises that limit.",
            100 * cut_share,
            args.max_completion_length,
        )
    steps = trainer.state.max_steps
    hours = steps * step_seconds / 3600
    logger.info("Estimate: %.2f hours for %d steps of %.1f s, without evaluation", hours, steps, step_seconds)


def _copies(args: Any) -> int:
    return getattr(args, "num_generations", 1)


def peak_bytes(device: torch.device) -> int:
    if device.type == "mps":  # It counts no peak, but keeps what it has allocated.
        return torch.mps.driver_allocated_memory()
    if device.type != "cpu":
        return torch.get_device_module(device).max_memory_allocated(device)
    if psutil.WINDOWS:
        return psutil.Process().memory_info().peak_wset
    import resource

    unit = 1 if psutil.MACOS else 1024  # macOS counts bytes, and Linux KiB.
    return resource.getrusage(resource.RUSAGE_SELF).ru_maxrss * unit
