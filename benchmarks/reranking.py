"""Reranking on Flickr8k's dev photos: a captioner's first candidate, and the one that each scorer chooses.

python benchmarks/reranking.py data/flickr8k runs/small-blip
"""

import numpy as np
from judging import FEATURES, captioning, examples_of, parser_for, print_comparison
from tqdm.auto import tqdm
from transformers import set_seed

from vqar_reward import load_reward
from vqar_reward.runtime import batched


def main() -> None:
    parser = parser_for(__doc__)
    parser.add_argument("captioner")
    parser.add_argument("--candidates", type=int, default=8)
    parser.add_argument("--temperature", type=float, default=0, help="Draw samples at this temperature, not beams.")
    parser.add_argument("--scorers", nargs="+", default=["cosine", "fast", "strict"])
    args = parser.parse_args()
    examples, count, texts = examples_of(args), args.candidates, []
    photos = [example.photo for example in examples]

    set_seed(0)
    with captioning(args.captioner) as captioner:
        for batch in batched(tqdm(photos, "Captioning"), 16):
            if args.temperature:
                texts += captioner.sample(batch, count, temperature=args.temperature).texts
            else:
                texts += captioner.search(batch, count).texts
    chosen = {"first": texts[::count]}
    for name in args.scorers:
        choices = load_reward(name, feature_cache=FEATURES).rerank(photos, texts)
        chosen[name] = [choice["caption"] for choice in choices]
    print(f"{np.mean([len(set(own)) for own in batched(texts, count)]):.1f} of {count} candidates differ")
    print_comparison(chosen, examples, ["first", "cosine"])


if __name__ == "__main__":
    main()
