"""The steps that an online objective is made of, and the keeping of its rollouts. `objectives/ppo.py` uses them all."""

import logging
from collections import defaultdict
from collections.abc import Iterable, Iterator, Sequence
from contextlib import contextmanager, nullcontext
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

import numpy as np
import pandas as pd
import torch
from accelerate.utils import gather_object
from peft import PeftModel
from torch import Tensor

from vqar_reward.data.images import Photo
from vqar_reward.data.photo_sets import PhotoSet
from vqar_reward.data.pixels import PhotoNeeds, combined
from vqar_reward.errors import InputError
from vqar_reward.runtime import to_device
from vqar_trainers.captioners import Captioner, Samples
from vqar_trainers.captioners.captioner import token_lists
from vqar_trainers.core.batches import PhotoBatch, RolloutSampler, blank_photo
from vqar_trainers.core.mixing import RewardFunction, RewardMix
from vqar_trainers.core.rollout import Rollout, load_rollouts, save_rollouts
from vqar_trainers.core.safeguards import SkipNonFiniteSteps, TimeLimit, failing_together
from vqar_trainers.core.trainer import CaptionerTrainer, remove_dropout, through_forward
from vqar_trainers.core.trainer_config import CaptionerConfig, option

logger = logging.getLogger(__name__)


@dataclass
class OnlineConfig(CaptionerConfig):
    learning_rate: float | None = option(None, "By default 5e-6, or 2e-4 with LoRA.")
    lr_scheduler_type: str = option("constant_with_warmup", "The learning-rate schedule.")
    num_train_epochs: float = option(1.0, "Passes over the photos, unless --max_steps is set.")
    num_generations: int = option(8, "Captions sampled for each photo. Each one's baseline is the mean of the others.")
    num_iterations: int = option(2, "Optimiser steps taken on each batch of sampled captions.")
    temperature: float = option(0.5, "The sampling temperature, which is part of the policy.")
    beta: float = option(0.1, "Reward given up for each nat of KL to the starting model.")
    max_minutes: float | None = option(None, "Save and stop once training has run this long.")
    reward_weights: list[float] | None = field(default=None, metadata={"help": "One weight for each reward function."})

    def __post_init__(self) -> None:
        for name, least in {"num_generations": 2, "num_iterations": 1, "max_completion_length": 1, "beta": 0}.items():
            if getattr(self, name) < least:
                raise InputError(f"--{name} must be at least {least}, got {getattr(self, name)}.")
        if self.ignore_data_skip:
            raise InputError("A resumed run needs the photos of its saved captions. Leave out --ignore_data_skip.")
        if self.temperature <= 0:
            raise InputError(f"--temperature must be above 0, got {self.temperature}.")
        super().__post_init__()


class OnlineTrainer(CaptionerTrainer):
    """A subclass supplies `roll_out`, and `compute_loss`, whose `inputs` hold `photos` and their `rollout`.

    A step is one optimiser update. One rollout fills an accumulation window and serves `num_iterations` steps.
    """

    def __init__(
        self,
        model: Any,
        reward_funcs: RewardFunction | Sequence[RewardFunction],
        args: OnlineConfig,
        train_dataset: PhotoSet,
        processing_class: Any,
        **kwargs: Any,
    ) -> None:
        self._mix = RewardMix(reward_funcs, args.reward_weights)
        self.reward_funcs = self._mix.functions
        self.reward_weights = self._mix.weights
        if args.learning_rate is None:
            args.learning_rate = 2e-4 if isinstance(model, PeftModel) else 5e-6
        remove_dropout(model)
        super().__init__(model, args, train_dataset, processing_class, **kwargs)
        # With LoRA the starting model is the same weights with the adapter off.
        self._reference = self.captioner if isinstance(model, PeftModel) else self.captioner.frozen_copy()
        self._reference.model.to(args.device)  # FSDP and DeepSpeed move only the policy, and only later.
        self.rollouts: list[Rollout] = []
        self._rollout_photos: list[list[Photo]] = []
        self._totals: dict[str, Tensor] = defaultdict(lambda: torch.zeros(2, device=args.device))
        self._reward_metrics: list[tuple[str, float]] = []
        self._extras: list[dict] = []
        self.add_callback(SkipNonFiniteSteps())
        if args.max_minutes is not None:
            self.add_callback(TimeLimit(args.max_minutes, self.accelerator))

    def next_beta(self) -> Tensor:
        """The price of KL for the rollouts that are about to replace `self.rollouts`."""
        return to_device(float(self.args.beta), self.args.device)

    @contextmanager
    def starting_model(self) -> Iterator[Captioner]:
        with self.model.disable_adapter() if self._reference is self.captioner else nullcontext():
            yield self._reference

    def roll_out(self, batch: PhotoBatch, generator: torch.Generator, beta: Tensor) -> Rollout:
        """Write and reward captions for one forward pass's photos, from the three steps below."""
        raise NotImplementedError

    def sample(self, batch: PhotoBatch, generator: torch.Generator) -> Samples:
        args = self.args

        def by_the_policy() -> Samples:
            return self.captioner.sample(
                batch.photos, args.num_generations, args.max_completion_length, args.temperature, generator
            )

        return through_forward(self, by_the_policy)

    def reference_log_probs(self, batch: PhotoBatch, samples: Samples) -> Tensor:
        def by_the_start() -> Tensor:
            with self.starting_model() as start:
                return start.log_probs(batch.photos, samples.tokens, self.args.temperature)[0]

        return through_forward(self, by_the_start)

    def rewards(self, batch: PhotoBatch, samples: Samples) -> Tensor:
        """Each caption's, from the reward functions."""

        def for_each_caption(cells: Iterable[Any]) -> list[Any]:
            return [cell for cell in cells for _ in range(self.args.num_generations)]

        examples = batch.examples
        names = dict.fromkeys(name for example in examples for name in example.columns if name != "completions")
        columns = {name: for_each_caption(example.columns.get(name) for example in examples) for name in names}
        extras: dict[str, list] = defaultdict(list)
        columns |= {
            "prompts": [self.captioner.prompt] * len(samples.texts),
            "completion_ids": token_lists(samples.tokens, samples.mask),
            "has_ended": self.captioner.is_stop(samples.tokens[:, -1]).tolist(),
            "image": for_each_caption(photo.open() for photo in batch.photos),
            "image_source": for_each_caption(batch.photos),
            "references": for_each_caption(example.captions for example in examples),
        }
        hooks = {
            "trainer_state": self.state,
            "log_metric": lambda name, value: self._reward_metrics.append((name, float(value))),
            "log_extra": lambda name, values: extras[name].extend(values),
        }
        with failing_together():
            rewards = self._mix(samples.texts, **columns | hooks)
        if extras:
            table = pd.DataFrame({"completion": samples.texts, "reward": rewards.tolist(), **extras})
            self._extras += table.assign(step=self.state.global_step).to_dict("records")
        return to_device(rewards, self.args.device)

    def log_probs(self, photos: list[Photo], rollout: Rollout) -> tuple[Tensor, Tensor]:
        """Of the rollout's tokens under the present policy, with gradients; and the policy's entropy there."""
        log_probs, entropy = through_forward(
            self, lambda: self.captioner.log_probs(photos, rollout.tokens, self.args.temperature)
        )
        if rollout.old_log_probs is None:
            rollout.old_log_probs = log_probs.detach()
        return log_probs, entropy

    def record_rollout(self, rollout: Rollout, **by_token: Tensor) -> None:
        valid = (rollout.rewards - rollout.kl).isfinite()
        by_caption = {"reward": rollout.rewards, "kl": rollout.kl, "caption_length": rollout.mask.sum(1)}
        by_caption["cut_captions"] = ~self.captioner.is_stop(rollout.tokens[:, -1])
        self.record(valid, **by_caption)
        self.record(rollout.mask & valid[:, None], **by_token)
        self.record(ignored_captions=~valid)

    def record(self, counts: Tensor | None = None, /, **values: Tensor) -> None:
        """Log each one's mean over all processes, where `counts` is true, with the next entry of the loss."""
        for name, value in values.items():
            mask = torch.ones_like(value, dtype=torch.bool) if counts is None else counts
            total = value.detach().float().where(mask, 0.0).sum()
            self._totals[name] += torch.stack([total, mask.sum().float()])

    def photo_order(self) -> RolloutSampler:
        window = self.args.train_batch_size * self.args.gradient_accumulation_steps * self.args.world_size
        return RolloutSampler(
            self.train_dataset, window, self.args.num_iterations, self.args.seed, lambda: self.state.global_step
        )

    def photo_needs(self) -> PhotoNeeds:
        return combined([super().photo_needs(), self._mix.photo_needs])

    def get_batch_samples(self, epoch_iterator: Iterator, num_batches: int, device: torch.device) -> tuple[list, None]:
        """Sampling starts here. `Trainer` calls this before each step, for the inputs of its forward passes.

        It is the one hook that sees a whole accumulation window before any of it has a gradient.
        """
        loaded, _ = super().get_batch_samples(epoch_iterator, num_batches, device)
        batches: list[PhotoBatch] = [inputs["batch"] for inputs in loaded]
        if self.state.global_step % self.args.num_iterations == 0:
            self._renew_rollouts(batches)
        elif not self._rollout_photos:  # The run has resumed between two passes over its saved rollouts.
            self._rollout_photos = list(map(_readable_photos, batches, self.rollouts))
        pairs = zip(self._rollout_photos, self.rollouts, strict=True)
        return [{"photos": photos, "rollout": rollout} for photos, rollout in pairs], None

    @torch.no_grad()
    def _renew_rollouts(self, batches: list[PhotoBatch]) -> None:
        seed = np.random.SeedSequence([self.args.seed, self.state.global_step, self.args.process_index])
        generator = torch.Generator(self.args.device).manual_seed(int(seed.generate_state(1)[0]))
        beta = self.next_beta()
        self._rollout_photos = [batch.photos for batch in batches]
        self.captioner.hold_features(self._rollout_photos)
        for batch in batches:
            for error in batch.errors:
                if error:
                    logger.warning("%s It is skipped.", error)
        self.rollouts = [self.roll_out(batch, generator, beta) for batch in batches]

    def log(self, logs: dict[str, float], start_time: float | None = None) -> None:
        if "loss" in logs:  # Trainer's own periodic entry, which every process makes.
            for name, totals in self._totals.items():
                total, count = self.accelerator.reduce(totals, "sum").tolist()
                if count:
                    logs[name] = total / count
            self._totals.clear()
            self._log_for_rewards(logs)
        super().log(logs, start_time)

    def restore(self, checkpoint: Path) -> None:
        super().restore(checkpoint)
        self._reference.prompt = self.captioner.prompt
        self.rollouts = load_rollouts(checkpoint / self._rollout_file, self.args.device)

    def save_model(self, output_dir: str | None = None, *args: Any, **kwargs: Any) -> None:
        """A checkpoint starts with this call, so its rollouts are there before the file that marks it as whole."""
        if output_dir and Path(output_dir).name == f"checkpoint-{self.state.global_step}":
            save_rollouts(self.rollouts, Path(output_dir, self._rollout_file))
            self.accelerator.wait_for_everyone()
        super().save_model(output_dir, *args, **kwargs)

    def _log_for_rewards(self, logs: dict[str, float]) -> None:
        """What reward functions passed to `log_metric` and `log_extra`, in every process, since the last entry."""
        metrics = gather_object(self._reward_metrics)
        extras = gather_object(self._extras)
        self._reward_metrics = []
        self._extras = []
        table = pd.DataFrame(metrics, columns=["name", "value"])
        logs.update(table.groupby("name").value.mean().to_dict())
        if extras and self.is_world_process_zero():
            with Path(self.args.output_dir, "completions.jsonl").open("a", encoding="utf-8") as file:
                pd.DataFrame(extras).to_json(file, orient="records", lines=True, default_handler=str)

    @property
    def _rollout_file(self) -> str:
        """Named by everything that fixes a rollout's shape and its place in the data."""
        args = self.args
        shape = f"{args.gradient_accumulation_steps}x{args.train_batch_size}x{args.num_generations}"
        return f"rollout-{shape}-passes{args.num_iterations}-rank{args.process_index}of{args.world_size}.safetensors"


def _readable_photos(batch: PhotoBatch, rollout: Rollout) -> list[Photo]:
    pairs = zip(batch.photos, rollout.readable.tolist(), strict=True)
    return [photo if is_readable else blank_photo() for photo, is_readable in pairs]
