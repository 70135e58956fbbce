"""Tune a captioner on the VQAR reward with TRL's own GRPO or RLOO. `accelerate launch -m vqar_trainers.grpo`."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any, Literal

import datasets
import trl

from vqar_reward.captioning.prompts import (
    CHAT_PROMPT,
    MAX_NEW_TOKENS,
    is_chat,
    record_prompt,
    resumed_prompt,
    without_thinking,
)
from vqar_reward.data.photo_sets import PhotoSet
from vqar_reward.errors import InputError, as_program
from vqar_trainers.captioners import adapt
from vqar_trainers.captioners.blip import Blip
from vqar_trainers.core.launch import hardware
from vqar_trainers.core.trainer import remove_dropout
from vqar_trainers.core.trainer_config import IMAGE_SPLITTING, PROMPT, option, settle
from vqar_trainers.objectives.trl_blip import blip_trainer, trl_trainer
from vqar_trainers.runs.arguments import DataArguments, ModelArguments, RewardArguments, parse, peek
from vqar_trainers.runs.inputs import captioner_name, load_photos, load_policy, lora_config
from vqar_trainers.runs.run import Run

# TRL's own defaults suit language models: no KL, dropout left on, and 256 tokens.
DEFAULTS = {
    "output_dir": "runs/grpo",
    "per_device_train_batch_size": 64,
    "max_completion_length": MAX_NEW_TOKENS,
    "num_train_epochs": 1.0,
    "temperature": 0.5,
    "beta": 0.04,
    "disable_dropout": True,
    "save_total_limit": 2,
}


@dataclass
class Arguments:
    algorithm: Literal["grpo", "rloo"] = option("grpo", "Which of TRL's trainers to run.")
    prompt: str | None = option(None, PROMPT)
    image_splitting: bool = option(False, IMAGE_SPLITTING)
    freeze_vision_encoder: bool = option(True, "Tune the decoder only.")


@as_program()
def main(argv: Sequence[str] | None = None) -> None:
    groups = [DataArguments, ModelArguments, RewardArguments, Arguments]
    flags = peek([*groups, trl.GRPOConfig], argv)
    defaults = DEFAULTS | {
        "learning_rate": 2e-4 if flags.use_peft else 5e-6,
        "activation_checkpointing": bool(flags.gradient_checkpointing),  # Off, unless asked for by either name.
    }
    if flags.algorithm == "rloo":
        config_class, trainer_class = trl.RLOOConfig, trl.RLOOTrainer
    else:
        config_class, trainer_class = trl.GRPOConfig, trl.GRPOTrainer
    with hardware(flags.use_cpu, flags.bf16, flags.fp16) as hardware_settings:
        data, model_args, reward_args, recipe_args, args = parse(
            [*groups, config_class], argv, **defaults | hardware_settings
        )
    settle(args)
    if args.use_vllm:
        raise InputError(
            "vLLM would sample with the checkpoint's own processor, and so not be shown what training is. "
            "Leave out --use_vllm."
        )
    args.model_init_kwargs = {"revision": model_args.model_revision} | (args.model_init_kwargs or {})
    run = Run(data, args, model_args, reward_args, recipe_args)

    photos, unseen = load_photos(data)
    model, processor = load_policy(captioner_name(model_args, run.checkpoint), model_args, args.bf16)
    prompt = resumed_prompt(run.checkpoint, recipe_args.prompt) if run.checkpoint else recipe_args.prompt
    captioner = adapt(model, processor, prompt, image_splitting=recipe_args.image_splitting)
    record_prompt(model, processor, captioner.prompt)
    is_blip = isinstance(captioner, Blip)
    if not (is_blip or is_chat(model, processor)):
        raise InputError(f"TRL's trainers cannot run '{model.config.model_type}' models. Use the PPO recipe.")
    if recipe_args.freeze_vision_encoder:
        for weight in captioner.vision_weights:
            weight.requires_grad_(False)
    if args.disable_dropout:  # TRL misses the dropout inside attention layers.
        remove_dropout(model)
    processor.tokenizer.padding_side = "left"  # TRL assumes it, and Qwen's prompts grow with the photo.

    if not is_blip:
        args.chat_template_kwargs = without_thinking(processor) | (args.chat_template_kwargs or {})
    parts = {
        "model": model,
        "processing_class": processor,
        "reward_funcs": run.rewards(reward_args, unseen, prompt=captioner.prompt),
        "args": args,
        "train_dataset": as_dataset(photos, captioner.prompt or ("" if is_blip else CHAT_PROMPT)),
        "peft_config": lora_config(model, model_args),
    }
    make_trainer = blip_trainer if is_blip else trl_trainer
    run.train(make_trainer(trainer_class, **parts), photos)


def as_dataset(photos: PhotoSet, prompt: str) -> datasets.Dataset:
    """Rows of `prompt` and `image`. A photo is opened when its row is read."""

    def read(rows: dict[str, list[int]]) -> dict[str, list[Any]]:
        pictures = [photos[index].photo.open() for index in rows["image"]]
        return {"image": pictures, "prompt": [[{"role": "user", "content": prompt}] for _ in pictures]}

    return datasets.Dataset.from_dict({"image": range(len(photos))}).with_transform(read)


if __name__ == "__main__":
    main()
