"""The program behind the PPO and best-of-N recipes. With no dataset, it is the demo."""

from collections.abc import Sequence
from typing import Any

from vqar_reward.captioning.loading import DEFAULT_CAPTIONER
from vqar_reward.data.photo_sets import PhotoSet
from vqar_reward.errors import InputError, LoadError
from vqar_trainers.runs import demo
from vqar_trainers.runs.arguments import DataArguments, ModelArguments, RewardArguments, parse, peek
from vqar_trainers.runs.inputs import (
    load_photos,
    load_policy,
    with_lora,
)
from vqar_trainers.runs.run import Run

FALLBACK_CAPTIONER = "HuggingFaceTB/SmolVLM-256M-Instruct"


def run_online(trainer_class: type, config_class: type, argv: Sequence[str] | None) -> None:
    data, model_args, reward_args, args = _parse(config_class, argv)
    run = Run(data, args, model_args, reward_args)

    notices: list[str] = []
    photos: PhotoSet
    if data.dataset_name:
        photos, unseen = load_photos(data, decode=False)  # The trainer skips a damaged photo when it meets it.
    else:
        photos, unseen = demo.load_photos()
        notices.append(demo.NOTICE)
        if reward_args.heldout_ratings is None:
            reward_args.heldout_ratings, reward_args.heldout_images = demo.RATINGS, demo.PHOTOS
            notices.append(demo.RATINGS_NOTICE)

    model, processor = _load_captioner(model_args, args.bf16, notices)
    rewards = run.rewards(reward_args, unseen, notices=notices)
    run.train(trainer_class(with_lora(model, model_args), rewards, args, photos, processor))


def _parse(config_class: type, argv: Sequence[str] | None) -> tuple[Any, ...]:
    groups = [DataArguments, ModelArguments, RewardArguments, config_class]
    given = peek(groups, argv)
    if given.dataset_name == "":  # An unset shell variable should not start the demo.
        raise InputError("--dataset_name is empty. Name your photos, or leave the flag out for the demo.")
    if given.dataset_name:
        return parse(groups, argv)
    return parse(groups, argv, **demo.SETTINGS, **({} if given.model_name_or_path else demo.PRETRAINED_SETTINGS))


def _load_captioner(args: ModelArguments, bf16: bool, notices: list[str]) -> tuple[Any, Any]:
    """A captioner that the user named is never replaced."""
    if args.model_name_or_path is not None:
        return load_policy(args.model_name_or_path, args, bf16)
    try:
        return load_policy(DEFAULT_CAPTIONER, args, bf16)
    except LoadError:
        notices.append(f"The Hub did not serve {DEFAULT_CAPTIONER}, so this run tunes {FALLBACK_CAPTIONER} instead.")
        return load_policy(FALLBACK_CAPTIONER, args, bf16)
