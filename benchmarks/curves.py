"""The picture in Results: what the monitor logged in each run.

python benchmarks/curves.py docs/curves.png BLIP-large=runs/blip-grade SmolVLM-256M=runs/smol-grade
"""

import argparse
from pathlib import Path

import pandas as pd
from matplotlib.figure import Figure

PANELS = {
    "eval_grade": "Grade on unseen photos",
    "reweighted/effective_pairs": "Rated captions like its own",
    "heldout/spearman": "Held-out rho",
    "heldout/ece": "Held-out ECE",
}


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("picture", type=Path)
    parser.add_argument("runs", nargs="+", metavar="NAME=FOLDER")
    args = parser.parse_args()
    figure = Figure((5, 4), layout="constrained")
    panels = dict(zip(PANELS, figure.subplots(2, 2, sharex=True).flat, strict=True))
    for run in args.runs:
        name, folder = run.split("=")
        metrics = pd.read_json(Path(folder, "metrics.jsonl"), lines=True).set_index("step")
        for key, axes in panels.items():
            axes.plot(metrics[key].dropna(), marker="o", label=name)
    for key, axes in panels.items():
        axes.set_title(PANELS[key], fontsize="medium")
    for key in ("heldout/spearman", "heldout/ece"):
        panels[key].set(xlabel="Step", ylim=(0, 0.5))
    panels["heldout/ece"].legend(frameon=False)
    figure.savefig(args.picture, dpi=130)


if __name__ == "__main__":
    main()
