"""Captioners side by side by their blind labels, with paired intervals against the first that is named.

python benchmarks/blind.py benchmarks/labels/blip.jsonl blip-start blip-tally
"""

import argparse
from pathlib import Path

import pandas as pd

from vqar_reward.cli.options import print_table
from vqar_reward.report.document import show
from vqar_reward.stats.intervals import mean_interval
from vqar_reward.text.words import words


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("labels", type=Path)
    parser.add_argument("sources", nargs="+")
    args = parser.parse_args()
    rows = pd.read_json(args.labels, lines=True)
    for kind in ("true", "false"):
        rows[kind] = [sum(claim["label"] == kind for claim in claims) for claims in rows.claims]
    rows["any false"], rows["words"] = rows.false > 0, rows.caption.map(words).map(len)
    figures = ["any false", "details", "grade", "words"] if "grade" in rows else ["true", "false", "words"]
    by_photo = rows[rows.source.isin(args.sources)].pivot(index="image", columns="source", values=figures)
    by_photo, table = by_photo.dropna().astype(float), {}
    first, *others = args.sources
    for source in args.sources:
        table[source] = {name: show(by_photo[name][source].mean()) for name in figures}
        if source in others:
            changes = {name: (by_photo[name][source] - by_photo[name][first]).to_numpy() for name in figures}
            table[f"{source} less {first}"] = {name: show(mean_interval(one)) for name, one in changes.items()}
    print(f"{len(by_photo)} photos")
    print_table(table)


if __name__ == "__main__":
    main()
