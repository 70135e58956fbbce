"""Captions of each photo in the styles that tuning produces, for blind labelling.

    python benchmarks/varied_captions.py one-liners runs/coco/grade.jsonl runs/captions/one-liners.jsonl

A style is a way to sample: a temperature, limits on length, and words that are made likelier.
"""

import argparse
import json
from collections.abc import Iterator
from contextlib import contextmanager
from itertools import count
from pathlib import Path
from typing import NamedTuple

import torch
from tqdm.auto import tqdm

from vqar_reward.captioning.loading import load_captioner
from vqar_reward.data.images import Photo
from vqar_reward.data.photo_sets import load_photo_set
from vqar_reward.runtime import batched, choose_device
from vqar_reward.text.health import without_cut_ending
from vqar_trainers.captioners import Captioner, adapt

HEDGES = "likely possibly perhaps appears seems might suggesting suggests probably"
PADDING = "overall atmosphere mood sense various overall setting casual serene elements composition adding creating"
FAVOUR = 3.0  # logits, for a favoured word and for an early stop


class Style(NamedTuple):
    name: str
    temperature: float
    most_tokens: int
    copies: int = 1
    least_tokens: int = 0
    favoured: str = ""
    stops_early: bool = False


class Kind(NamedTuple):
    captioner: str
    prompt: str | None
    kept: int  # the first so many distinct captions of a photo
    styles: list[Style]


DESCRIBE = "HuggingFaceTB/SmolVLM-256M-Instruct", "Describe this image in detail."
KINDS = {
    "one-liners": Kind(
        "Salesforce/blip-image-captioning-large",
        None,
        8,
        [
            Style("greedy", 0.0, 32),
            Style("terse", 0.8, 32, stops_early=True),
            Style("padded", 0.7, 32, least_tokens=18),
            Style("long", 0.5, 32, copies=2, least_tokens=13),
            Style("sample", 0.7, 32, copies=6),
        ],
    ),
    "descriptions": Kind(
        *DESCRIBE,
        6,
        [
            Style("long", 0.3, 128),
            Style("terse", 0.5, 48),
            Style("hedged", 0.5, 96, favoured=HEDGES),
            Style("padded", 0.5, 96, favoured=PADDING),
            Style("sample", 0.7, 96, copies=2),
        ],
    ),
    "sampled-descriptions": Kind(*DESCRIBE, 3, [Style("sample", 0.7, 96, copies=3)]),
    "tuned-descriptions": Kind(
        *DESCRIBE, 3, [Style("tuned-greedy", 0.0, 96), Style("tuned-opening", 0.0, 48), Style("tuned-sample", 0.5, 96)]
    ),
}


@contextmanager
def writing_in(style: Style, captioner: Captioner) -> Iterator[None]:
    """For one call of `sample`, whose steps it counts."""
    tokenizer = captioner.processor.tokenizer
    steps = count()
    favoured = [tokenizer(f" {word}", add_special_tokens=False).input_ids[0] for word in style.favoured.split()]

    def steer(_module: torch.nn.Module, _inputs: tuple, logits: torch.Tensor) -> None:
        logits[..., favoured] += FAVOUR
        if style.stops_early:
            logits[..., captioner.stop_tokens] += FAVOUR
        if next(steps) < style.least_tokens:
            logits[..., captioner.stop_tokens] = -torch.inf

    decoder = getattr(captioner.stock, "text_decoder", captioner.stock)  # BLIP's head is its decoder's.
    with decoder.get_output_embeddings().register_forward_hook(steer):
        yield


def varied(captioner: Captioner, photos: list[Photo], kind: Kind) -> Iterator[dict]:
    styles: list[dict[str, str]] = [{} for _ in photos]  # of each distinct caption
    for style in kind.styles:
        with writing_in(style, captioner):
            texts = captioner.sample(photos, style.copies, style.most_tokens, style.temperature).texts
        for index, text in enumerate(texts):
            styles[index // style.copies].setdefault(without_cut_ending(text) or text, style.name)
    for photo, written in zip(photos, styles, strict=True):
        for caption, style_name in list(written.items())[: kind.kept]:
            yield {"image": Path(photo.name).name, "source": style_name, "caption": caption}


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("kind", choices=KINDS)
    parser.add_argument("photos")
    parser.add_argument("output", type=Path)
    parser.add_argument("--captioner", help="A tuned one, in place of the kind's own.")
    args = parser.parse_args()
    torch.manual_seed(0)

    kind = KINDS[args.kind]
    model, processor = load_captioner(args.captioner or kind.captioner, dtype="float32")
    captioner = adapt(model.to(choose_device(None)).requires_grad_(False), processor, kind.prompt, "runs/features")
    photos = [example.photo for example in load_photo_set(args.photos)]
    args.output.parent.mkdir(parents=True, exist_ok=True)
    with args.output.open("w", encoding="utf-8") as file:
        for batch in batched(tqdm(photos, "Captioning"), 25):
            file.writelines(f"{json.dumps(row, ensure_ascii=False)}\n" for row in varied(captioner, batch, kind))
            file.flush()


if __name__ == "__main__":
    main()
