"""How far rounding moves a score: each dtype against float32, and a pair alone against the same pair in a batch.

python benchmarks/precision.py data/flickr8k
"""

import argparse
from itertools import islice

import numpy as np

from vqar_reward import VQARReward
from vqar_reward.cli.options import print_table
from vqar_trainers import load_photo_set


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("flickr8k")
    examples = list(islice(load_photo_set(parser.parse_args().flickr8k, "dev"), 12))
    photos = [example.photo for example in examples for _ in example.captions]
    captions = [caption for example in examples for caption in example.captions]

    together = {}
    gaps = {}
    for dtype in ("float32", "bfloat16", "float16"):
        together[dtype] = VQARReward.from_pretrained(dtype=dtype).score(photos, captions)
        fresh = VQARReward.from_pretrained(dtype=dtype)  # The first one would answer from its cache.
        alone = np.concatenate([fresh.score(*pair) for pair in zip(photos, captions, strict=True)])
        rivals = {"against float32": together["float32"], "alone against batched": alone}
        gaps[dtype] = {name: f"{np.abs(together[dtype] - scores).max():.1e}" for name, scores in rivals.items()}
    print(f"The largest difference in score over {len(captions)} pairs:")
    print_table(gaps)


if __name__ == "__main__":
    main()
