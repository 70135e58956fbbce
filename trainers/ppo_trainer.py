"""PPO for captioners on `transformers.Trainer`: sample, reward, and take several clipped steps."""

import logging
from collections import defaultdict
from collections.abc import Callable, Iterator, Sequence
from contextlib import nullcontext
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

import numpy as np
import torch
from peft import PeftModel
from PIL import Image
from torch import Tensor, nn
from torch.utils.data import Sampler

from vqar_reward.data.images import Photo
from vqar_reward.data.photo_sets import Example, PhotoSet
from vqar_reward.errors import InputError
from vqar_trainers.captioners import Samples
from vqar_trainers.objective import adapted_beta, clipped_loss, leave_one_out_advantages
from vqar_trainers.rollout import Rollout, RolloutSampler, load_rollouts, save_rollouts
from vqar_trainers.safeguards import SkipNonFiniteSteps, TimeLimit
from vqar_trainers.trainer import CaptionerConfig, CaptionerTrainer, option, remove_dropout, through_forward

logger = logging.getLogger(__name__)

RewardFunction = Callable[..., Sequence[float | None]]
_BLANK = Image.new("RGB", (64, 64), "grey")  # Stands in for an unreadable photo, whose captions are then ignored.


@dataclass
class PPOConfig(CaptionerConfig):
    output_dir: str | None = option("runs/ppo", "Where the captioner, metrics and report are saved.")
    learning_rate: float | None = option(None, "By default 5e-6, or 2e-4 with LoRA.")
    lr_scheduler_type: str = option("constant_with_warmup", "The learning-rate schedule.")
    num_train_epochs: float = option(1.0, "Passes over the photos, unless --max_steps is set.")
    num_generations: int = option(8, "Captions sampled for each photo. Each one's baseline is the mean of the others.")
    num_iterations: int = option(2, "Optimiser steps taken on each batch of sampled captions.")
    temperature: float = option(0.5, "The sampling temperature, which is part of the policy.")
    beta: float = option(0.1, "Reward given up for each nat of KL to the starting model.")
    target_kl: float | None = option(None, "Adapt --beta to hold the KL near this many nats a caption.")
    epsilon: float = option(0.2, "How far a token's probability ratio may move before it is clipped.")
    max_minutes: float | None = option(None, "Save and stop once training has run this long.")
    reward_weights: list[float] | None = field(default=None, metadata={"help": "One weight for each reward function."})

    def __post_init__(self) -> None:
        lowest = {"num_generations": 2, "num_iterations": 1, "max_completion_length": 1, "beta": 0, "epsilon": 0}
        for name, least in lowest.items():
            if getattr(self, name) < least:
                raise InputError(f"--{name} must be at least {least}, got {getattr(self, name)}.")
        if self.temperature <= 0:
            raise InputError(f"--temperature must be above 0, got {self.temperature}.")
        if self.target_kl is not None and min(self.target_kl, self.beta) <= 0:
            raise InputError("--target_kl adapts --beta by multiplying it. Set both above 0.")
        super().__post_init__()


class PPOTrainer(CaptionerTrainer):
    """Maximise `reward - beta * KL`, with a leave-one-out baseline in place of a value head.

    A step is one optimiser update. One rollout fills an accumulation window and serves `num_iterations` steps.
    Reward functions are called as TRL calls them, with `prompts`, `completions`, `completion_ids`, `image`,
    `references` and `trainer_state`, and their weighted sum is the reward.
    """

    def __init__(
        self,
        model: Any,
        reward_funcs: RewardFunction | Sequence[RewardFunction],
        args: PPOConfig,
        train_dataset: PhotoSet,
        processing_class: Any,
        **kwargs: Any,
    ) -> None:
        self.reward_funcs = [reward_funcs] if callable(reward_funcs) else list(reward_funcs)
        self.reward_weights = args.reward_weights or [1.0] * len(self.reward_funcs)
        if len(self.reward_weights) != len(self.reward_funcs):
            raise InputError(f"Got {len(self.reward_weights)} reward weights for {len(self.reward_funcs)} rewards.")
        if args.learning_rate is None:
            args.learning_rate = 2e-4 if isinstance(model, PeftModel) else 5e-6
        remove_dropout(model)
        super().__init__(model, args, train_dataset, processing_class, **kwargs)
        # With LoRA the starting model is the same weights with the adapter off.
        self._reference = self.captioner if isinstance(model, PeftModel) else self.captioner.frozen_copy()
        self._reference.model.to(args.device)  # FSDP and DeepSpeed move only the policy, and only later.
        self._rollouts: list[Rollout] = []
        self._totals: dict[str, Tensor] = defaultdict(lambda: torch.zeros(2, device=args.device))
        self.add_callback(SkipNonFiniteSteps())
        if args.max_minutes is not None:
            self.add_callback(TimeLimit(args.max_minutes, self.accelerator))

    def get_batch_samples(self, epoch_iterator: Iterator, num_batches: int, device: torch.device) -> tuple[list, None]:
        """The forward passes of one step, each with its rollout: new every `num_iterations` steps."""
        batches = [batch["examples"] for batch in super().get_batch_samples(epoch_iterator, num_batches, device)[0]]
        if self.state.global_step % self.args.num_iterations == 0:
            seed = np.random.SeedSequence([self.args.seed, self.state.global_step, self.args.process_index])
            generator = torch.Generator(device).manual_seed(int(seed.generate_state(1)[0]))
            beta = self._next_beta()
            self._rollouts = [self._roll_out(examples, generator, beta) for examples in batches]
        return [{"examples": e, "rollout": r} for e, r in zip(batches, self._rollouts, strict=True)], None

    def _next_beta(self) -> Tensor:
        if self.args.target_kl is None or not self._rollouts:
            return torch.tensor(float(self.args.beta), device=self.args.device)
        kl = torch.cat([rollout.kl.where(rollout.rewards.isfinite(), torch.nan) for rollout in self._rollouts])
        return adapted_beta(self._rollouts[0].beta, self.accelerator.gather(kl).nanmean(), self.args.target_kl)

    @torch.no_grad()
    def _roll_out(self, examples: list[Example], generator: torch.Generator, beta: Tensor) -> Rollout:
        args = self.args
        pictures = [_open_or_skip(example.photo) for example in examples]
        readable = torch.tensor([picture is not _BLANK for picture in pictures], device=args.device)
        photos = _photos(examples, readable)

        def draw() -> tuple[Samples, Tensor]:
            samples = self.captioner.sample(
                photos, args.num_generations, args.max_completion_length, args.temperature, generator
            )
            with self.model.disable_adapter() if self._reference is self.captioner else nullcontext():
                return samples, self._reference.log_probs(photos, samples.tokens, args.temperature)[0]

        samples, reference_log_probs = through_forward(self, draw)
        rewards = self._reward(examples, pictures, samples)
        rewards = rewards.where(readable.repeat_interleave(args.num_generations), torch.nan)
        return Rollout(readable, samples.tokens, samples.mask, rewards, reference_log_probs, beta.clone())

    def _reward(self, examples: list[Example], pictures: list[Image.Image], samples: Samples) -> Tensor:
        copies, count = range(self.args.num_generations), len(samples.texts)
        columns = {
            "prompts": [self.args.prompt or ""] * count,
            "completions": samples.texts,
            "completion_ids": [row[kept].tolist() for row, kept in zip(samples.tokens, samples.mask, strict=True)],
            "image": [picture for picture in pictures for _ in copies],
            "references": [example.captions for example in examples for _ in copies],
        }
        total = torch.zeros(count)
        for function, weight in zip(self.reward_funcs, self.reward_weights, strict=True):
            values = function(**columns, trainer_state=self.state)
            if len(values) != count:
                raise InputError(f"The reward {function!r} gave {len(values)} values for {count} captions.")
            total += weight * torch.tensor([0.0 if value is None else float(value) for value in values])
        return total.to(self.args.device)

    def compute_loss(self, model: nn.Module, inputs: dict[str, Any], *_: Any, **__: Any) -> Tensor:
        args, rollout = self.args, inputs["rollout"]
        photos = _photos(inputs["examples"], rollout.readable)
        log_probs, entropy = through_forward(
            self, lambda: self.captioner.log_probs(photos, rollout.tokens, args.temperature)
        )
        if rollout.old_log_probs is None:
            rollout.old_log_probs = log_probs.detach()

        returns = (rollout.rewards - rollout.beta * rollout.kl).view(-1, args.num_generations)
        advantages = leave_one_out_advantages(returns, returns.isfinite()).flatten()
        loss, clipped = clipped_loss(log_probs, rollout.old_log_probs, advantages, rollout.mask, args.epsilon)

        valid = returns.isfinite().flatten()
        tokens = rollout.mask & valid[:, None]
        self._record(
            reward=rollout.rewards[valid],
            kl=rollout.kl[valid],
            entropy=entropy[tokens],
            clip_fraction=clipped[tokens],
            caption_length=rollout.mask.sum(1)[valid],
            ignored_captions=~valid,
        )
        if args.target_kl:
            self._record(beta=rollout.beta[None])
        return loss

    def _record(self, **values: Tensor) -> None:
        for name, value in values.items():
            self._totals[name] += torch.stack([value.float().sum(), value.new_tensor(len(value), dtype=torch.float)])

    def log(self, logs: dict[str, float], start_time: float | None = None) -> None:
        if "loss" in logs:  # Trainer's own periodic entry, which every process makes.
            for name, totals in self._totals.items():
                total, count = self.accelerator.reduce(totals, "sum").tolist()
                logs.update({name: total / count} if count else {})
            self._totals.clear()
        super().log(logs, start_time)

    def _get_train_sampler(self, train_dataset: Any = None) -> Sampler:
        window = self.args.train_batch_size * self.args.gradient_accumulation_steps * self.args.world_size
        return RolloutSampler(self.train_dataset, window, self.args.num_iterations, self.args.seed)

    def _save_checkpoint(self, model: nn.Module, trial: Any) -> None:
        checkpoint = Path(self.args.output_dir) / f"checkpoint-{self.state.global_step}"
        save_rollouts(self._rollouts, checkpoint / self._rollout_file)
        self.accelerator.wait_for_everyone()
        super()._save_checkpoint(model, trial)

    def _load_optimizer_and_scheduler(self, checkpoint: str | None) -> None:
        super()._load_optimizer_and_scheduler(checkpoint)
        if checkpoint is None:
            return
        saved = sorted(path.name for path in Path(checkpoint).glob("rollout-*.safetensors"))
        if saved and self._rollout_file not in saved:
            raise InputError(
                f"{checkpoint} holds {saved[0]}, and these settings need {self._rollout_file}. Resume with the same "
                "number of processes, batch size, accumulation, --num_generations and --num_iterations."
            )
        self._rollouts = load_rollouts(Path(checkpoint) / self._rollout_file, str(self.args.device))

    @property
    def _rollout_file(self) -> str:
        """Named by everything that fixes a rollout's shape and its place in the data."""
        args = self.args
        shape = f"{args.gradient_accumulation_steps}x{args.train_batch_size}x{args.num_generations}"
        return f"rollout-{shape}-passes{args.num_iterations}-rank{args.process_index}of{args.world_size}.safetensors"


def _open_or_skip(photo: Photo) -> Image.Image:
    try:
        return photo.open()
    except InputError as error:
        logger.warning("%s It is skipped.", error)
        return _BLANK


def _photos(examples: list[Example], readable: Tensor) -> list[Photo]:
    return [example.photo if ok else Photo(_BLANK) for example, ok in zip(examples, readable.tolist(), strict=True)]
