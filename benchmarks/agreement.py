"""Agreement with people when neither the photo nor the caption was trained on.

    python benchmarks/agreement.py data/flickr8k

Flickr8k's 37,900 crowd ratings hold only about 1,000 distinct captions, so a test photo meets captions that the head
saw with other photos. Here the captions are divided into folds. Each fold is scored, on the test photos, by new heads
that were trained, stopped and calibrated without it.
"""

import argparse
from dataclasses import replace
from pathlib import Path

import pandas as pd

from vqar_reward import Settings, VQARReward, load_corpus
from vqar_reward.cli.options import print_table
from vqar_reward.data.splits import position
from vqar_reward.evaluation import protocols
from vqar_reward.evaluation.baseline import beside_cosine
from vqar_reward.evaluation.evaluate import load_expert_grades
from vqar_reward.fitting.stages import fit
from vqar_reward.report.document import show
from vqar_reward.text.words import normalise

FOLDS = 5  # New heads are trained for each, on the other four fifths of the captions.


def fold_of(table: pd.DataFrame) -> pd.Series:
    return table.caption.map(lambda caption: int(FOLDS * position(normalise(caption))))


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("flickr8k", type=Path)
    parser.add_argument("--model", help="The reward whose vocabulary and form critic are used.")
    parser.add_argument("--exploits", type=Path, help="As for `vqar-reward train`.")
    parser.add_argument("--pretraining-photos", type=int, default=Settings.pretraining_photos)
    parser.add_argument("--negatives", type=int, default=Settings.negatives)
    parser.add_argument("--feature-cache", default="runs/features")
    args = parser.parse_args()

    base = VQARReward.from_pretrained(args.model, feature_cache=args.feature_cache)
    corpus = load_corpus(args.flickr8k, None, args.flickr8k, (), args.exploits, args.pretraining_photos)
    crowd = corpus.test.copy()
    experts = load_expert_grades(args.flickr8k, corpus.test).copy()
    for fold in range(FOLDS):
        train = corpus.train[fold_of(corpus.train) != fold]
        dev = corpus.dev[fold_of(corpus.dev) != fold]
        reward = fit(base, replace(corpus, train=train, dev=dev), Settings(negatives=args.negatives), new_heads=True)
        for table in (crowd, experts):
            held_out = table[fold_of(table) == fold]
            for scorer, scores in beside_cosine(reward, held_out.image, held_out.caption).items():
                table.loc[held_out.index, scorer] = scores

    for name, table, protocol in (("Crowd", crowd, protocols.on_ratings), ("Experts", experts, protocols.on_grades)):
        figures = protocol({scorer: table[scorer].to_numpy() for scorer in ("reward", "cosine")}, table)
        print(f"\n{name}: {len(table):,} pairs of {table.image.nunique()} photos")
        cells = {}
        for measure, row in figures.items():
            cells[measure] = {column: show(value, digits=4) for column, value in row.items()}
        print_table(cells)


if __name__ == "__main__":
    main()
