"""Split COCO val2017's photos into train.jsonl, dev.jsonl and test.jsonl, each with its reference captions.

    python benchmarks/coco_splits.py data/coco runs/coco

A photo's split follows from its name, as everywhere in this project. tune.jsonl has the training photos that
captioners are tuned on. They are among those whose captions taught the grade.
"""

import argparse
from pathlib import Path

import pandas as pd

from vqar_reward.data.photo_sets import load_photo_set
from vqar_reward.data.sources import Source
from vqar_reward.data.splits import SPLITS, split_of
from vqar_reward.data.writing import write_rows

TUNING_PHOTOS = 144  # 128 to train on, and 16 for the monitor
GRADED = Path(__file__).parent / "labels" / "grades" / "train-descriptions.jsonl"


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("coco", type=Path)
    parser.add_argument("output", type=Path)
    args = parser.parse_args()
    examples = load_photo_set(Source(args.coco / "annotations" / "captions_val2017.json", one_caption_per_file=True))
    present = sorted(
        (example.photo.name, example.captions) for example in examples if Path(example.photo.name).is_file()
    )
    graded = set(pd.read_json(GRADED, lines=True).image)
    splits = {split: [(name, captions) for name, captions in present if split_of(name) == split] for split in SPLITS}
    graded_training = [(name, captions) for name, captions in splits["train"] if Path(name).name in graded]
    splits["tune"] = graded_training[:TUNING_PHOTOS]
    for split, pairs in splits.items():
        rows = [{"image": name, "caption": [" ".join(text.split()) for text in captions]} for name, captions in pairs]
        write_rows(args.output / f"{split}.jsonl", rows.copy, {})
        print(f"{split}: {len(rows)} photos")


if __name__ == "__main__":
    main()
