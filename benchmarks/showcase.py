"""The README's examples: each shipped adapter's captions, beside those of the model that it started from.

    python benchmarks/showcase.py docs/samples.jpg

The photos come with scikit-image. The portrait is NASA's and in the public domain, and the others are CC0.
"""

import argparse
from pathlib import Path

from PIL import Image, ImageOps

from vqar_reward.captioning.greedy import caption_photos
from vqar_reward.captioning.loading import DEFAULT_CAPTIONER
from vqar_reward.captioning.tuning import tuning_of
from vqar_reward.data.images import Photo
from vqar_trainers.runs.demo import PHOTOS

SHOWN = [Photo(PHOTOS / name) for name in ("astronaut.png", "chelsea.png", "coffee.png")]
SIDE = 280  # pixels, of each photo in the strip
TUNED = Path(__file__).parents[1] / "examples" / "tuned"
ADAPTERS = {DEFAULT_CAPTIONER: "blip-large", "HuggingFaceTB/SmolVLM-256M-Instruct": "smolvlm-256m"}


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("picture", type=Path)
    args = parser.parse_args()
    strip = Image.new("RGB", (SIDE * len(SHOWN), SIDE))
    for index, photo in enumerate(SHOWN):
        strip.paste(ImageOps.fit(photo.open(), (SIDE, SIDE)), (SIDE * index, 0))
    strip.save(args.picture, quality=85)

    for start, adapter in ADAPTERS.items():
        tunings = {name: tuning_of(name) for name in (start, str(TUNED / adapter))}
        after, before = caption_photos(tunings, SHOWN)
        for old, new in zip(before.rows, after.rows, strict=True):
            print("|", *old["caption"].split(), "|", *new["caption"].split(), "|")


if __name__ == "__main__":
    main()
