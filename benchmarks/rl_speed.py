"""Captions a second in RL: this PPO against TRL's GRPO over the captioner's plain forward pass.

    python benchmarks/rl_speed.py
    python benchmarks/rl_speed.py --paragraphs

Each draws 8 captions for a photo and takes one step on them, with the same reward, dtype, beta and frozen vision
encoder, and no checkpointing. The first has BLIP-base's shape, 16 tokens and the fast reward,
and a row for the strict grade. The second has
SmolVLM-256M's, with LoRA, 96 tokens and the strict reward's grade. The weights are random, no photo comes twice, and
nothing is downloaded.
"""

import argparse
import tempfile
from contextlib import ExitStack
from itertools import islice
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np
import shapes
import torch
import trl
from timing import DEVICE, hardware, in_new_process, matmul_flops, now, spread
from torch.utils.flop_counter import FlopCounterMode
from transformers import PrinterCallback, Trainer, TrainerCallback

from vqar_reward import VQARReward
from vqar_reward.captioning.prompts import CHAT_PROMPT
from vqar_reward.cli.options import print_table
from vqar_reward.runtime import fast_dtype
from vqar_trainers import PPOConfig, PPOTrainer, blip_trainer, load_photo_set
from vqar_trainers.captioners import adapt
from vqar_trainers.core import launch
from vqar_trainers.core.trainer import remove_dropout
from vqar_trainers.core.trainer_config import settle
from vqar_trainers.grpo import as_dataset
from vqar_trainers.objectives.trl_blip import trl_trainer
from vqar_trainers.runs.arguments import ModelArguments
from vqar_trainers.runs.dry_run import peak_bytes
from vqar_trainers.runs.inputs import load_policy, lora_config, with_lora

COPIES = 8  # captions for each photo
# The trainers that are compared, as the table names them.
PLAIN = "GRPO, plain"
ADAPTED = "GRPO, blip_trainer"
PPO = "PPO"
DEFAULT_REWARD = "PPO, strict grade"


class Run(NamedTuple):
    seconds: np.ndarray  # of each step
    flops: float  # in a step
    peak_bytes: int


class Stopwatch(TrainerCallback):
    """The first step warms up and has its operations counted. The others are timed."""

    def __init__(self) -> None:
        self.ends: list[float] = []
        self.counter = FlopCounterMode(display=False)
        self._counting = ExitStack()

    def on_train_begin(self, *_: Any, **__: Any) -> None:
        self._counting.enter_context(self.counter)

    def on_step_end(self, *_: Any, **__: Any) -> None:
        self._counting.close()
        self.ends.append(now())


def prepare(folder: Path, photos: int, layers: int = 12) -> None:
    depth = {"num_hidden_layers": layers}
    shapes.save_blip(folder / "blip", depth, depth)
    shapes.save_reward(folder / "reward", depth, depth)
    list(islice(shapes.photo_files(folder / "photos"), photos))


def prepare_paragraphs(folder: Path, layers: int | None = None) -> None:
    shapes.save_smolvlm(folder / "smolvlm", "256M", layers)
    shapes.save_strict(folder / "strict", folder / "reward", layers)


def make_trainer(
    name: str, folder: Path, batch: int, steps: int, dtype: torch.dtype, paragraphs: bool = False, **options: Any
) -> Trainer:
    """`batch` counts photos. `dtype` is the reward's, and that of mixed precision."""
    lora = ModelArguments(use_peft=paragraphs)
    model, processor = load_policy(str(folder / ("smolvlm" if paragraphs else "blip")), lora, dtype == torch.bfloat16)
    remove_dropout(model)
    for weight in adapt(model, processor).vision_weights:
        weight.requires_grad_(False)
    scorer = VQARReward.from_pretrained(
        folder / ("strict" if paragraphs or name == DEFAULT_REWARD else "reward"), dtype=dtype
    )
    reward = scorer.as_trl_reward()
    photos = load_photo_set(folder / "photos")
    sampling = {"num_generations": COPIES, "max_completion_length": 96 if paragraphs else 16, "temperature": 0.7}
    learning = {"num_iterations": 1, "beta": 0.1, "learning_rate": 5e-6, "activation_checkpointing": False}
    running = {"output_dir": str(folder / "run"), "max_steps": steps, "save_strategy": "no", "disable_tqdm": True}
    with launch.hardware(bf16=dtype == torch.bfloat16, fp16=dtype == torch.float16) as hardware_settings:
        settings = sampling | learning | running | hardware_settings | options
        if name in (PPO, DEFAULT_REWARD):
            args = PPOConfig(per_device_train_batch_size=batch, **settings)
        else:  # TRL counts a batch in captions.
            args = trl.GRPOConfig(per_device_train_batch_size=batch * COPIES, **settings)
    if name in (PPO, DEFAULT_REWARD):
        trainer = PPOTrainer(with_lora(model, lora), reward, args, photos, processor)
    else:
        settle(args)
        build = trl_trainer if paragraphs else blip_trainer
        prompt = CHAT_PROMPT if paragraphs else ""
        parts = {"reward_funcs": reward, "train_dataset": as_dataset(photos, prompt)}
        trainer = build(trl.GRPOTrainer, model, processor, args=args, peft_config=lora_config(model, lora), **parts)
    if name == PLAIN and not paragraphs:  # Encode every copy of a photo, as a plain forward pass does.
        for blip in (trainer.model, trainer.ref_model):
            blip._encode = lambda pixels, blip=blip: blip.vision_model(pixel_values=pixels).last_hidden_state
    trainer.remove_callback(PrinterCallback)
    return trainer


def run(name: str, folder: Path, batch: int, repeats: int, dtype: torch.dtype, paragraphs: bool) -> Run:
    trainer = make_trainer(name, folder, batch, repeats + 1, dtype, paragraphs)
    stopwatch = Stopwatch()
    trainer.add_callback(stopwatch)
    trainer.train()
    return Run(np.diff(stopwatch.ends), stopwatch.counter.get_total_flops(), peak_bytes(DEVICE))


def compare(folder: Path, batch: int, repeats: int, dtype: torch.dtype, paragraphs: bool = False) -> None:
    flops = matmul_flops(dtype)
    names = (PLAIN, PPO) if paragraphs else (PLAIN, ADAPTED, PPO, DEFAULT_REWARD)
    runs = {name: in_new_process(run, name, folder, batch, repeats, dtype, paragraphs) for name in names}
    print(hardware(dtype, flops), f"{batch} photos a step, {repeats} timed steps.")
    print_table(
        {
            name: {
                "captions a second": spread(batch * COPIES / result.seconds),
                "times plain": spread(runs[PLAIN].seconds / result.seconds),
                "peak GiB": f"{result.peak_bytes / 2**30:.2f}",
                "GFLOP a caption": f"{result.flops / (batch * COPIES) / 1e9:.0f}",
                "utilisation": f"{result.flops / flops / np.median(result.seconds):.0%}",
            }
            for name, result in runs.items()
        }
    )


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("--photos", type=int, default=2 if DEVICE.type == "cpu" else 8, help="In a step.")
    parser.add_argument("--repeats", type=int, default=3, help="Timed steps.")
    parser.add_argument(
        "--paragraphs", action="store_true", help="SmolVLM's descriptions, in place of BLIP's captions."
    )
    parser.add_argument("--dtype", choices=["bfloat16", "float32"], help="By default the hardware's fastest.")
    args = parser.parse_args()
    with tempfile.TemporaryDirectory() as folder:
        prepare(Path(folder), args.photos * (args.repeats + 1))
        prepare_paragraphs(Path(folder))
        dtype = getattr(torch, args.dtype) if args.dtype else fast_dtype(DEVICE)
        compare(Path(folder), args.photos, args.repeats, dtype, args.paragraphs)


if __name__ == "__main__":
    main()
