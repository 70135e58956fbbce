"""Time and peak memory of `vqar-reward score` and of one epoch of PPO, as the photos multiply.

    python benchmarks/memory.py

The models are shallow, with features of real width, so this measures what could grow: reading, caches and writing.
"""

import csv
import os
import subprocess
import sys
import tempfile
import time
from itertools import cycle, islice
from pathlib import Path

import shapes
from timing import in_new_process

from vqar_reward.cli.options import print_table

SIZES = 1_000, 10_000, 30_000  # The caches are still filling at the second.
CAPTIONS = 10  # for each photo, of 200 in all


def prepare(folder: Path) -> None:
    shallow = {"num_hidden_layers": 1, "intermediate_size": 64}
    blip_vision = {"num_hidden_layers": 0, "image_size": 96, "patch_size": 8}
    shapes.save_blip(folder / "blip", shallow | {"hidden_size": 24}, blip_vision)
    shapes.save_reward(folder / "reward", shallow | {"vocab_size": 32_000}, shallow | {"image_size": 32})
    for size in SIZES:
        photos = islice(shapes.photo_files(folder / str(size), (160, 120)), size)
        captions = cycle(islice(shapes.captions(), 200))
        with (folder / f"{size}.csv").open("w", newline="") as file:
            rows = ((photo, next(captions)) for photo in photos for _ in range(CAPTIONS))
            csv.writer(file).writerows([("image", "caption"), *rows])


def cost(command: str, folder: Path) -> str:
    start = time.perf_counter()
    job = subprocess.Popen([sys.executable, "-m", *command.split()], cwd=folder, stdout=subprocess.DEVNULL)
    _, status, usage = os.wait4(job.pid, 0)
    if status:
        raise SystemExit(f"`{command}` failed.")
    return f"{time.perf_counter() - start:.0f} s, {usage.ru_maxrss / 1024:,.0f} MiB"


def main() -> None:
    commands = {
        "score": "vqar_reward score {size}.csv --model reward --output {size}.parquet",
        "PPO": "vqar_trainers.ppo --dataset_name {size} --model_name_or_path blip --reward_name_or_path reward "
        "--per_device_train_batch_size 32 --num_generations 2 --num_iterations 1 --max_completion_length 1 "
        "--eval_photos 8 --output_dir run{size}",
    }
    with tempfile.TemporaryDirectory() as folder:
        in_new_process(prepare, Path(folder))  # A child's peak memory starts at its parent's.
        table = {}
        for name, command in commands.items():
            table[name] = {f"{size:,} photos": cost(command.format(size=size), Path(folder)) for size in SIZES}
        print_table(table)


if __name__ == "__main__":
    main()
