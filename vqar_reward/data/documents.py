"""The layouts that captions take in a single JSON document, each as rows."""

import json
from collections.abc import Callable, Iterator
from pathlib import Path
from typing import Any, NamedTuple

from vqar_reward.data.cells import places
from vqar_reward.data.folders import is_photo
from vqar_reward.data.tables import Row, open_text
from vqar_reward.errors import InputError
from vqar_reward.text.chat_output import is_conversation

KARPATHY_SPLITS = {"train": ("train", "restval"), "validation": ("val",), "dev": ("val",)}


class Document(NamedTuple):
    rows: list[Row]
    is_karpathy: bool = False


def read_document(
    path: Path,
    encoding: str | None,
    rows_at: str | None,
    has_caption: Callable[[Row], object],
    name_of: Callable[[str], str | None],
) -> Document:
    """COCO's annotations, Karpathy's splits, a list of rows at any depth, or a map from photos' names to captions.

    `name_of` gives the file that a name without its extension stands for.
    """
    document = load_json(path, encoding)
    try:
        if rows_at:
            return Document(_rows_at(document, rows_at, path))
        if isinstance(document, list):
            return Document([{**row} for row in document])
        photo = document["images"][0] if _is_rows(document.get("images")) else {}
        if {"sentences", "filename"} <= photo.keys():
            return Document(_karpathy(document["images"]), is_karpathy=True)
        if {"id", "file_name"} <= photo.keys() and ("annotations" in document or not has_caption(photo)):
            return Document(_coco(document, has_caption))
        is_map = any(is_photo(key) or (isinstance(cell, dict) and has_caption(cell)) for key, cell in document.items())
        if is_map or not any(_lists_of_rows(document)):
            return Document(_mapped(document, name_of))
        return Document(_rows_at(document, None, path))
    except (KeyError, TypeError, AttributeError) as error:
        raise InputError(
            f"{path} has no layout that is known ({type(error).__name__}: {error}). It can be COCO's annotations or "
            "results, Karpathy's splits, a list of rows, or a map from each photo's name to its caption."
        ) from None


def names_by_id(path: Path, encoding: str | None) -> dict[str, str]:
    """From the `images` of a COCO file."""
    try:
        images = load_json(path, encoding)["images"]
        return {str(image["id"]).removesuffix(".0"): str(image["file_name"]) for image in images}
    except (KeyError, TypeError):
        raise InputError(f"{path} lacks `images` with an `id` and a `file_name` each. Check --annotations.") from None


def load_json(path: Path, encoding: str | None) -> Any:
    if not path.is_file():
        raise InputError(f"There is no file at {path}. Check the path.")
    try:
        with open_text(path, encoding) as file:
            return json.load(file)
    except json.JSONDecodeError as error:
        raise InputError(f"{path} is not JSON ({error}). If it has an object on each line, name it .jsonl.") from None


def _coco(document: dict[str, Any], has_caption: Callable[[Row], object]) -> list[Row]:
    names = {image["id"]: image["file_name"] for image in document["images"]}
    annotations = [
        annotation
        for annotation in document.get("annotations", [])
        if "caption" in annotation or has_caption(annotation)
    ]
    uncaptioned = names.keys() - {annotation["image_id"] for annotation in annotations}
    annotations += [{"image_id": image_id, "caption": None} for image_id in names if image_id in uncaptioned]
    return [{"image": names[annotation["image_id"]], **annotation} for annotation in annotations]


def _karpathy(images: list[Row]) -> list[Row]:
    return [
        {
            "image": Path(image.get("filepath", ""), image["filename"]).as_posix(),
            "caption": [sentence["raw"] for sentence in image["sentences"]],
            "split": image["split"],
        }
        for image in images
    ]


def _mapped(captions: dict[str, Any], name_of: Callable[[str], str | None]) -> list[Row]:
    rows: list[Row] = []
    for key, entry in captions.items():
        image = key if is_photo(key) else name_of(key) or key
        cells = entry if _is_rows(entry) else [entry]
        for cell in cells:
            columns = cell if isinstance(cell, dict) else {"caption": cell}
            rows.append({"image": image, **columns})
    return rows


def _rows_at(document: Any, place: str | None, path: Path) -> list[Row]:
    """The list at `place`, or with none the only list of rows."""
    lists = list(_lists_of_rows(document))
    if place is None and len(lists) > 1:
        raise InputError(f"{path} has several lists of rows, such as {lists[:10]}. Name one with --rows.")
    rows: list[Row] = []
    for holder, key in places(document, place or lists[0]):
        part = holder[key]
        rows += part if isinstance(part, list) else [part]
    if not _is_rows(rows):
        raise InputError(f"{path} has no list of rows at '{place}'; it has them at {lists[:10]}. Check --rows.")
    return rows


def _lists_of_rows(value: Any, place: str = "") -> Iterator[str]:
    if not isinstance(value, dict):
        return
    for name, cell in value.items():
        if _is_rows(cell):
            yield place + name
        yield from _lists_of_rows(cell, f"{place}{name}.")


def _is_rows(cell: Any) -> bool:
    is_objects = isinstance(cell, list) and all(isinstance(row, dict) for row in cell)
    return bool(cell) and is_objects and not is_conversation(cell)
