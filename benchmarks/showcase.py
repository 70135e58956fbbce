"""The README's examples: BLIP-large's top beam beside the one that the strict grade chooses.

    python benchmarks/showcase.py docs/samples.jpg

The photos come with scikit-image. The portrait is NASA's and in the public domain, and the others are CC0.
"""

import argparse
from pathlib import Path

from PIL import Image, ImageOps

from vqar_reward import VQARReward
from vqar_reward.captioning.loading import DEFAULT_CAPTIONER, load_captioner
from vqar_reward.data.images import Photo
from vqar_trainers.runs.demo import PHOTOS

SHOWN = [Photo(PHOTOS / name) for name in ("astronaut.png", "chelsea.png", "coffee.png")]
SIDE = 280  # pixels, of each photo in the strip


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("picture", type=Path)
    args = parser.parse_args()
    strip = Image.new("RGB", (SIDE * len(SHOWN), SIDE))
    for index, photo in enumerate(SHOWN):
        strip.paste(ImageOps.fit(photo.open(), (SIDE, SIDE)), (SIDE * index, 0))
    strip.save(args.picture, quality=85)

    reward = VQARReward.from_pretrained("strict", feature_cache="runs/features")
    for choice in reward.best_captions(*load_captioner(DEFAULT_CAPTIONER), SHOWN):
        top_beam = min(choice["candidates"], key=lambda candidate: candidate["index"])
        print(f"| {top_beam['caption']} | {top_beam['grade']:.1f} | {choice['caption']} | {choice['grade']:.1f} |")


if __name__ == "__main__":
    main()
