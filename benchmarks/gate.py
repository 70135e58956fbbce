"""Whether the gate keeps its promise in simulation, and how much it publishes on people's ratings.

python benchmarks/gate.py data
"""

import argparse
from collections.abc import Callable
from pathlib import Path

import numpy as np
import pandas as pd
from scipy.special import expit
from scipy.stats import norm

from vqar_reward import VQARReward
from vqar_reward.cli.options import print_table
from vqar_reward.data.ratings import load_split, one_caption_per_photo, photo_keys
from vqar_reward.data.splits import split_of
from vqar_reward.data.studies import load_studies
from vqar_reward.evaluation.heldout import without_photos
from vqar_reward.stats.risk_control import lowest_safe_threshold

CONFIDENCE = 0.95
SIMULATED_LIMIT = 0.05
TRIALS = 1000
CAPTIONS = 8  # of each simulated photo
LIMITS = 0.05, 0.1, 0.2, 0.3

# The chance that a caption is bad, by its score, which is standard normal.
WORLDS: dict[str, Callable[[np.ndarray], np.ndarray]] = {
    "sharp reward": lambda scores: expit(-4 * scores - 3),
    "weak reward": lambda scores: expit(-scores - 2.5),
    "fooled at the top": lambda scores: np.where(scores > 2, 0.5, expit(-4 * scores - 3)),
    "useless reward": lambda scores: np.full_like(scores, 1.02 * SIMULATED_LIMIT),
}


def simulate(chance_of_bad: Callable[[np.ndarray], np.ndarray], photos: int) -> dict[str, str]:
    """A photo's captions score alike, and share the luck that makes them bad."""
    grid = np.linspace(-5, 5, 10_001)
    published = norm.pdf(grid)[::-1].cumsum()[::-1]
    bad_shares = (norm.pdf(grid) * chance_of_bad(grid))[::-1].cumsum()[::-1] / published
    rng = np.random.default_rng(0)
    thresholds: dict[str, list] = {"gate": [], "naive": []}
    for _ in range(TRIALS):
        scores = 0.8 * rng.normal(size=(photos, 1)) + 0.6 * rng.normal(size=(photos, CAPTIONS))
        bad = rng.random((photos, 1)) < chance_of_bad(scores)
        thresholds["gate"].append(lowest_safe_threshold(scores[:, 0], bad[:, 0], SIMULATED_LIMIT, CONFIDENCE))
        thresholds["naive"].append(lowest_safe_threshold(scores.ravel(), bad.ravel(), SIMULATED_LIMIT, CONFIDENCE))
    found = {name: np.array(values, float) for name, values in thresholds.items()}  # None becomes NaN.
    broken = {name: np.mean(np.interp(values, grid, bad_shares) > SIMULATED_LIMIT) for name, values in found.items()}
    return {
        "broken": f"{broken['gate']:.1%}",
        "broken if all captions count": f"{broken['naive']:.1%}",
        "published": f"{np.nan_to_num(norm.sf(found['gate'])).mean():.0%}",
        "most that could be": f"{published[bad_shares <= SIMULATED_LIMIT].max(initial=0) / published[0]:.0%}",
    }


def published_by_limit(rated: pd.DataFrame) -> dict[str, str]:
    """`rated` has one caption for each photo, with its `logit`."""
    logits = rated.logit.to_numpy()
    bad = rated.rating.to_numpy() <= 0.5
    cells = {"photos": str(len(rated)), "bad with no gate": f"{bad.mean():.0%}"}
    for limit in LIMITS:
        threshold = lowest_safe_threshold(logits, bad, limit, CONFIDENCE)
        passes = logits >= (np.inf if threshold is None else threshold)
        cells[f"{limit:.0%}"] = f"{passes.mean():.0%} ({bad[passes].mean():.0%} bad)" if passes.any() else "no gate"
    return cells


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("data", type=Path, nargs="?", help="With flickr8k/ and rated_generated/. Or only simulate.")
    parser.add_argument("--feature-cache", default="runs/features")
    args = parser.parse_args()

    print_table({f"{name}, {size}": simulate(WORLDS[name], size) for name in WORLDS for size in (300, 1000)})
    if not args.data:
        return

    fast = VQARReward.from_pretrained(feature_cache=args.feature_cache)
    strict = VQARReward.from_pretrained("strict", feature_cache=args.feature_cache).share_backbone(fast)
    seen = {*fast.config.trained_photos, *strict.config.trained_photos}
    crowd, _ = without_photos(load_split(args.data / "flickr8k", "test"), seen)
    generated = load_studies(args.data / "rated_generated" / "ratings.jsonl", args.data / "rated_generated")
    generated, _ = without_photos(generated[generated.image.map(split_of) == "test"], seen)
    generated = one_caption_per_photo(generated)

    on_crowd = {}
    on_generated = {}
    for name, scorer in {"cosine": fast.baseline(), "fast": fast, "strict": strict}.items():
        scored = crowd.assign(logit=scorer.logits(crowd.image, crowd.caption, progress=True))
        on_crowd[name] = published_by_limit(scored.loc[scored.logit.groupby(photo_keys(scored)).idxmax()])
        scored = generated.assign(logit=scorer.logits(generated.image, generated.caption, progress=True))
        on_generated[name] = published_by_limit(scored)
    print("\nFlickr8k's crowd: the share published of each photo's highest-scoring caption, by limit")
    print_table(on_crowd)
    print("\nGenerated captions: the share published of one caption for each photo, by limit")
    print_table(on_generated)


if __name__ == "__main__":
    main()
