"""People's captions of Flickr8k's dev photos in five languages, all true of their own photo.

    python benchmarks/languages.py data/flickr8k data/flickr8k_labels/languages.jsonl

The file has `image`, `lang` and `caption`, from Multi30k (Elliott et al., 2016) and Flickr8k-CN (Li et al., 2016).
"""

import argparse
from pathlib import Path

import numpy as np
import pandas as pd

from vqar_reward import Photo, Scorer, VQARReward
from vqar_reward.claims.verdicts import SUPPORTED
from vqar_reward.cli.options import print_table
from vqar_reward.data.photo_sets import load_photo_set
from vqar_reward.report.document import show
from vqar_reward.stats.intervals import share_interval
from vqar_reward.text.language import ENGLISH, language_of

RIVALS = 20  # captions of other photos, against each photo's own


def on_topic(scorer: Scorer, photos: list[Photo], captions: list[str]) -> dict[str, np.ndarray]:
    """For each photo: how often its own caption beats another's, and whether the default threshold keeps each."""
    threshold = scorer.calibration.thresholds["f1"]
    own = scorer.score(photos, captions, progress=True)
    others = np.array([scorer.score(photos, np.roll(captions, shift).tolist()) for shift in range(1, RIVALS + 1)])
    return {"wins": (own > others).mean(0), "own kept": own >= threshold, "others kept": (others >= threshold).mean(0)}


def verified(strict: VQARReward, photos: list[Photo], captions: list[str]) -> dict[str, np.ndarray]:
    """The same by each caption's weakest claim, against one other caption."""
    verdicts = strict.verdicts(photos * 2, captions + np.roll(captions, 1).tolist(), progress=True)
    own, other = np.array([min(verdict.score for verdict in claims) for claims in verdicts]).reshape(2, -1)
    return {"wins": own > other, "own marked": own < SUPPORTED, "other marked": other < SUPPORTED}


def cells(by_photo: dict[str, np.ndarray]) -> dict[str, str]:
    return {name: show(share_interval(values)) for name, values in by_photo.items()}


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("flickr8k")
    parser.add_argument("captions", type=Path)
    parser.add_argument("--photos", type=int, help="By default all that have a caption in every language.")
    parser.add_argument("--verified-photos", type=int, default=40)
    args = parser.parse_args()
    examples = {Path(example.photo.name).name: example for example in load_photo_set(args.flickr8k, "dev")}
    rows = pd.read_json(args.captions, lines=True).pivot(index="image", columns="lang", values="caption")
    rows = rows.dropna()[: args.photos]
    rows.insert(0, ENGLISH, [examples[name].captions[0] for name in rows.index])
    photos = [examples[name].photo for name in rows.index]

    fast = VQARReward.from_pretrained(feature_cache="runs/features")
    print(len(photos), "photos. Identified:", {code: (rows[code].map(language_of) == code).mean() for code in rows})
    for name, scorer in (("fast", fast), ("cosine", fast.baseline())):
        print_table({f"{name}, {code}": cells(on_topic(scorer, photos, rows[code].to_list())) for code in rows})

    strict = VQARReward.from_pretrained("strict", feature_cache="runs/features")
    strict.config.verifier_languages = None  # It would refuse what is to be measured.
    few = args.verified_photos
    print_table(
        {f"verifier, {code}": cells(verified(strict, photos[:few], rows[code][:few].to_list())) for code in rows}
    )


if __name__ == "__main__":
    main()
