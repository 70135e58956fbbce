"""Photos with their reference captions, if they have any, from every layout that people keep them in."""

import json
from collections import defaultdict
from collections.abc import Iterator
from dataclasses import dataclass
from pathlib import Path
from typing import Any, Protocol

from vqar_reward.data.flickr8k import Flickr8k
from vqar_reward.data.images import Photo
from vqar_reward.data.tables import find_column, is_table, read_rows, require_column
from vqar_reward.errors import InputError, loading

_PHOTO_SUFFIXES = {".bmp", ".gif", ".jpeg", ".jpg", ".png", ".tif", ".tiff", ".webp"}
_CAPTION_COLUMNS = ("caption", "captions", "text")


@dataclass(frozen=True)
class Example:
    photo: Photo
    captions: list[str]


class PhotoSet(Protocol):
    """A list of examples, or something that reads them on demand."""

    def __len__(self) -> int: ...
    def __getitem__(self, index: int, /) -> Example: ...
    def __iter__(self) -> Iterator[Example]: ...


def load_photo_set(
    source: str | Path, split: str = "train", images: str | Path | None = None, config: str | None = None
) -> PhotoSet:
    """Read a Flickr8k folder, a folder of photos, a COCO JSON file, a table or a Hub dataset. No photo is opened.

    `split` applies to Flickr8k and the Hub, `config` to the Hub, and `images` is the folder that the photo names
    in a file are relative to.
    """
    path = Path(source)
    photos: PhotoSet
    if Flickr8k.is_at(path):
        photos = _examples(Flickr8k(path).split(split))
    elif path.suffix.lower() == ".json":
        photos = _examples(_coco(path, Path(images) if images else _coco_photo_folder(path)))
    elif is_table(path) or path.is_file():
        photos = _examples(_table(path, Path(images or path.parent)))
    elif path.is_dir() and not any(path.rglob("*.parquet")):
        photos = _examples(_folder(path))
    else:
        photos = _HubPhotos(str(source), config, split)
    if not len(photos):
        raise InputError(f"{source} holds no photos. Expected files ending in {', '.join(sorted(_PHOTO_SUFFIXES))}.")
    return photos


def _examples(captions: dict[Path, list[str]]) -> list[Example]:
    return [Example(Photo(path), texts) for path, texts in captions.items()]


def _captions(cell: Any, where: str) -> list[str]:
    texts = [] if cell is None else cell if isinstance(cell, list) else [cell]
    if not all(isinstance(text, str) for text in texts):
        raise InputError(f"{where}: a caption must be text or a list of texts, got {cell!r}.")
    return [text for text in texts if text.strip()]


def _folder(root: Path) -> dict[Path, list[str]]:
    for metadata in (root / "metadata.csv", root / "metadata.jsonl"):
        if metadata.is_file():
            return _table(metadata, root)
    return {
        path: _captions_beside(path)
        for path in sorted(root.rglob("*"))
        # Hidden files are thumbnails and macOS resource forks, not photos.
        if path.suffix.lower() in _PHOTO_SUFFIXES and not any(part[0] == "." for part in path.relative_to(root).parts)
    }


def _captions_beside(photo: Path) -> list[str]:
    path = photo.with_suffix(".txt")
    try:
        return _captions(path.read_text(encoding="utf-8-sig").splitlines(), str(path)) if path.is_file() else []
    except UnicodeDecodeError:
        raise InputError(f"{path} is not UTF-8 text. Save it again as UTF-8.") from None


def _table(path: Path, root: Path) -> dict[Path, list[str]]:
    captions: dict[Path, list[str]] = defaultdict(list)
    for number, row in read_rows(path):
        name = row[require_column(path, row, "image", "file_name")]
        if not isinstance(name, str) or not name.strip():
            raise InputError(f"{path}, row {number}: the image cell must hold a path.")
        column = find_column(row, *_CAPTION_COLUMNS)
        captions[root / name.strip()] += _captions(row[column], f"{path}, row {number}") if column else []
    return captions


def _coco_photo_folder(path: Path) -> Path:
    """COCO keeps `annotations/captions_val2017.json` beside `val2017/`."""
    standard = path.absolute().parent.parent / path.stem.rpartition("_")[2]
    return standard if standard.is_dir() else path.parent


def _coco(path: Path, root: Path) -> dict[Path, list[str]]:
    try:
        document = json.loads(path.read_bytes())
        paths = {image["id"]: root / image["file_name"] for image in document["images"]}
        captions: dict[Path, list[str]] = {photo: [] for photo in paths.values()}
        for annotation in document.get("annotations", []):
            captions[paths[annotation["image_id"]]] += _captions(annotation.get("caption"), str(path))
    except FileNotFoundError:
        raise InputError(f"There is no file at {path}. Check the path.") from None
    except (json.JSONDecodeError, UnicodeDecodeError, KeyError, TypeError) as error:
        raise InputError(
            f"{path} is not a COCO annotation file ({type(error).__name__}: {error}). It needs `images` with `id` and "
            "`file_name`, and any `annotations` must refer to them by `image_id`."
        ) from None
    return captions


class _HubPhotos:
    """A `datasets` dataset, left memory-mapped."""

    def __init__(self, name: str, config: str | None, split: str) -> None:
        import datasets

        with loading("dataset", name):
            rows = datasets.load_dataset(name, config, split=split)
        typed = [column for column, feature in rows.features.items() if isinstance(feature, datasets.Image)]
        self._name = name
        self._image = require_column(name, rows.column_names, "image", *typed)
        self._caption = find_column(rows.column_names, *_CAPTION_COLUMNS)
        self._rows = rows.cast_column(self._image, datasets.Image(decode=False))

    def __len__(self) -> int:
        return len(self._rows)

    def __getitem__(self, index: int) -> Example:
        row, where = self._rows[index], f"{self._name}, row {index}"
        # An empty cell becomes an unreadable photo, which is reported like any other.
        return Example(Photo(row[self._image] or b"", where), _captions(row.get(self._caption), where))

    def __iter__(self) -> Iterator[Example]:
        return (self[index] for index in range(len(self)))
