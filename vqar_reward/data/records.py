"""From a table's rows to records, each with one photo and one caption."""

import hashlib
import os
from collections.abc import Callable, Iterable, Iterator
from dataclasses import dataclass
from pathlib import Path
from typing import Any, NamedTuple

from vqar_reward.data.cells import as_text, cell_at, has_cell, paths_in, unpacked
from vqar_reward.data.locating import PhotoFinder
from vqar_reward.data.tables import CAPTION_COLUMNS, IMAGE_COLUMNS, PHOTO_BYTES, Row, find_column
from vqar_reward.errors import InputError
from vqar_reward.text.chat_output import is_conversation, replies
from vqar_reward.text.stored_captions import read_caption


class Record(NamedTuple):
    """`image` and `caption` are unchecked, so that one bad row need not end a job."""

    source: str | Path
    row: int
    cells: Row
    image: Any  # a Path, a URL, a shard's Member, a `datasets` image cell, or the InputError that hides it
    caption: Any  # None where the photo has none
    fault: str | None = None  # why it cannot be scored, where the reader knows more than those two show
    written: str | None = None  # the caption for outputs, which keeps its markup and its trigger word
    trigger_word: str | None = None  # that `caption` is without

    def judged(self, trigger_word: str | None) -> "Record":
        """With the caption that a reward is shown, in place of the file's text."""
        if not isinstance(self.caption, str):
            return self
        caption = read_caption(self.caption, trigger_word)
        return self._replace(caption=caption.judged, written=caption.written, trigger_word=caption.trigger_word)

    @property
    def where(self) -> str:
        """For messages."""
        return f"{self.source}, row {self.row}"

    @property
    def why_no_file(self) -> str:
        """For the commands that need `image` to be a path."""
        if isinstance(self.image, str):
            return f"{self.image} is a URL. Download the photos, and pass --images with their folder."
        if isinstance(self.image, list):
            return f"The row has {len(self.image)} images, and a caption describes one. Keep one a row."
        if self.image is None:
            return self.fault or "The image cell is empty. Name a photo."
        return self.fault or "The image cell must hold a path. Save the photos as files, or pass a dataset's folder."

    @property
    def photo_id(self) -> int:
        """Equal for rows that name the same file or URL, or that embed the same bytes."""
        image = os.path.abspath(self.image) if isinstance(self.image, Path) else self.image  # noqa: PTH100
        content = image.get("bytes") if isinstance(image, dict) else None
        return int.from_bytes(hashlib.sha256(content or repr(image).encode()).digest()[:8])


class Columns(NamedTuple):
    """Where a row has its photo and its caption. None stands for the usual names."""

    image: str | None
    caption: str | None

    def settled(self, name: str | Path, rows: Iterable[Row]) -> "Columns":
        """Those of the first row that has both. Rows of JSON may lack either, which is then that row's fault."""
        image = caption = None
        paths: list[str] = []
        for row in rows:
            columns = Columns(self._image_in(row), self.caption_in(row))
            if columns.image and columns.caption:
                return columns
            image = image or columns.image
            caption = caption or columns.caption
            paths = paths or paths_in(row)
        if paths and not image:
            raise InputError(
                f"{name} has no '{self.image or IMAGE_COLUMNS[0]}' column; its columns are {paths}. Name it with "
                "--image-column, or if the table has no header, name its columns as in --header caption,image."
            )
        if paths and self.caption and not caption:
            raise InputError(f"{name} has no '{self.caption}' column; its columns are {paths}. Check --caption-column.")
        return Columns(image, caption)

    def caption_in(self, row: Row) -> str | None:
        return _column(row, self.caption) if self.caption else find_column(row, *CAPTION_COLUMNS)

    def _image_in(self, row: Row) -> str | None:
        if self.image:
            return _column(row, self.image)
        embedded = [column for column, cell in row.items() if isinstance(cell, dict) and set(cell) == {"bytes", "path"}]
        return find_column(row, *IMAGE_COLUMNS[:2], *embedded, *IMAGE_COLUMNS, *PHOTO_BYTES)


@dataclass(frozen=True)
class RowReader:
    name: str | Path
    columns: Columns
    photos: PhotoFinder
    lines_of: Callable[[str], list[str]]  # the captions in one text
    trigger_word: str | None = None

    def records(self, number: int, row: Row) -> Iterator[Record]:
        """One for each caption, or one for a row that has none."""
        image_column, caption_column = self.columns
        image, fault = self.photos.locate(cell_at(row, image_column) if image_column else None)
        if isinstance(image, dict) and not {"bytes", "path"} & image.keys():
            fault = _nested("image", image_column, image)
        if str(image_column).strip().lower() == "image_id" and isinstance(image, Path) and "image" not in row:
            image = _as_coco_names_it(image) if fault else image
            row = {"image": self.photos.name_from_root(image), **row}
        cell: Any = cell_at(row, caption_column) if caption_column else None
        if is_conversation(cell):
            yield Record(self.name, number, row, image, replies(cell), fault).judged(self.trigger_word)
            return
        captions = self._captions(cell)
        for caption in captions:
            caption_fault = _nested("caption", caption_column, caption) if isinstance(caption, dict) else fault
            record = Record(self.name, number, row, image, caption, caption_fault).judged(self.trigger_word)
            written = caption if record.written is None else record.written
            if caption_column and (caption_column in row or len(captions) > 1 or written != caption):
                record = record._replace(cells=row | {caption_column: written})
            yield record

    def _captions(self, cell: Any) -> list[Any]:
        cell = unpacked(cell)
        if isinstance(cell, list):
            return cell or [None]
        if isinstance(cell, float) and not as_text(cell):
            return [None]
        return self.lines_of(cell) if isinstance(cell, str) else [cell]


def _as_coco_names_it(absent: Path) -> Path:
    """For the commands that need no photos, and match rows by their names."""
    return absent.with_name(f"{absent.name:0>12}.jpg") if absent.name.isdecimal() else absent


def _column(row: Row, path: str) -> str | None:
    if path in row:
        return path
    if column := find_column(row, path):
        return column
    return path if has_cell(row, path) else None


def _nested(role: str, column: str | None, cell: Row) -> str:
    return f"The {role} cell is an object. Name one of {paths_in(cell, column or '')} with --{role}-column."
