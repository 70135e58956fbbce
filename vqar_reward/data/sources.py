"""Rows of photos and captions, streamed from every layout that people keep them in."""

import hashlib
import logging
import os
from collections.abc import Iterable, Iterator
from dataclasses import KW_ONLY, dataclass, field, replace
from pathlib import Path
from typing import Any, NamedTuple

from vqar_reward.data.documents import read_document
from vqar_reward.data.flickr8k import Flickr8k
from vqar_reward.data.folders import photos_in, text_beside
from vqar_reward.data.images import PHOTO_SUFFIXES, Member
from vqar_reward.data.shards import read_shard, shards_in
from vqar_reward.data.tables import IMAGE_COLUMNS, Dialect, Row, find_column, is_table, read_rows, require_column
from vqar_reward.errors import loading
from vqar_reward.text.chat import answer, is_conversation, replies
from vqar_reward.text.words import visible

logger = logging.getLogger(__name__)

_CAPTION_COLUMNS = ("caption", "captions", "text", "comment", "conversations", "messages")
# A folder that holds one of these is read through it. The last two are Kaggle's Flickr8k and Flickr30k.
_METADATA = ("metadata.csv", "metadata.jsonl", "metadata.parquet")
_KAGGLE = {"captions.txt": "Images", "results.csv": "flickr30k_images"}


class Record(NamedTuple):
    """`image` and `caption` are unchecked, so that one bad row need not end a job."""

    source: str | Path
    row: int
    cells: Row
    image: Any  # a Path, a URL, a shard's Member, a `datasets` image cell, or the InputError that hides it
    caption: Any  # None where the photo has none

    @property
    def where(self) -> str:
        """For messages."""
        return f"{self.source}, row {self.row}"

    @property
    def photo_id(self) -> int:
        """Equal for rows that name the same file or URL, or that embed the same bytes."""
        image = os.path.abspath(self.image) if isinstance(self.image, Path) else self.image  # noqa: PTH100
        content = image.get("bytes") if isinstance(image, dict) else None
        return int.from_bytes(hashlib.sha256(content or repr(image).encode()).digest()[:8])


@dataclass(frozen=True)
class Source:
    """A table, a JSON file, a folder of photos, shards, a Flickr8k folder or a Hub dataset. It can be read again.

    There is a record for each caption, and one for each photo that has none. No photo is opened.
    """

    name: str | Path
    images: str | Path | None = None  # the folder that photo names in a file are relative to
    split: str | None = None  # By default "train" for Flickr8k or a Hub dataset, and all of anything else.
    config: str | None = None  # of a Hub dataset
    image_column: str | None = None
    caption_column: str | None = None
    _: KW_ONLY
    encoding: str | None = None
    header: str | None = None
    quoting: bool = True
    one_caption_per_file: bool = False
    rating_column: str | None = None
    rating_scale: tuple[float, float] | None = None  # the worst grade and the best
    _noticed: set[str | Path] = field(default_factory=set, compare=False, repr=False)

    @classmethod
    def of(cls, source: "SourceLike", images: str | Path | None = None) -> "Source":
        return replace(source, images=images or source.images) if isinstance(source, Source) else cls(source, images)

    def __fspath__(self) -> str:
        return str(self.name)

    __str__ = __fspath__

    def __iter__(self) -> Iterator[Record]:
        path = Path(self.name)
        if shards := self.shards:
            return (record for shard in shards for record in self._shard(shard))
        if self.is_dataset:
            return self.records(self.name, enumerate(self.dataset()), path)
        if Flickr8k.is_at(path):
            flickr8k = Flickr8k(path)
            captioned = flickr8k.split(self.split or "train")
            rows = ({"image": photo.name, "caption": texts} for photo, texts in captioned.items())
            return self.records(path, enumerate(rows, 1), flickr8k.photos)
        if not path.is_dir():
            return self._file(path, Path(self.images) if self.images else _photo_folder(path))
        if tables := self._tables_in(path):
            return (record for table in tables for record in self._file(table, _photo_folder(table)))
        return self.records(path, enumerate(self._photos_with_texts(path), 1), path)

    @property
    def shards(self) -> list[Path]:
        """Empty unless it is WebDataset shards. A folder with photos or a table of its own may hold any other tar."""
        path = Path(self.name)
        found = shards_in(self.name)
        if found and path.is_dir():
            has_photos = any(file.suffix.lower() in PHOTO_SUFFIXES for file in path.iterdir())
            return [] if has_photos or Flickr8k.is_at(path) or self._tables_in(path) else found
        return found

    @property
    def is_photo_folder(self) -> bool:
        """With a `.txt` beside each photo, if it has captions."""
        path = Path(self.name)
        return path.is_dir() and not (self.shards or self.is_dataset or Flickr8k.is_at(path) or self._tables_in(path))

    @property
    def is_dataset(self) -> bool:
        """On the Hub, or a local copy of such a repository."""
        path = Path(self.name)
        if self.shards:
            return False
        if path.is_dir():
            is_img2dataset = any(path.glob("*_stats.json"))  # Its Parquet files only log the download.
            return not (Flickr8k.is_at(path) or is_img2dataset or self._tables_in(path)) and any(
                path.rglob("*.parquet")
            )
        return not (path.is_file() or is_table(path) or path.suffix.lower() == ".json")

    def dataset(self) -> Any:
        """Memory-mapped, with its photos undecoded."""
        import datasets

        with loading("dataset", self.name):
            rows = datasets.load_dataset(str(self.name), self.config, split=self.split or "train")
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
            if is_conversation(cell):
                yield Record(name, number, row, image, replies(row[caption_column or ""]))
                continue
            for caption in (cell or [None]) if isinstance(cell, list) else [cell]:
                cells = row | {caption_column: caption} if caption_column else row
                yield Record(name, number, cells, image, answer(caption) if isinstance(caption, str) else caption)

    def _shard(self, path: Path) -> Iterator[Record]:
        for number, row in enumerate(read_shard(path, self.encoding, self.caption_column), start=1):
            image, caption = row["image"], row["caption"]
            cells = row | {"image": image.name if isinstance(image, Member) else None}
            yield Record(path, number, cells, image, caption and answer(caption))

    def _file(self, path: Path, root: Path) -> Iterator[Record]:
        if path.suffix.lower() == ".json":
            return self.records(path, enumerate(read_document(path, root, self.split, self.encoding), 1), root)
        dialect = Dialect(self.encoding, self.header, self.quoting, self.image_column)
        return self.records(path, read_rows(path, dialect), root)

    def _tables_in(self, folder: Path) -> list[Path]:
        """The folder's own table, or else those of its splits' folders."""
        kaggle = [name for name, photos in _KAGGLE.items() if (folder / photos).is_dir()]
        if own := [folder / name for name in (*_METADATA, *kaggle) if (folder / name).is_file()]:
            return own[:1]
        tables = {table.parent.name: table for name in _METADATA[::-1] for table in folder.glob(f"[!.]*/{name}")}
        return [tables[self.split]] if self.split in tables else sorted(tables.values())

    def _photos_with_texts(self, root: Path) -> Iterator[Row]:
        for photo in photos_in(root):
            lines = [line for line in text_beside(root / photo, self.encoding).splitlines() if line.strip()]
            if self.one_caption_per_file:
                lines = ["\n".join(lines)] if lines else []
            elif len(lines) > 1 and root not in self._noticed:
                self._noticed.add(root)
                logger.warning(
                    "The text beside %s has %d lines, and each is read as a caption. If a file holds one description, "
                    "pass --one-caption-per-file.",
                    root / photo,
                    len(lines),
                )
            yield {"image": photo.as_posix(), "caption": lines}

    def _image_column(self, name: str | Path, row: Row) -> str:
        embedded = [column for column, cell in row.items() if isinstance(cell, dict) and set(cell) == {"bytes", "path"}]
        names = [self.image_column] if self.image_column else [*IMAGE_COLUMNS[:2], *embedded, *IMAGE_COLUMNS]
        fix = (
            "Name it with --image-column, or if the table has no header, name its columns as in --header caption,image."
        )
        return require_column(name, row, *names, fix=fix)

    def _caption_column(self, name: str | Path, row: Row) -> str | None:
        if self.caption_column:
            return require_column(name, row, self.caption_column, fix="Check --caption-column.")
        return find_column(row, *_CAPTION_COLUMNS)


SourceLike = str | Path | Source


def _located(cell: Any, root: Path) -> Any:
    cell = cell[0] if isinstance(cell, list) and len(cell) == 1 else cell
    if not isinstance(cell, str) or cell.startswith(("http://", "https://")):
        return cell
    name = visible(cell).strip()
    if "\\" in name and not os.path.lexists(root / name):  # written on Windows
        name = name.replace("\\", "/")
    return root / name if name else None


def _photo_folder(file: Path) -> Path:
    """A file's own folder, unless it is COCO's `annotations/captions_val2017.json` or one of Kaggle's."""
    coco = file.absolute().parent.parent / file.stem.rpartition("_")[2]
    if file.suffix.lower() == ".json" and coco.is_dir():
        return coco
    kaggle = file.parent / _KAGGLE.get(file.name, "")
    return kaggle if kaggle.is_dir() else file.parent
