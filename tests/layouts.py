"""Each way of keeping the same (file name, caption) rows. Each function returns the source to read."""

import json

import datasets
import pandas as pd


def as_folder(folder, rows):
    for name, caption in rows:
        (folder / name).with_suffix(".txt").write_text(caption)
    (folder / "._1.png").write_bytes(b"a resource fork")
    return folder


def as_metadata(folder, rows):
    pd.DataFrame(rows, columns=["file_name", "text"]).to_csv(folder / "metadata.csv", index=False)
    return folder


def as_coco(folder, rows):
    images = [{"id": at, "file_name": name} for at, (name, _) in enumerate(rows)]
    annotations = [{"image_id": at, "caption": caption} for at, (_, caption) in enumerate(rows)]
    (folder / "captions.json").write_text(json.dumps({"images": images, "annotations": annotations}))
    return folder / "captions.json"


def as_hub_dataset(folder, rows):
    columns = {"jpg": [{"bytes": (folder / name).read_bytes()} for name, _ in rows], "caption": [c for _, c in rows]}
    datasets.Dataset.from_dict(columns).cast_column("jpg", datasets.Image()).to_parquet(folder / "hub/train.parquet")
    return folder / "hub"


def as_coco_results(folder, rows):
    results = [{"image_id": int(name.partition(".")[0]), "caption": caption} for name, caption in rows]
    (folder / "results.json").write_text(json.dumps(results))
    return folder / "results.json"


ALL = [as_folder, as_metadata, as_coco, as_coco_results, as_hub_dataset]
