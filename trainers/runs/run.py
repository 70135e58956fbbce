"""What every recipe does before and after it builds its trainer."""

import logging
from dataclasses import replace
from functools import partial
from pathlib import Path
from typing import Any

from peft import PeftModel
from transformers import Trainer, set_seed

from vqar_reward import internals
from vqar_reward.captioning.reward_parts import reward_parts
from vqar_reward.captioning.tuning import Tuning, recorded_tuning, tuning_of
from vqar_reward.data.photo_sets import Example, PhotoSet
from vqar_reward.errors import InputError, RewardError
from vqar_reward.registry import load_reward
from vqar_reward.reward.judged import JudgedReward
from vqar_reward.scorers.claim_verifier import as_verifier
from vqar_reward.scorers.endpoint import Endpoint
from vqar_reward.scorers.scorer import Scorer
from vqar_trainers.core.captioner_card import model_card, without_folders
from vqar_trainers.core.launch import set_threads
from vqar_trainers.core.publishing import push_model_only, save_model, writing_model
from vqar_trainers.core.record import RecordCheckpoints, RunRecord
from vqar_trainers.core.trainer import CaptionerTrainer
from vqar_trainers.core.tuning_record import record_tuning
from vqar_trainers.monitor.callback import RewardMonitor
from vqar_trainers.rewards import brevity_reward, detail_reward, object_reward, repetition_reward
from vqar_trainers.runs.arguments import DataArguments, ModelArguments, RewardArguments
from vqar_trainers.runs.dry_run import AnnounceRequests, dry_run
from vqar_trainers.runs.output_folder import finished_state, reserve_output_dir, start_output_dir
from vqar_trainers.runs.resuming import (
    RecordSettings,
    Settings,
    binding_flags,
    photos_digest,
    require_same_settings,
    without_precision,
)

logger = logging.getLogger(__name__)


class Run:
    """Reserves the output folder at once, and changes it only in `train`, when every input has proved good."""

    def __init__(self, data: DataArguments, args: Any, model_args: ModelArguments, *others: Any) -> None:
        """`others` are the recipe's further groups of flags. Any file or folder that one of them names is an input."""
        self._data = data
        self._args = args
        self._model_args = model_args
        self._other_flags = (model_args, *others)
        groups = data, *self._other_flags
        inputs = [value for group in groups for value in vars(group).values() if isinstance(value, str)]
        resume = args.resume_from_checkpoint
        self.checkpoint = reserve_output_dir(args.output_dir, resume, data.overwrite_output_dir, inputs)
        args.push_to_hub &= not data.dry_run
        self._monitor: RewardMonitor | None = None
        self._scorer: Scorer | None = None
        self._reward: str | None = None  # as the model card describes it
        set_seed(args.seed)

    def rewards(self, reward_args: RewardArguments, unseen: list[Example], **monitor_options: Any) -> list[Any]:
        """The reward functions, whose weights go into the trainer's arguments. The monitor will watch `unseen`."""
        args = self._args
        if args.reward_weights:
            raise InputError("--reward_weights is for your own scripts. Set each one, such as --detail_weight.")
        cache = getattr(args, "feature_cache", None)
        load = partial(load_reward, device=args.device, feature_cache=cache)
        reward = load(reward_args.reward_name_or_path, load_in_4bit=reward_args.reward_in_4bit)
        needs_claims = reward_args.by_claims or reward_args.false_claim_cost is not None
        trained_on = reward
        if needs_claims or reward.checks_truth:
            trained_on = as_verifier(reward).by_claims(reward_args.false_claim_cost)
        if not (reward.has_fitted_grade or reward.checks_truth or reward_args.detail_weight):
            logger.warning("Warning: %s has no grade, so nothing pays for detail. Add --detail_weight 2.", reward.name)
        function = trained_on.as_trl_reward(reward_args.pessimism, args.max_completion_length)
        self._reward = trained_on.description
        self._scorer = reward
        self._monitor = RewardMonitor(
            reward,
            reward_args.heldout_ratings,
            unseen,
            images=reward_args.heldout_images,
            instances=reward_args.instances,
            judge=reward_args.judge_name_or_path,
            witness=load(reward_args.witness_name_or_path) if reward_args.witness_name_or_path else None,
            keep_best=reward_args.keep_best,
            stop_on_alarm=reward_args.stop_on_alarm,
            sentiment_model=reward_args.sentiment_model,
            embedding_model=reward_args.embedding_model,
            **monitor_options,
        )
        weights = {
            function: 1.0,
            brevity_reward: reward_args.brevity_weight,
            detail_reward: reward_args.detail_weight,
            repetition_reward: reward_args.repetition_weight,
        }
        if reward_args.object_weight:
            weights[object_reward(reward, args.max_completion_length)] = reward_args.object_weight
        args.reward_weights = list(weights.values())
        return list(weights)

    def train(self, trainer: Trainer, photos: PhotoSet) -> None:
        """Train on `photos`, or resume, and save."""
        args = self._args
        checkpoint = self.checkpoint
        set_threads(args, self._data.cpu_threads)
        if self._monitor:
            self._monitor.attach(trainer)
        if self._data.dry_run:
            dry_run(trainer)
            return
        if checkpoint and Path(checkpoint, "adapter_config.json").exists() != isinstance(trainer.model, PeftModel):
            raise InputError(f"{checkpoint} was saved with another --use_peft. Resume with the run's own flags.")
        settings = binding_flags(args, *self._other_flags)
        settings["photos"] = photos_digest(photos)
        settings["reward"] = without_precision(self._scorer.fingerprint) if self._scorer else None
        settings["start"] = trainer.model.config.name_or_path
        if checkpoint:
            require_same_settings(Path(checkpoint), settings)
        record_tuning(trainer, self._tuning(settings), photos)
        start_output_dir(args.output_dir, self._data.overwrite_output_dir)
        trainer.add_callback(RecordSettings(settings))
        trainer.add_callback(RecordCheckpoints())
        internals.around_checkpoints(trainer, writing_model(args.output_dir))
        if isinstance(self._scorer, JudgedReward) and isinstance(self._scorer.judge, Endpoint):
            trainer.add_callback(AnnounceRequests())
        if checkpoint and (state := finished_state(checkpoint, args)):
            logger.info("%s is the end of the run, so no step is left.", checkpoint)
            trainer.is_deepspeed_enabled = False  # Its engine starts with the first step, and the weights need none.
            internals.load_weights(trainer, checkpoint)
            if isinstance(trainer, CaptionerTrainer):
                CaptionerTrainer.restore(trainer, Path(checkpoint))  # The prompt alone: no rollout is needed again.
            trainer.state = state
        else:
            _train_or_save(trainer, checkpoint)
        dataset = self._data.dataset_name or "the demo's photos"
        save_model(trainer, Path(args.output_dir), {"README.md": model_card(trainer, self._reward, dataset)})
        if trainer.is_world_process_zero():
            RunRecord(args.output_dir).finish()
            logger.info("Saved the captioner to %s", args.output_dir)
        if args.push_to_hub:
            push_model_only(trainer, self._reward, dataset)
            trainer.push_to_hub()

    def _tuning(self, settings: Settings) -> Tuning:
        """Before this run has met a photo. It keeps what its starting model and its checkpoint were tuned on."""
        tuning = Tuning(max_new_tokens=settings["max_completion_length"], image_splitting=settings["image_splitting"])
        if scorer := self._scorer:
            parts = reward_parts(scorer.description, scorer.fingerprint)
            tuning = replace(tuning, rewards=(without_folders(scorer.description),), reward_parts=parts)
        # An adapter's `start` is its base, and a new BLIP has none.
        if start := self._model_args.model_name_or_path or settings["start"]:
            tuning = tuning.after(tuning_of(start, self._model_args.model_revision))
        if self.checkpoint:  # One of an earlier release does not say which photos it has met.
            tuning = tuning.after(recorded_tuning(self.checkpoint) or Tuning(has_all_photos=False))
        return tuning


def _train_or_save(trainer: Trainer, checkpoint: str | None) -> None:
    try:
        trainer.train(checkpoint)
    except RewardError as error:
        # In TRL's trainers, another process may be waiting elsewhere, and would never join in the saving.
        can_save = isinstance(trainer, CaptionerTrainer) or trainer.args.world_size == 1
        if not (can_save and trainer.state.global_step):
            raise
        name = f"checkpoint-{trainer.state.global_step}"
        record = RecordCheckpoints()
        trainer.control.should_save = True
        record.on_step_end(trainer.args, trainer.state, trainer.control)
        internals.save_checkpoint(trainer)
        record.on_save(trainer.args, trainer.state, trainer.control)
        raise RewardError(
            f"{error} The run saved {name}, and `--resume_from_checkpoint latest` continues it."
        ) from None
