"""Rows of photos and captions, streamed from every layout that people keep them in."""

import json
import re
from collections.abc import Iterable, Iterator
from dataclasses import dataclass
from pathlib import Path
from typing import Any, NamedTuple

from vqar_reward.data.flickr8k import Flickr8k
from vqar_reward.data.tables import Row, find_column, is_table, read_rows, require_column
from vqar_reward.errors import InputError, loading

PHOTO_SUFFIXES = {".bmp", ".gif", ".jpeg", ".jpg", ".png", ".tif", ".tiff", ".webp"}
_IMAGE_COLUMNS = ("image", "file_name")
_CAPTION_COLUMNS = ("caption", "captions", "text")


class Record(NamedTuple):
    """`image` and `caption` are unchecked, so that one bad row need not end a job."""

    source: str | Path
    row: int
    cells: Row
    image: Any  # a Path, a URL, or a `datasets` image cell
    caption: Any  # None where the photo has none

    @property
    def where(self) -> str:
        """For messages."""
        return f"{self.source}, row {self.row}"


@dataclass(frozen=True)
class Source:
    """A table, a COCO file, a folder of photos, a Flickr8k folder or a Hub dataset. It can be read many times.

    There is a record for each caption, and one for each photo that has none. No photo is opened.
    """

    name: str | Path
    images: str | Path | None = None  # the folder that photo names in a file are relative to
    split: str = "train"  # of Flickr8k or a Hub dataset
    config: str | None = None  # of a Hub dataset
    image_column: str | None = None
    caption_column: str | None = None

    def __iter__(self) -> Iterator[Record]:
        path = Path(self.name)
        if self.is_dataset:
            return self.records(self.name, enumerate(self.dataset()), path)
        if Flickr8k.is_at(path):
            flickr8k = Flickr8k(path)
            rows = ({"image": photo.name, "caption": texts} for photo, texts in flickr8k.split(self.split).items())
            return self.records(path, enumerate(rows, 1), flickr8k.photos)
        if path.suffix.lower() == ".json":
            root = Path(self.images) if self.images else _coco_photo_folder(path)
            return self.records(path, enumerate(_coco(path, root), 1), root)
        if not path.is_dir():
            return self.records(path, read_rows(path), Path(self.images or path.parent))
        for metadata in (path / f"metadata.{kind}" for kind in ("csv", "jsonl", "parquet")):
            if metadata.is_file():
                return self.records(metadata, read_rows(metadata), path)
        return self.records(path, enumerate(_folder(path), 1), path)

    @property
    def is_dataset(self) -> bool:
        """On the Hub, or a local copy of such a repository."""
        path = Path(self.name)
        if path.is_dir():
            return not Flickr8k.is_at(path) and not any(path.glob("metadata.*")) and any(path.rglob("*.parquet"))
        return not (path.is_file() or is_table(path) or path.suffix.lower() == ".json")

    def dataset(self) -> Any:
        """Memory-mapped, with its photos undecoded."""
        import datasets

        with loading("dataset", self.name):
            rows = datasets.load_dataset(str(self.name), self.config, split=self.split)
        for column in [name for name, kind in rows.features.items() if isinstance(kind, datasets.Image)]:
            rows = rows.cast_column(column, datasets.Image(decode=False))
        return rows

    def records(self, name: str | Path, rows: Iterable[tuple[int, Row]], root: Path) -> Iterator[Record]:
        """Relative paths in `rows` start at `root`."""
        image_column = caption_column = None
        for number, row in rows:
            # The columns are those of the first row. A later line of JSON may lack one, which is that row's fault.
            image_column = image_column or self._image_column(name, row)
            caption_column = caption_column or self._caption_column(name, row)
            image, cell = _located(row.get(image_column), root), row.get(caption_column or "")
            for caption in (cell or [None]) if isinstance(cell, list) else [cell]:
                cells = row | {caption_column: caption} if caption_column else row
                yield Record(name, number, cells, image, caption)

    def _image_column(self, name: str | Path, row: Row) -> str:
        embedded = [column for column, cell in row.items() if isinstance(cell, dict) and set(cell) == {"bytes", "path"}]
        return require_column(name, row, *([self.image_column] if self.image_column else [*_IMAGE_COLUMNS, *embedded]))

    def _caption_column(self, name: str | Path, row: Row) -> str | None:
        if self.caption_column:
            return require_column(name, row, self.caption_column)
        return find_column(row, *_CAPTION_COLUMNS)


def _located(cell: Any, root: Path) -> Any:
    if not isinstance(cell, str) or cell.startswith(("http://", "https://")):
        return cell
    return root / cell.strip() if cell.strip() else None


def _photos_in(root: Path) -> list[Path]:
    """Relative paths. Hidden files are thumbnails and macOS resource forks, not photos."""
    found = (path.relative_to(root) for path in root.rglob("*") if path.suffix.lower() in PHOTO_SUFFIXES)
    return sorted(path for path in found if not any(part[0] == "." for part in path.parts))


def _folder(root: Path) -> Iterator[Row]:
    for photo in _photos_in(root):
        path = (root / photo).with_suffix(".txt")
        try:
            lines = path.read_text(encoding="utf-8-sig").splitlines() if path.is_file() else []
        except UnicodeDecodeError:
            raise InputError(f"{path} is not UTF-8 text. Save it again as UTF-8.") from None
        yield {"image": photo.as_posix(), "caption": [line for line in lines if line.strip()]}


def _coco_photo_folder(path: Path) -> Path:
    """COCO keeps `annotations/captions_val2017.json` beside `val2017/`."""
    standard = path.absolute().parent.parent / path.stem.rpartition("_")[2]
    return standard if standard.is_dir() else path.parent


def _coco(path: Path, root: Path) -> list[Row]:
    try:
        document = json.loads(path.read_bytes())
        if isinstance(document, list):
            return _coco_results(document, root)
        names = {image["id"]: image["file_name"] for image in document["images"]}
        notes = [note for note in document.get("annotations", []) if "caption" in note]
        bare = names.keys() - {note["image_id"] for note in notes}
        notes += [{"image_id": key, "caption": None} for key in names if key in bare]
        return [{"image": names[note["image_id"]], **note} for note in notes]
    except FileNotFoundError:
        raise InputError(f"There is no file at {path}. Check the path.") from None
    except (json.JSONDecodeError, UnicodeDecodeError, KeyError, TypeError) as error:
        raise InputError(
            f"{path} is not a COCO file ({type(error).__name__}: {error}). It needs `images` with `id` and "
            "`file_name` and `annotations` with `image_id`, or a list of results with `image_id` and `caption`."
        ) from None


def _coco_results(results: list[Row], root: Path) -> list[Row]:
    """Results name no files, and COCO's file names end in the photo's id."""
    names = {int(found[0]): p.as_posix() for p in _photos_in(root) if (found := re.search(r"\d+$", p.stem))}

    def name(key: int | str) -> str:
        return names.get(int(key), f"{int(key):012d}.jpg") if str(key).isdecimal() else str(key)

    return [row if "image" in row else {"image": name(row["image_id"]), **row} for row in results]
