"""The layouts that captions take in a single JSON document, each as rows."""

import json
import re
from functools import cache
from pathlib import Path
from typing import Any

from vqar_reward.data.folders import photo_finder
from vqar_reward.data.images import PHOTO_SUFFIXES
from vqar_reward.data.tables import IMAGE_COLUMNS, Row, find_column, open_text
from vqar_reward.errors import InputError

_KARPATHY_SPLITS = {"train": ("train", "restval"), "validation": ("val",), "dev": ("val",)}


def read_document(path: Path, root: Path, split: str | None, encoding: str | None) -> list[Row]:
    """COCO's annotations or results, Karpathy's splits, a list of rows, or a map from photos' names to captions."""
    if not path.is_file():
        raise InputError(f"There is no file at {path}. Check the path.")
    try:
        with open_text(path, encoding) as file:
            document = json.load(file)
        if isinstance(document, list):
            return _listed(document, root)
        if "images" not in document:
            return _mapped(document, root)
        is_karpathy = any("sentences" in image for image in document["images"][:1])
        return _karpathy(document["images"], split, path) if is_karpathy else _coco(document)
    except json.JSONDecodeError as error:
        raise InputError(f"{path} is not JSON ({error}). If it has an object on each line, name it .jsonl.") from None
    except (KeyError, TypeError, AttributeError) as error:
        raise InputError(
            f"{path} has no layout that is known ({type(error).__name__}: {error}). It can be COCO's annotations or "
            "results, Karpathy's splits, a list of rows, or a map from each photo's name to its caption."
        ) from None


def _coco(document: dict[str, Any]) -> list[Row]:
    names = {image["id"]: image["file_name"] for image in document["images"]}
    notes = [note for note in document.get("annotations", []) if "caption" in note]
    bare = names.keys() - {note["image_id"] for note in notes}
    notes += [{"image_id": key, "caption": None} for key in names if key in bare]
    return [{"image": names[note["image_id"]], **note} for note in notes]


def _karpathy(images: list[Row], split: str | None, path: Path) -> list[Row]:
    rows = [
        {
            "image": Path(image.get("filepath", ""), image["filename"]).as_posix(),
            "caption": [sentence["raw"] for sentence in image["sentences"]],
            "split": image["split"],
        }
        for image in images
        if split is None or image["split"] in _KARPATHY_SPLITS.get(split, (split,))
    ]
    if not rows:
        raise InputError(f"{path} has the splits {sorted({image['split'] for image in images})}, not '{split}'.")
    return rows


def _listed(rows: list[Row], root: Path) -> list[Row]:
    """COCO's results name no files, and its file names end in the photo's id."""
    by_id = cache(lambda: photo_finder(root, lambda p: (found := re.search(r"\d+$", p.stem)) and int(found[0])))

    def name(key: int | str) -> str:
        return (by_id()(int(key)) or f"{int(key):012d}.jpg") if str(key).isdecimal() else str(key)

    def is_result(row: Row) -> bool:
        return "image_id" in row and not find_column(row, *IMAGE_COLUMNS)

    return [{"image": name(row["image_id"]), **row} if is_result(row) else {**row} for row in rows]


def _mapped(captions: dict[str, Any], root: Path) -> list[Row]:
    """A name may leave out its file's extension."""
    by_stem = cache(lambda: photo_finder(root, lambda photo: photo.stem))
    return [
        {"image": name if Path(name).suffix.lower() in PHOTO_SUFFIXES else by_stem()(name) or name}
        | (cell if isinstance(cell, dict) else {"caption": cell})
        for name, cell in captions.items()
    ]
