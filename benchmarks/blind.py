"""Captioners side by side by their blind labels and COCO's annotations. No reward takes part.

    python benchmarks/blind.py benchmarks/labels/blip.jsonl data/coco blip-start blip-cosine blip-tally

The last that is named is compared with each of the others, with intervals that are paired by photo.
"""

import argparse
from pathlib import Path

import numpy as np
import pandas as pd

from vqar_reward.cli.options import print_table
from vqar_reward.evaluation.witnesses import Witnesses
from vqar_reward.report.document import show
from vqar_reward.stats.intervals import compare_ratios, ratio


def counts_of(rows: pd.DataFrame, witnesses: Witnesses) -> dict[str, np.ndarray]:
    """Each figure's part and whole for every caption, as `ratio` takes them."""
    labels = [[claim["label"] for claim in claims] for claims in rows.claims]
    if "grade" in rows:
        by_caption = {"any false": ["false" in own for own in labels], "details": rows.details, "grade": rows.grade}
    else:
        by_caption = {kind: [own.count(kind) for own in labels] for kind in ("true", "false", "vague", "repeat")}
    counts = {name: np.column_stack([values, np.ones(len(rows))]) for name, values in by_caption.items()}
    return counts | witnesses.measure(rows.image.tolist(), rows.caption.tolist())


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("labels", type=Path)
    parser.add_argument("coco", type=Path)
    parser.add_argument("sources", nargs="+")
    args = parser.parse_args()
    witnesses = Witnesses.load(*(args.coco / f"annotations/{kind}_val2017.json" for kind in ("instances", "captions")))
    rows = pd.read_json(args.labels, lines=True).sort_values("image")
    rows = rows[rows.source.isin(args.sources)]
    rows = rows[rows.groupby("image").source.transform("nunique") == len(args.sources)]
    counts = {source: counts_of(rows[rows.source == source], witnesses) for source in args.sources}

    table = {source: {name: show(ratio(one)) for name, one in own.items()} for source, own in counts.items()}
    *others, last = args.sources
    for other in others:
        table[f"{last} minus {other}"] = {
            name: show(compare_ratios({last: one, other: counts[other][name]})["difference"])
            for name, one in counts[last].items()
        }
    print(f"{rows.image.nunique()} photos")
    print_table({name: {column: cells[name] for column, cells in table.items()} for name in counts[last]})


if __name__ == "__main__":
    main()
