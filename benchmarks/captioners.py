"""A captioner's greedy captions of some photos, or its reranked ones, for `check`, `compare` and blind labelling.

    python benchmarks/captioners.py runs/coco/report.jsonl runs/blip-grade runs/captions/blip/grade.jsonl

Unlike `check --captioner`, it keeps each photo's features, so a second captioner with the same encoder costs little.
"""

import argparse
from collections import defaultdict
from itertools import islice
from pathlib import Path

import torch
from tqdm.auto import tqdm

from vqar_reward import load_reward
from vqar_reward.captioning.loading import load_captioner
from vqar_reward.captioning.prompts import MAX_NEW_TOKENS
from vqar_reward.data.photo_sets import load_photo_set
from vqar_reward.data.writing import write_rows
from vqar_reward.runtime import batched, choose_device, fast_dtype
from vqar_reward.text.health import without_cut_ending
from vqar_trainers.captioners import adapt

FEATURES = "runs/features"
BEAMS = 8


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("photos")
    parser.add_argument("captioner")
    parser.add_argument("output", type=Path)
    parser.add_argument("--first", type=int, default=150, help="Take this many photos.")
    parser.add_argument("--prompt")
    parser.add_argument("--tokens", type=int, default=MAX_NEW_TOKENS)
    parser.add_argument(
        "--dtype", default="float32", help="That of the weights in training, to find the same features."
    )
    parser.add_argument(
        "--rerank", nargs="+", default=[], metavar="REWARD", help="Write the top of eight beams, and each one's choice."
    )
    args = parser.parse_args()
    torch.manual_seed(0)

    photos = [example.photo for example in islice(load_photo_set(args.photos), args.first)]
    device = choose_device(None)
    model, processor = load_captioner(args.captioner, dtype=args.dtype)
    captioner = adapt(model.to(device).requires_grad_(False), processor, args.prompt, FEATURES)
    rewards = {name: load_reward(name, feature_cache=FEATURES) for name in args.rerank}
    captions = defaultdict(list)  # by their source
    batch_size = 2 if rewards else 16  # Each beam holds its own copy of its photo's keys and values.
    with torch.autocast(device.type, torch.bfloat16, enabled=fast_dtype(device) == torch.bfloat16):
        for batch in batched(tqdm(photos, "Captioning"), batch_size):
            if rewards:
                beams = captioner.search(batch, BEAMS, args.tokens).texts
                captions["top-beam"] += beams[::BEAMS]
                for name, reward in rewards.items():
                    choices = reward.rerank(batch, beams, prompt="")
                    captions[f"rerank-{name}"] += [choice["caption"] for choice in choices]
            else:
                texts = captioner.caption(batch, args.tokens)
                captions[args.output.stem] += [without_cut_ending(text) or text for text in texts]
    rows = [
        {"image": photo.name, "source": source, "caption": caption}
        for source, texts in captions.items()
        for photo, caption in zip(photos, texts, strict=True)
    ]
    write_rows(args.output, rows.copy, {})


if __name__ == "__main__":
    main()
