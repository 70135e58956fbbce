"""Does the grade order a photo's captions as the labeller did? On the test photos of labels/grades, beside cosine.

python benchmarks/grade.py data/coco/val2017
"""

import argparse
from pathlib import Path

import numpy as np
import pandas as pd

from vqar_reward import Scorer, VQARReward, load_grades
from vqar_reward.cli.options import print_table
from vqar_reward.data.ratings import photo_keys
from vqar_reward.evaluation import ordering
from vqar_reward.report.document import show
from vqar_reward.scorers.estimates import FACTS
from vqar_reward.stats.intervals import compare_all, mean_of

LABELS = Path(__file__).parent / "labels" / "grades"


def order(scorers: dict[str, Scorer], pairs: pd.DataFrame) -> dict:
    return _cells(*ordering.agreement_on_order(scorers, pairs))


def best(scorers: dict[str, Scorer], rows: pd.DataFrame, label: str) -> dict:
    """The label of the caption that each scorer chooses for a photo."""
    rows = rows.reset_index(drop=True)
    chosen = {}
    for name, scorer in scorers.items():
        grades = pd.Series(scorer.grades(rows.image, rows.caption))
        best_rows = grades.groupby(rows.image).idxmax()
        chosen[name] = rows[label][best_rows].to_numpy()
    photos = np.arange(rows.image.nunique())
    return _cells(*compare_all(mean_of, chosen, photos, photos)) | {"chance": show(rows[label].mean())}


def estimates(scorer: Scorer, rows: pd.DataFrame) -> dict:
    estimated = scorer.estimates(rows.image, rows.caption)._asdict()
    cells = {}
    for name in ("grade", *FACTS):
        correlation = np.corrcoef(estimated[name], rows[name])[0, 1]
        cells[name] = f"r {correlation:.2f}, mean {estimated[name].mean():.2f} for {rows[name].mean():.2f}"
    return cells


def _cells(figures: dict, differences: dict) -> dict:
    leads = {f"{name} minus cosine": show(rivals["cosine"]) for name, rivals in differences.items()}
    return {name: show(figure.value) for name, figure in figures.items()} | leads


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("images", type=Path)
    parser.add_argument("--strict", default="strict")
    parser.add_argument("--fast", default="fast")
    args = parser.parse_args()
    strict = VQARReward.from_pretrained(args.strict, feature_cache="runs/features")
    fast = VQARReward.from_pretrained(args.fast, feature_cache="runs/features")
    scorers = {"strict": strict, "fast": fast.share_backbone(strict), "cosine": fast.baseline()}

    one_liners = load_grades(LABELS / "test-one-liners.jsonl", args.images)
    mixed = load_grades(LABELS / "test-descriptions.jsonl", args.images)
    for labels in (one_liners, mixed):
        if photo_keys(labels).isin([*strict.config.trained_photos, *fast.config.trained_photos]).any():
            raise SystemExit("A reward has trained on these test photos.")
    descriptions = mixed[mixed.added.isna() & (mixed.source != "one-liner")]
    untuned = descriptions[descriptions.source.isin(["sample", "smol-start"])]
    kinds = {"one-liners": one_liners, "descriptions": descriptions, "untuned descriptions": untuned}

    pairs = {kind: ordering.from_ranks(rows) for kind, rows in kinds.items()}
    everything = ordering.from_ranks(mixed)
    short = mixed.caption[mixed.source == "one-liner"]
    pairs["a one-liner and a description"] = everything[everything.caption.isin(short) != everything.rival.isin(short)]
    print_table({f"order of {kind}": order(scorers, rows) for kind, rows in pairs.items()})

    table = {}
    for kind, rows in kinds.items():
        for label in ("grade", "true_facts", "false_facts"):
            table[f"best of {kind}: {label}"] = best(scorers, rows, label)
    print_table(table)

    table = {}
    for kind, rows in mixed.groupby("added"):
        additions = ordering.from_additions(rows)
        raised = {name: (ordering.leads(scorer, additions) > 0).mean() for name, scorer in scorers.items()}
        table[f"{kind} raises it"] = raised
    print_table(table)

    table = {}
    for name in ("strict", "fast"):
        for kind in ("one-liners", "descriptions"):
            table[f"{name} on {kind}"] = estimates(scorers[name], kinds[kind])
    print_table(table)
    print(descriptions.groupby("source")[["grade", *FACTS]].mean().round(2))


if __name__ == "__main__":
    main()
