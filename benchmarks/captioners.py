"""A captioner's greedy captions of some photos, or its reranked ones, for `check`, `compare` and blind labelling.

    python benchmarks/captioners.py runs/coco/test.jsonl runs/blip-grade runs/captions/blip-grade.jsonl

Unlike `check --captioner`, it keeps each photo's features, so a second captioner with the same encoder costs little.
"""

import argparse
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


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("photos")
    parser.add_argument("captioner")
    parser.add_argument("output", type=Path)
    parser.add_argument("--skip", type=int, default=0, help="Leave out this many photos at the start.")
    parser.add_argument("--first", type=int, default=100, help="Of the rest, take this many.")
    parser.add_argument("--prompt")
    parser.add_argument("--tokens", type=int, default=MAX_NEW_TOKENS)
    parser.add_argument(
        "--dtype", default="float32", help="That of the weights in training, to find the same features."
    )
    parser.add_argument("--rerank", metavar="REWARD", help="Let this reward choose among eight beams.")
    parser.add_argument("--by-sentence", action="store_true", help="With --rerank: among four next sentences.")
    args = parser.parse_args()
    torch.manual_seed(0)

    photos = [example.photo for example in islice(load_photo_set(args.photos), args.skip, args.skip + args.first)]
    device = choose_device(None)
    model, processor = load_captioner(args.captioner, dtype=args.dtype)
    captioner = adapt(model.to(device).requires_grad_(False), processor, args.prompt, FEATURES)
    reward = load_reward(args.rerank, feature_cache=FEATURES) if args.rerank else None
    captions = []
    with torch.autocast(device.type, torch.bfloat16, enabled=fast_dtype(device) == torch.bfloat16):
        for batch in batched(tqdm(photos, "Captioning"), 16):
            if reward and args.by_sentence:
                options = {"prompt": args.prompt, "max_new_tokens": args.tokens, "by_sentence": True}
                choices = reward.best_captions(model, processor, batch, 4, **options)
                captions += [choice["caption"] for choice in choices]
            elif reward:
                beams = captioner.search(batch, 8, args.tokens).texts
                captions += [choice["caption"] for choice in reward.rerank(batch, beams, prompt="")]
            else:
                captions += [without_cut_ending(text) or text for text in captioner.caption(batch, args.tokens)]
    rows = [
        {"image": photo.name, "source": args.output.stem, "caption": caption}
        for photo, caption in zip(photos, captions, strict=True)
    ]
    write_rows(args.output, rows.copy, {})


if __name__ == "__main__":
    main()
