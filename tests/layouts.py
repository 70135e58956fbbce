"""Each way of keeping the same (file name, caption) rows. Each function returns the source to read."""

import json
import shutil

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


def as_saved_dataset(folder, rows):
    columns = {"image": [str(folder / name) for name, _ in rows], "text": [caption for _, caption in rows]}
    saved = datasets.Dataset.from_dict(columns).cast_column("image", datasets.Image())
    saved.with_format("numpy", ["image"]).save_to_disk(folder / "saved")
    return folder / "saved"


def as_coco_results(folder, rows):
    results = [{"image_id": int(name.partition(".")[0]), "caption": caption} for name, caption in rows]
    (folder / "results.json").write_text(json.dumps(results))
    return folder / "results.json"


def _as_json(folder, document):
    (folder / "captions.json").write_text(json.dumps(document))
    return folder / "captions.json"


def as_karpathy(folder, rows):
    splits = ["train", "restval", "train"]
    images = [{"filename": n, "split": s, "sentences": [{"raw": c}]} for (n, c), s in zip(rows, splits, strict=True)]
    return _as_json(folder, {"images": images, "dataset": "toy"})


def as_map(folder, rows):
    return _as_json(folder, {name.removesuffix(".png"): caption for name, caption in rows})


def as_llava(folder, rows):
    question = {"from": "human", "value": "<image>\nWhat is this?"}
    return _as_json(folder, [{"image": n, "conversations": [question, {"from": "gpt", "value": c}]} for n, c in rows])


def as_messages(folder, rows):
    chats = [{"images": [n], "messages": [{"role": "assistant", "content": f"<image> {c}"}]} for n, c in rows]
    (folder / "chats.jsonl").write_text("\n".join(map(json.dumps, chats)))
    return folder / "chats.jsonl"


def _copy(folder, rows, inside):
    (folder / inside).mkdir(parents=True)
    for name, _ in rows:
        shutil.copy(folder / name, folder / inside)
    return folder / inside


def as_kaggle_flickr8k(folder, rows):
    root = _copy(folder, rows, "kaggle/Images").parent
    pd.DataFrame(rows, columns=["image", "caption"]).to_csv(root / "captions.txt", index=False)
    return root


def as_kaggle_flickr30k(folder, rows):
    root = _copy(folder, rows, "kaggle/flickr30k_images").parent
    lines = ["image_name| comment_number| comment", *(f"{name}| 0| {caption}" for name, caption in rows)]
    (root / "results.csv").write_text("\n".join(lines))
    return root / "results.csv"


def as_image_folder_root(folder, rows):
    return as_metadata(_copy(folder, rows, "dataset/train"), rows).parent


def as_caption_files_behind_a_link(folder, rows):
    photos = _copy(folder, rows, "elsewhere")
    for name, caption in rows:
        (photos / name).with_suffix(".caption").write_text(caption + "\n")
    (folder / "links").mkdir()
    (folder / "links" / "photos").symlink_to(photos)
    (photos / "loop").symlink_to(folder / "links")
    return folder / "links"


def as_excel(folder, rows):
    pd.DataFrame(rows, columns=["image", "caption"]).to_excel(folder / "captions.xlsx", index=False, startrow=2)
    return folder / "captions.xlsx"


ALL = [layout for name, layout in list(globals().items()) if name.startswith("as_")]
