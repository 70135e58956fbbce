"""Split COCO val2017's photos into train.jsonl, dev.jsonl and test.jsonl, each with its reference captions.

    python benchmarks/coco_splits.py data/coco runs/coco

A photo's split follows from its name, as everywhere in this project. tune.jsonl has the training photos that
captioners are tuned on, which are among those whose captions taught the grade. report.jsonl has the test photos that
tuned captioners are reported on, none of which the grade was measured on. heldout.jsonl has people's ratings of
generated captions of test photos, for the monitor.
"""

import argparse
from pathlib import Path

import pandas as pd

from vqar_reward.data.photo_sets import load_photo_set
from vqar_reward.data.sources import Source
from vqar_reward.data.splits import SPLITS, split_of
from vqar_reward.data.studies import load_studies
from vqar_reward.data.writing import write_rows

TUNING_PHOTOS = 144  # 128 to train on, and 16 for the monitor
REPORT_PHOTOS = 150
GRADES = Path(__file__).parent / "labels" / "grades"


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("coco", type=Path)
    parser.add_argument("output", type=Path)
    args = parser.parse_args()
    examples = load_photo_set(Source(args.coco / "annotations" / "captions_val2017.json", one_caption_per_file=True))
    present = sorted(
        (example.photo.name, example.captions) for example in examples if Path(example.photo.name).is_file()
    )
    graded = set(pd.read_json(GRADES / "train-descriptions.jsonl", lines=True).image)
    measured = set(pd.read_json(GRADES / "test-descriptions.jsonl", lines=True).image)
    splits = {split: [(name, captions) for name, captions in present if split_of(name) == split] for split in SPLITS}
    graded_training = [(name, captions) for name, captions in splits["train"] if Path(name).name in graded]
    splits["tune"] = graded_training[:TUNING_PHOTOS]
    splits["report"] = [pair for pair in splits["test"] if Path(pair[0]).name not in measured][:REPORT_PHOTOS]
    for split, pairs in splits.items():
        rows = [{"image": name, "caption": [" ".join(text.split()) for text in captions]} for name, captions in pairs]
        write_rows(args.output / f"{split}.jsonl", rows.copy, {})
        print(f"{split}: {len(rows)} photos")

    rated = args.coco.parent / "rated_generated"
    studies = load_studies(rated / "ratings.jsonl", rated.resolve())
    heldout = studies[studies.image.map(split_of) == "test"][["image", "caption", "rating"]].to_dict("records")
    write_rows(args.output / "heldout.jsonl", heldout.copy, {})


if __name__ == "__main__":
    main()
