"""Pairs a second: the strict reward against the usual loop, which asks the same verifier once for each pair.

    python benchmarks/strict_speed.py

Each repeat has a new photo and eight new captions. All are on topic, so the reward skips none of them.
"""

import argparse
from functools import partial
from pathlib import Path

import numpy as np
import torch
from PIL import Image
from timing import DEVICE, hardware, in_new_process, matmul_flops, seconds, spread

from vqar_reward import VQARReward
from vqar_reward.captioning.loading import load_captioner
from vqar_reward.captioning.prompts import captioner_inputs
from vqar_reward.frozen.verifier import ClaimStates
from vqar_reward.reward.checkpoint import PACKAGED_STRICT
from vqar_reward.reward.config import VQARConfig
from vqar_reward.runtime import fast_dtype
from vqar_trainers.runs.demo import PHOTOS
from vqar_trainers.runs.dry_run import peak_bytes

SUBJECTS = {
    "chelsea.png": "tabby cat with green eyes",
    "coffee.png": "cup of coffee on a saucer",
    "astronaut.png": "astronaut in an orange suit",
    "motorcycle_left.png": "red motorcycle in a garage",
}
FRAMES = [
    "a {} is seen from the front",
    "one {} in soft and warm light",
    "the {} fills most of the picture",
    "there is a {} in the middle",
    "this {} is close to the camera",
    "here a {} is shown in colour",
    "we can see a {} quite clearly",
    "close view of a {} during the day",
]


def requests(count: int) -> list[tuple[Path, list[str]]]:
    return [(PHOTOS / name, [frame.format(subject) for frame in FRAMES]) for name, subject in SUBJECTS.items()][:count]


def ours(repeats: int) -> tuple[list[float], int]:
    reward = VQARReward.from_pretrained("strict").preload()
    read = reward.verifier.read
    asked = []

    def recording_read(photos: list, claims: list[str]) -> ClaimStates:
        asked.extend(claims)
        return read(photos, claims)

    reward.verifier.read = recording_read
    times = [seconds(reward.score, *request) for request in requests(1 + repeats)]
    assert len(asked) == len(FRAMES) * len(times), "The reward skipped some captions."
    return times[1:], peak_bytes(DEVICE)


def usual(repeats: int) -> list[float]:
    config = VQARConfig.from_pretrained(PACKAGED_STRICT)
    model, processor = load_captioner(config.verifier, dtype=fast_dtype(DEVICE))
    model.to(DEVICE)

    @torch.inference_mode()
    def ask(photo: Path, captions: list[str]) -> None:
        for caption in captions:
            question = config.verifier_question.format(caption)
            inputs = captioner_inputs(model, processor, [Image.open(photo).convert("RGB")], question)
            model(**inputs.to(DEVICE, model.dtype), logits_to_keep=1).logits.max().item()

    (photo, captions), *timed = requests(1 + repeats)
    ask(photo, captions[:1])
    return [seconds(partial(ask, *request)) for request in timed]


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("--repeats", type=int, choices=range(1, len(SUBJECTS)), default=3)
    repeats = parser.parse_args().repeats
    dtype = fast_dtype(DEVICE)
    our_seconds, memory = in_new_process(ours, repeats)
    usual_seconds = np.array(in_new_process(usual, repeats))
    print(hardware(dtype, matmul_flops(dtype)))
    our_rates = len(FRAMES) / np.array(our_seconds)
    usual_rates = len(FRAMES) / usual_seconds
    print(f"Pairs a second: {spread(our_rates)}, against {spread(usual_rates)}.")
    print(f"Ratio: {spread(usual_seconds / our_seconds)}. The reward's peak memory: {memory / 1e9:.2f} GB.")


if __name__ == "__main__":
    main()
