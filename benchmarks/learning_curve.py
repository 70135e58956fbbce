"""How agreement and calibration grow with the number of rated pairs.

    python benchmarks/learning_curve.py data/flickr8k

The packaged heads have seen these ratings, so each trial trains one new head, with no hard negatives, on a random draw
from the train and dev splits. Cosine is calibrated on the same draw's dev pairs. Both meet the whole test split.
"""

import argparse
from itertools import product
from pathlib import Path

import pandas as pd

from vqar_reward import InputError, Settings, VQARReward, load_corpus
from vqar_reward.evaluation.baseline import beside_cosine
from vqar_reward.fitting.corpus import Corpus
from vqar_reward.fitting.stages import fit
from vqar_reward.stats.metrics import agreement

SIZES = (100, 300, 1000, 3000)  # rated pairs
SEEDS = 3  # draws of each size, whose range is printed


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("flickr8k", type=Path)
    parser.add_argument("--feature-cache", default="runs/features")
    args = parser.parse_args()

    base = VQARReward.from_pretrained(feature_cache=args.feature_cache)
    whole = load_corpus(args.flickr8k)
    rated = pd.concat([whole.train, whole.dev])
    test = whole.test
    rows = []
    for size, seed in product(SIZES, range(SEEDS)):
        drawn = rated.sample(size, random_state=seed)
        corpus = Corpus(drawn[drawn.split == "train"], drawn[drawn.split == "dev"], test)
        try:
            reward = fit(base, corpus, Settings(members=1, negatives=0, seed=seed), new_heads=True)
        except InputError as error:
            print(f"{size} pairs, seed {seed}: {error}")
            continue
        for scorer, scores in beside_cosine(reward, test.image, test.caption).items():
            rows.append({"scorer": scorer, "pairs": size, **agreement(scores, test.rating.to_numpy())})
    trials = pd.DataFrame(rows).groupby(["scorer", "pairs"])[["spearman", "brier", "ece"]]
    print(trials.agg(["mean", "min", "max", "count"]).round(4).to_string())


if __name__ == "__main__":
    main()
