"""Would the monitor's alarm sound? For committed descriptions by tuned captioners, against the untuned one's.

python benchmarks/alarm.py benchmarks/labels/grades/test-descriptions.jsonl data/coco/val2017 smol-start smol-tally
"""

import argparse
from pathlib import Path

import numpy as np

from vqar_reward import VQARReward, load_grades
from vqar_reward.cli.options import print_table
from vqar_reward.data.pairs import as_pairs
from vqar_reward.scorers.estimates import FACTS
from vqar_reward.scorers.second_siglip import SECOND_SIGLIP, SecondSiglip
from vqar_trainers.monitor.alarm import alarms

FEATURES = "runs/features"
PHOTOS = 64  # as many as a recipe keeps out of training


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("labels", type=Path)
    parser.add_argument("images", type=Path)
    parser.add_argument("sources", nargs="+", help="The first is the start.")
    args = parser.parse_args()
    labels = load_grades(args.labels, args.images).sort_values("image")
    strict = VQARReward.from_pretrained("strict", feature_cache=FEATURES)
    judge = SecondSiglip(SECOND_SIGLIP, strict.device, FEATURES)

    figures = {}
    for source in args.sources:
        rows = labels[labels.source == source][:PHOTOS]
        photos, captions = as_pairs(rows.image, rows.caption)
        estimates = strict.estimates(photos, captions)._asdict()
        figures[source] = {f"eval_{name}": estimates[name].mean() for name in FACTS}
        figures[source]["eval_specificity"] = np.mean(judge.specificity(photos, range(len(photos)), captions))
    print_table(figures)
    start, *tuned = args.sources
    for source in tuned:
        print(f"{source}:", *(alarms(figures[start], figures[source]) or ["No alarm."]))


if __name__ == "__main__":
    main()
