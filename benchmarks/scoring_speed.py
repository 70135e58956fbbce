"""Pairs a second: the reward against batched `transformers` SigLIP 2 on every pair, as CLIPScore tools run it.

    python benchmarks/scoring_speed.py

Both read 640 x 480 JPEG files. They take turns, and every repeat has new photos and captions, so no cache helps.
"""

import argparse
import tempfile
from collections.abc import Callable
from itertools import islice
from pathlib import Path
from typing import Any

import numpy as np
import shapes
import torch
from PIL import Image
from timing import DEVICE, hardware, in_new_process, matmul_flops, now, seconds, spread
from torch.utils.flop_counter import FlopCounterMode
from transformers import AutoModel, AutoProcessor

from vqar_reward import VQARReward
from vqar_reward.cli.options import print_table
from vqar_reward.frozen import unpadded
from vqar_reward.runtime import batched
from vqar_trainers.runs.dry_run import peak_bytes

Pairs = tuple[list[Path], list[str]]
REQUESTS = 40  # that are timed, enough to have a 95th percentile
BEAMS = 5  # captions in each request


class Workload:
    def __init__(self, folder: Path) -> None:
        self._photos = shapes.photo_files(folder)
        self._captions = shapes.captions()

    def new(self, pairs: int, for_each_photo: int) -> Pairs:
        photos = [photo for photo in islice(self._photos, pairs // for_each_photo) for _ in range(for_each_photo)]
        return photos, list(islice(self._captions, len(photos)))


class UsualLoop:
    def __init__(self, backbone: str, dtype: torch.dtype) -> None:
        self._model = AutoModel.from_pretrained(backbone, dtype=dtype).to(DEVICE)
        self._processor = AutoProcessor.from_pretrained(backbone)

    @torch.inference_mode()
    def __call__(self, photos: list[Path], captions: list[str]) -> list[float]:
        cosines = []
        for batch in batched(zip(photos, captions, strict=True), 8 if DEVICE.type == "cpu" else 64):
            pictures = [Image.open(photo).convert("RGB") for photo, _ in batch]
            texts = [text for _, text in batch]
            inputs = self._processor(pictures, texts, padding="max_length", max_length=64, return_tensors="pt")
            output = self._model(**inputs.to(DEVICE, self._model.dtype))
            cosines += (output.image_embeds * output.text_embeds).sum(1).tolist()
        return cosines


def operations(work: Callable[..., Any], pairs: Pairs) -> float:
    """For each pair. Counting them also warms `work` up."""
    with FlopCounterMode(display=False) as counter:
        work(*pairs)
    return counter.get_total_flops() / len(pairs[0])


def compare(model: Path | None, folder: Path, pairs: int, repeats: int) -> None:
    reward = VQARReward.from_pretrained(model)
    workload = Workload(folder)
    dtype = reward.backbone.dtype
    backbone = reward.config.backbone
    flops = matmul_flops(dtype)
    same_dtype = UsualLoop(backbone, dtype)
    cases = {"nothing shared": (1, same_dtype, reward), "8 captions a photo": (8, same_dtype, reward)}
    if backbone == unpadded.BACKBONE:
        cases["8 a photo, unpadded"] = 8, same_dtype, VQARReward.from_pretrained(model, unpadded=True)
    if dtype != torch.float32:
        cases["8 a photo, against float32"] = 8, UsualLoop(backbone, torch.float32), reward

    table = {}
    seen = []
    for name, (sharing, usual, scorer) in cases.items():
        warm_up = workload.new(8, sharing)
        needs = np.array([operations(usual, warm_up), operations(scorer.score, warm_up)])
        inputs = [workload.new(pairs, sharing) for _ in range(repeats)]
        times = [[seconds(usual, *batch), seconds(scorer.score, *batch)] for batch in inputs]
        theirs, ours = np.array(times).T / pairs
        if scorer is reward:
            for photos, captions in inputs:
                seen += zip(photos, captions, strict=True)
        floor_shares = needs / flops / np.median([theirs, ours], 1)
        table[name] = {
            "usual, a second": spread(1 / theirs),
            "ours, a second": spread(1 / ours),
            "ratio": spread(theirs / ours),
            "GFLOP a pair": f"{needs[0] / 1e9:.1f}, {needs[1] / 1e9:.1f}",
            "utilisation": f"{floor_shares[0]:.0%}, {floor_shares[1]:.0%}",
        }
    print(hardware(dtype, flops), f"{pairs} pairs, {repeats} repeats.")
    print_table(table)

    cached = tuple(zip(*seen[:1024], strict=True))
    times = [1e3 * seconds(reward.score, *cached) / len(cached[0]) for _ in range(repeats)]
    floor = 1e3 * operations(reward.score, cached) / matmul_flops(torch.float32)
    print(f"From cached features, {len(cached[0])} at once: {spread(times)} ms a caption; the floor is {floor:.2f}.")


def serve(folder: Path) -> str:
    """Start as a service does, and answer requests of one photo and its beams."""
    workload = Workload(folder)
    first, *requests = (workload.new(BEAMS, BEAMS) for _ in range(1 + REQUESTS))
    start = now()
    reward = VQARReward.from_pretrained()
    reward.score(*first)
    ready = now() - start
    median, slow = np.percentile([seconds(reward.rank, photos[0], beams) for photos, beams in requests], [50, 95])
    return (
        f"One photo with {BEAMS} beams: first answer after {ready:.1f} s, imports aside; then median {median:.3f} s, "
        f"95th percentile {slow:.3f} s; peak {peak_bytes(DEVICE) / 2**20:,.0f} MiB."
    )


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("--pairs", type=int, default=32 if DEVICE.type == "cpu" else 1024, help="A multiple of 8.")
    parser.add_argument("--repeats", type=int, default=15)
    args = parser.parse_args()
    with tempfile.TemporaryDirectory() as folder:
        compare(None, Path(folder), args.pairs, args.repeats)
        print(in_new_process(serve, Path(folder)))


if __name__ == "__main__":
    main()
