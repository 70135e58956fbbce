"""The README's examples: BLIP-large before and after tuning, and a description with its doubted phrases marked.

    python benchmarks/showcase.py runs/blip-tally docs/samples.jpg

The photos come with scikit-image. The portrait is NASA's and in the public domain, and the others are CC0.
"""

import argparse
from pathlib import Path

from PIL import Image, ImageOps

from vqar_reward import VQARReward
from vqar_reward.captioning.loading import load_captioner
from vqar_reward.captioning.prompts import MAX_NEW_TOKENS
from vqar_reward.data.images import Photo
from vqar_reward.text.health import without_cut_ending
from vqar_reward.text.verdicts import labels_of
from vqar_trainers.captioners import adapt
from vqar_trainers.runs.demo import PHOTOS

SHOWN = [Photo(PHOTOS / name) for name in ("astronaut.png", "chelsea.png", "coffee.png")]
SIDE = 280


def captions_by(name: str, photos: list[Photo], prompt: str | None = None, tokens: int = MAX_NEW_TOKENS) -> list[str]:
    model, processor = load_captioner(name)
    return adapt(model.requires_grad_(False), processor, prompt, "runs/features").caption(photos, tokens)


def marked(photo: Photo, caption: str) -> str:
    """Markdown, with the most doubted words of each false claim struck through."""
    (verdicts,) = VQARReward.from_pretrained("strict").verdicts([photo], [caption])
    false = [verdict for verdict, label in zip(verdicts, labels_of(verdicts), strict=True) if label == "false"]
    for start, end in (verdict.phrase for verdict in reversed(false)):
        caption = f"{caption[:start]}~~{caption[start:end]}~~{caption[end:]}"
    return caption


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("tuned")
    parser.add_argument("picture", type=Path)
    args = parser.parse_args()
    strip = Image.new("RGB", (SIDE * len(SHOWN), SIDE))
    for place, photo in enumerate(SHOWN):
        strip.paste(ImageOps.fit(photo.open(), (SIDE, SIDE)), (SIDE * place, 0))
    strip.save(args.picture, quality=85)

    columns = (captions_by(name, SHOWN) for name in ("Salesforce/blip-image-captioning-large", args.tuned))
    for before, after in zip(*columns, strict=True):
        print(f"| {before} | {after} |")
    (description,) = captions_by("HuggingFaceTB/SmolVLM-256M-Instruct", SHOWN[:1], "Describe this image in detail.", 96)
    print(marked(SHOWN[0], without_cut_ending(description)))


if __name__ == "__main__":
    main()
