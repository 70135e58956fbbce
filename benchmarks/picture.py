"""Draw the README's picture from the packaged rewards' scores.

    python benchmarks/picture.py docs/scores.jpg

The photo is NASA's portrait of Eileen Collins, which is in the public domain and comes with scikit-image.
"""

import sys

import numpy as np
from matplotlib.figure import Figure

from vqar_reward import load_reward
from vqar_reward.data.images import Photo
from vqar_trainers.runs.demo import PHOTOS

PHOTO = Photo(PHOTOS / "astronaut.png")
CAPTIONS = {
    "A smiling astronaut in an orange suit poses by a flag.": "true",
    "A smiling astronaut in a blue suit poses by a flag.": "wrong colour",
    "Two smiling astronauts in orange suits pose by a flag.": "wrong count",
    "A dog runs along a beach.": "unrelated",
}


def main() -> None:
    figure = Figure(figsize=(7.2, 3.1), layout="constrained")
    picture, bars = figure.subplots(1, 2, width_ratios=[2, 3])
    picture.imshow(PHOTO.open())
    rows = np.arange(len(CAPTIONS))
    for offset, name, colour in ((0, "strict", "#1f6fb2"), (0.24, "fast", "#aab4c0")):
        scores = load_reward(name, dtype="float32").score(PHOTO, list(CAPTIONS))
        print(name, scores.round(2))
        drawn = bars.barh(rows + offset, scores, 0.22, color=colour, label=name)
        bars.bar_label(drawn, fmt="%.2f", padding=3, fontsize=9)
    for row, (caption, verdict) in enumerate(CAPTIONS.items()):
        bars.text(0, row - 0.2, caption, fontsize=10, color="#1c2430" if verdict == "true" else "#a32a1f")
    bars.set(xlim=(0, 1.1), ylim=(len(CAPTIONS) - 0.5, -0.5))
    bars.legend(frameon=False, loc="lower right")
    for axes in (picture, bars):
        axes.set_axis_off()
    figure.savefig(sys.argv[1], dpi=130)


if __name__ == "__main__":
    main()
