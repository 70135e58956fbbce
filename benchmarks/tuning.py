"""Which captioner does a blind labeller prefer? From the committed labels, so it needs no model and no photo.

    python benchmarks/tuning.py data/coco benchmarks/labels/tuning/blip-large.jsonl grade start cosine

The first source is compared with each of the others, photo by photo.
"""

import argparse
from pathlib import Path

import numpy as np
import pandas as pd

from vqar_reward.cli.options import print_table
from vqar_reward.evaluation.annotations import Annotations
from vqar_reward.report.document import show
from vqar_reward.stats.intervals import compare_ratios, ratio, share_interval

LABELS = "grade", "true_facts", "false_facts", "something_false", "filler", "accept"
ANNOTATED = "object_recall", "words"


def preferred(ranks: np.ndarray, rival_ranks: np.ndarray) -> np.ndarray:
    """1 for each photo that is won. Only two identical captions have one rank, and they count half."""
    return (ranks < rival_ranks) + (ranks == rival_ranks) / 2


def counts_of(rows: pd.DataFrame, annotations: Annotations) -> dict[str, np.ndarray]:
    """For each figure, every photo's part and whole."""
    rows = rows.assign(something_false=rows.false_facts > 0)
    counts = {label: np.column_stack([rows[label], np.ones(len(rows))]) for label in LABELS}
    measured = annotations.measure(rows.image.tolist(), rows.caption.tolist())
    return counts | {name: measured[name] for name in ANNOTATED}


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("coco", type=Path)
    parser.add_argument("labels", type=Path)
    parser.add_argument("source")
    parser.add_argument("rivals", nargs="+")
    args = parser.parse_args()
    labels = pd.read_json(args.labels, lines=True).sort_values("image")
    rows = {source: labels[labels.source == source] for source in (args.source, *args.rivals)}
    for source, table in rows.items():
        if table.image.tolist() != labels.image.unique().tolist():
            raise SystemExit(f"{args.labels} does not have one caption by {source} for each photo.")
    folder = args.coco / "annotations"
    annotations = Annotations.load(folder / "instances_val2017.json", folder / "captions_val2017.json")
    counts = {source: counts_of(table, annotations) for source, table in rows.items()}

    figures = {}
    for name in (*LABELS, *ANNOTATED):
        figures[name] = {source: show(ratio(counts[source][name])) for source in rows}
        for rival in args.rivals:
            pair = {source: counts[source][name] for source in (args.source, rival)}
            figures[name][f"minus {rival}"] = show(compare_ratios(pair)["difference"])
    print_table(figures)
    for rival in args.rivals:
        wins = preferred(rows[args.source]["rank"].to_numpy(), rows[rival]["rank"].to_numpy())
        print(f"{args.source} is preferred to {rival} in {show(share_interval(wins))} of {len(wins)} photos.")


if __name__ == "__main__":
    main()
