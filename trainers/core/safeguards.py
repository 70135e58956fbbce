"""What keeps a run from crashing, ruining its weights or overstaying its time."""

import copy
import logging
import time
from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any

import torch
from accelerate import Accelerator
from accelerate.utils import gather_object
from transformers import TrainerCallback

from vqar_reward.errors import RewardError

logger = logging.getLogger(__name__)


@contextmanager
def failing_together() -> Iterator[None]:
    """If one process loses its reward's server in this block, all raise at its end, and so can save together."""
    errors = []
    try:
        yield
    except RewardError as error:
        errors.append(str(error))
    if errors := gather_object(errors):
        raise RewardError(errors[0])


class SkipNonFiniteSteps(TrainerCallback):
    """Drop a step's gradients if any is NaN or infinite. They are averaged by then, so all processes agree."""

    def on_pre_optimizer_step(self, args: Any, state: Any, control: Any, model: Any = None, **_: Any) -> None:
        if args.fp16:  # The loss scaler does the same, and has to see the overflow to adapt.
            return
        gradients = [weight.grad for weight in model.parameters() if weight.grad is not None]
        if gradients and not torch.nn.utils.get_total_norm(gradients).isfinite():
            logger.warning("Step %d had non-finite gradients and was skipped.", state.global_step + 1)
            model.zero_grad()


class KeepSpecialTokens(TrainerCallback):
    """`Trainer` replaces a model's special tokens with its tokenizer's. BLIP-2 would lose the newline that stops it."""

    FALSE_WARNING = "transformers.trainer_utils", "new PAD/BOS/EOS tokens"  # its logger, and some of its words

    def __init__(self, model: Any) -> None:
        holders = model.config.get_text_config(), model.generation_config
        names = "bos_token_id", "eos_token_id", "pad_token_id"
        self._kept = [(holder, name, copy.copy(getattr(holder, name, None))) for holder in holders for name in names]

    def on_train_begin(self, *_: Any, **__: Any) -> None:
        for holder, name, value in self._kept:
            if value is not None:
                setattr(holder, name, value)


class TimeLimit(TrainerCallback):
    def __init__(self, minutes: float, accelerator: Accelerator) -> None:
        self._minutes = minutes
        self._accelerator = accelerator

    def on_train_begin(self, *_: Any, **__: Any) -> None:
        self._deadline = time.monotonic() + 60 * self._minutes

    def on_step_end(self, args: Any, state: Any, control: Any, **_: Any) -> None:
        late = torch.tensor(float(time.monotonic() > self._deadline), device=args.device)
        if self._accelerator.reduce(late, "sum"):  # Clocks differ, and every process must stop at the same step.
            logger.info("Stopping at step %d: --max_minutes %g has passed.", state.global_step, self._minutes)
            control.should_training_stop = control.should_log = True
            control.should_save = args.save_strategy != "no"


def allow_checkpointing(model: Any, args: Any) -> None:
    """Under LoRA the word embeddings are frozen, and a re-entrant checkpoint needs an input with a gradient.

    The stock remedy misses some families, and makes a leaf, to which BLIP and GIT then add positions in place.
    """
    if args.activation_checkpointing:
        model.get_input_embeddings().register_forward_hook(_with_gradient)


def _with_gradient(_: Any, __: Any, embeddings: torch.Tensor) -> torch.Tensor:
    return embeddings.requires_grad_().clone()
