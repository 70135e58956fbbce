"""Tune a captioner on the VQAR reward with TRL's own GRPO or RLOO. `accelerate launch -m vqar_trainers.grpo`."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any, Literal

import datasets
import trl
from transformers import set_seed

from vqar_reward.data.photo_sets import PhotoSet
from vqar_reward.errors import InputError, as_program
from vqar_reward.reranking import CHAT_PROMPT
from vqar_trainers.arguments import DataArguments, ModelArguments, RewardArguments, parse, peek
from vqar_trainers.captioners import adapt
from vqar_trainers.captioners.blip import Blip
from vqar_trainers.captioners.chat import Chat
from vqar_trainers.checkpoints import claim_output_dir, train_and_save
from vqar_trainers.inputs import load_captioner, load_photos, load_reward, lora_config, make_monitor, reward_functions
from vqar_trainers.trainer import hardware_defaults, option, remove_dropout, settle
from vqar_trainers.trl_blip import blip_trainer

# TRL's own defaults suit language models: no KL, dropout left on, and 256 tokens.
DEFAULTS = {
    "output_dir": "runs/grpo",
    "per_device_train_batch_size": 64,
    "max_completion_length": 32,
    "num_train_epochs": 1.0,
    "temperature": 0.5,
    "beta": 0.04,
    "disable_dropout": True,
    "save_total_limit": 2,
}


@dataclass
class Arguments:
    algorithm: Literal["grpo", "rloo"] = option("grpo", "Which of TRL's trainers to run.")
    prompt: str | None = option(None, "A text prefix for BLIP, or the user's message for a chat model.")
    freeze_vision_encoder: bool = option(True, "Tune the decoder only.")


@as_program()
def main(argv: Sequence[str] | None = None) -> None:
    groups = [DataArguments, ModelArguments, RewardArguments, Arguments]
    given = peek([*groups, trl.GRPOConfig], argv)
    defaults = DEFAULTS | {
        "learning_rate": 2e-4 if given.use_peft else 5e-6,
        "activation_checkpointing": bool(given.gradient_checkpointing),  # Off, unless asked for by either name.
    }
    rloo = given.algorithm == "rloo"
    config_class, trainer_class = (trl.RLOOConfig, trl.RLOOTrainer) if rloo else (trl.GRPOConfig, trl.GRPOTrainer)
    data, model_args, reward_args, own, args = parse([*groups, config_class], argv, **defaults, **hardware_defaults())
    settle(args)
    if model_args.model_name_or_path is None:
        raise InputError("Pass --model_name_or_path: a BLIP, or a chat model such as SmolVLM.")
    checkpoint = claim_output_dir(args.output_dir, args.resume_from_checkpoint, data.overwrite_output_dir)
    set_seed(args.seed)

    photos, unseen = load_photos(data)
    model, processor = load_captioner(model_args.model_name_or_path, model_args, args.bf16)
    captioner = adapt(model, processor, own.prompt)
    if not isinstance(captioner, Blip | Chat):
        raise InputError(f"TRL's trainers cannot run '{model.config.model_type}' models. Use the PPO recipe.")
    for weight in captioner.vision_weights if own.freeze_vision_encoder else ():
        weight.requires_grad_(False)
    if args.disable_dropout:  # TRL misses the dropout inside attention layers.
        remove_dropout(model)

    reward = load_reward(reward_args, args.device)
    monitor = make_monitor(reward_args, reward, unseen, prompt=own.prompt)
    is_blip = isinstance(captioner, Blip)
    parts = {
        "model": model,
        "processing_class": processor,
        "reward_funcs": reward_functions(reward_args, reward, args),
        "args": args,
        "train_dataset": as_dataset(photos, own.prompt or ("" if is_blip else CHAT_PROMPT)),
        "peft_config": lora_config(model, model_args),
    }
    trainer = blip_trainer(trainer_class, **parts) if is_blip else trainer_class(**parts)
    monitor.attach(trainer)
    train_and_save(trainer, checkpoint, data, reward.description)


def as_dataset(photos: PhotoSet, prompt: str) -> datasets.Dataset:
    """Rows of `prompt` and `image`. A photo is opened when its row is read."""

    def read(rows: dict[str, list[int]]) -> dict[str, list[Any]]:
        pictures = [photos[index].photo.open() for index in rows["image"]]
        return {"image": pictures, "prompt": [[{"role": "user", "content": prompt}] for _ in pictures]}

    return datasets.Dataset.from_dict({"image": range(len(photos))}).with_transform(read)


if __name__ == "__main__":
    main()
