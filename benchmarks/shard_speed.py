"""Samples a second on WebDataset shards, against a plain `webdataset` and `DataLoader` loop; then memory.

    python benchmarks/shard_speed.py

On a GPU, decoding and not the model sets the pace. Both sides use one shallow SigLIP, so that it does here too.
"""

import argparse
import tempfile
from contextlib import redirect_stderr
from functools import partial
from io import StringIO
from itertools import cycle, islice
from pathlib import Path

import joblib
import numpy as np
import shapes
import torch
import webdataset
from timing import DEVICE, in_new_process, seconds, spread
from transformers import AutoModel, AutoProcessor

from vqar_reward.cli import app
from vqar_trainers.runs.dry_run import peak_bytes

SHARD = 1000  # samples in each
SHALLOW = {"num_hidden_layers": 0, "intermediate_size": 64}
TEXT = SHALLOW | {"num_hidden_layers": 1, "vocab_size": 32_000, "max_position_embeddings": 16}


def write_shards(folder: Path, samples: int, size: tuple[int, int], captions: int) -> Path:
    photos = cycle([path.read_bytes() for path in islice(shapes.photo_files(folder / "photos", size), 50)])
    texts = cycle(islice(shapes.captions(), captions))
    with webdataset.ShardWriter(f"{folder}/%05d.tar", maxcount=SHARD, encoder=False, verbose=0) as writer:
        for number in range(samples):  # Bytes after a JPEG's end make it a new photo to every cache.
            key = f"{number:09}"
            writer.write({"__key__": key, "jpg": next(photos) + key.encode(), "txt": next(texts).encode()})
    return folder


def ours(shards: Path, reward: Path) -> int:
    with tempfile.TemporaryDirectory() as output, redirect_stderr(StringIO()):
        app(["score", str(shards), "--model", str(reward), "--output", output], standalone_mode=False)
    return peak_bytes(DEVICE)


@torch.inference_mode()
def usual(shards: Path, reward: Path) -> None:
    model = AutoModel.from_pretrained(reward / "siglip")
    processor = AutoProcessor.from_pretrained(reward / "siglip")
    model.to(DEVICE)
    paths = sorted(map(str, shards.glob("*.tar")))
    samples = webdataset.WebDataset(paths, shardshuffle=False, empty_check=False).decode("pil").to_tuple("jpg", "txt")

    def collate(batch: list) -> dict:
        pictures, texts = map(list, zip(*batch, strict=True))
        return dict(processor(pictures, texts, padding="max_length", max_length=16, return_tensors="pt"))

    for inputs in torch.utils.data.DataLoader(samples, 64, num_workers=joblib.cpu_count(), collate_fn=collate):
        output = model(**{name: tensor.to(DEVICE) for name, tensor in inputs.items()})
        (output.image_embeds * output.text_embeds).sum(1).tolist()


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("--repeats", type=int, default=2, help="Of the comparison. 0 leaves it out.")
    parser.add_argument("--memory", type=int, nargs="*", default=[10_000, 100_000], help="Numbers of samples.")
    args = parser.parse_args()
    with tempfile.TemporaryDirectory() as name:
        folder = Path(name)
        if args.repeats:
            reward = shapes.save_reward(folder / "reward", TEXT, SHALLOW | {"patch_size": 56})
            shards = write_shards(folder / "speed", 2 * SHARD, (640, 480), 2 * SHARD)
            times = [[seconds(partial(work, shards, reward)) for work in (usual, ours)] for _ in range(args.repeats)]
            usual_rates, our_rates = 2 * SHARD / np.array(times).T
            ratios = our_rates / usual_rates
            print(f"Samples a second: {spread(our_rates)}, against {spread(usual_rates)}. Ratio: {spread(ratios)}.")
        for samples in args.memory:
            reward = in_new_process(shapes.save_reward, folder / f"small{samples}", TEXT, SHALLOW | {"image_size": 16})
            shards = write_shards(folder / str(samples), samples, (32, 24), 200)
            print(f"{samples:,} samples: a peak of {in_new_process(ours, shards, reward) / 2**20:,.0f} MiB.")


if __name__ == "__main__":
    main()
