"""The program behind the PPO and best-of-N recipes. With no dataset, it is the demo."""

from collections.abc import Sequence
from pathlib import Path
from typing import Any

from peft import PeftModel

from vqar_reward.data.photo_sets import PhotoSet
from vqar_reward.errors import InputError
from vqar_trainers.objectives.ppo import PPOTrainer
from vqar_trainers.runs import demo, ppo_defaults
from vqar_trainers.runs.arguments import (
    LOADER_WORKERS,
    DataArguments,
    ModelArguments,
    RewardArguments,
    given_flags,
    parse,
    peek,
)
from vqar_trainers.runs.inputs import captioner_name, load_photos, load_policy, with_lora
from vqar_trainers.runs.resuming import recorded_start
from vqar_trainers.runs.run import Run


def run_online(trainer_class: type, config_class: type, argv: Sequence[str] | None) -> None:
    groups = [DataArguments, ModelArguments, RewardArguments, config_class]
    data, model_args, reward_args, args = _parse(groups, argv)
    run = Run(data, args, model_args, reward_args)
    # A checkpoint that does not record its settings was made with `PPOConfig`'s own defaults.
    is_recorded = run.checkpoint is None or recorded_start(Path(run.checkpoint)) is not None
    takes_defaults = trainer_class is PPOTrainer and data.dataset_name and is_recorded
    given = given_flags(groups, argv, ppo_defaults.FLAGS)
    if takes_defaults:
        ppo_defaults.choose_lora(model_args, args, given)

    notices: list[str] = []
    photos: PhotoSet
    if data.dataset_name:
        photos, unseen = load_photos(data, decode=False)  # The trainer skips a damaged photo when it meets it.
    else:
        photos, unseen = demo.load_photos()
        notices.append(demo.NOTICE)
        if reward_args.heldout_ratings is None:
            reward_args.heldout_ratings = demo.RATINGS
            reward_args.heldout_images = demo.PHOTOS

    model, processor = load_policy(captioner_name(model_args, run.checkpoint), model_args, args.bf16)
    if takes_defaults and (model_args.use_peft or isinstance(model, PeftModel)):
        ppo_defaults.fill_in(args, given, model, processor)
    rewards = run.rewards(reward_args, unseen, notices=notices, training_photos=() if data.dataset_name else photos)
    run.train(trainer_class(with_lora(model, model_args), rewards, args, photos, processor), photos)


def _parse(groups: Sequence[type], argv: Sequence[str] | None) -> tuple[Any, ...]:
    flags = peek(groups, argv)
    if flags.dataset_name == "":  # An unset shell variable should not start the demo.
        raise InputError("--dataset_name is empty. Name your photos, or leave the flag out for the demo.")
    if flags.dataset_name:
        return parse(groups, argv, dataloader_num_workers=LOADER_WORKERS)
    pretrained_settings = {} if flags.model_name_or_path else demo.PRETRAINED_SETTINGS
    return parse(groups, argv, **demo.SETTINGS, **pretrained_settings)
