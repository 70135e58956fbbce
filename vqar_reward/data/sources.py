"""Rows of photos and captions, streamed from every layout that people keep them in."""

import logging
from collections.abc import Callable, Iterable, Iterator, Sequence
from dataclasses import KW_ONLY, dataclass, field, replace
from functools import partial
from itertools import chain, islice
from pathlib import Path
from typing import Any

from vqar_reward.data.conditions import Condition
from vqar_reward.data.documents import KARPATHY_SPLITS, names_by_id, read_document
from vqar_reward.data.flickr8k import Flickr8k
from vqar_reward.data.folders import families_in, is_photo, text_beside
from vqar_reward.data.layouts import Layout, is_saved_dataset, photo_folder, tables_in
from vqar_reward.data.locating import PhotoFinder
from vqar_reward.data.records import Columns, Record, RowReader
from vqar_reward.data.shards import ShardReader, shards_in
from vqar_reward.data.tables import Dialect, Row, find_column, read_rows
from vqar_reward.errors import InputError, loading
from vqar_reward.text.chat_output import answer, without_hidden_text

logger = logging.getLogger(__name__)

Rows = Iterable[tuple[int, Row]]  # each with its number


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
    annotations: str | Path | None = None  # a COCO file that gives the photo for each id
    rows: str | None = None  # where a JSON file has its list of rows
    sheet: str | None = None  # of a workbook that has several
    where: Sequence[str] | None = None  # conditions such as "status!=rejected"
    default_split: str | None = None  # for Karpathy's splits, and for a folder with a table in each split's
    encoding: str | None = None
    header: str | None = None
    quoting: bool = True
    one_caption_per_file: bool = False
    one_caption_per_line: bool = False
    trigger_word: str | None = None  # a LoRA's, which is taken out of the captions that are judged
    fetch_urls: bool = False
    rating_column: str | None = None
    rating_scale: tuple[float, float] | None = None  # the worst grade and the best
    rater_column: str | None = None
    yes_words: Sequence[str] | None = None  # for votes in other words, such as ["OK"]
    no_words: Sequence[str] | None = None
    skip_words: Sequence[str] | None = None
    # A job reads its source several times. It gives each notice once, and lists a folder's photos once.
    _noticed: set[str] = field(default_factory=set, compare=False, repr=False)
    _finders: dict[str | Path, PhotoFinder] = field(default_factory=dict, compare=False, repr=False, init=False)

    @classmethod
    def of(cls, source: "SourceLike", images: str | Path | None = None) -> "Source":
        return replace(source, images=images or source.images) if isinstance(source, Source) else cls(source, images)

    def __fspath__(self) -> str:
        return str(self.name)

    __str__ = __fspath__

    def __iter__(self) -> Iterator[Record]:
        path = Path(self.name)
        for flag in self.unused_flags():
            if (flag, self.split) != ("--split", "train"):  # To the recipes, data without splits is all for training.
                self.notify(f"{flag} does not apply to {self.name}, and has no effect on it.", about=flag)
        match Layout.of(self.name):
            case Layout.SHARDS:
                return chain.from_iterable(map(self.shard_reader.records, self.shards))
            case Layout.DATASET:
                return self.records(self.name, enumerate(self.dataset()), path)
            case Layout.FLICKR8K:
                captioned = Flickr8k(path).split(self.split or "train")
                rows = ({"image": str(photo.name), "caption": texts} for photo, texts in captioned.items())
                return self._own_records(rows, Flickr8k(path).photos)
            case Layout.TABLES:
                return chain.from_iterable(map(self._table, self._tables))
            case Layout.PHOTOS:
                return self._own_records(self._photos_with_texts(path), path)

    @property
    def shards(self) -> list[Path]:
        """Empty unless it is WebDataset shards."""
        return shards_in(self.name) if Layout.of(self.name) is Layout.SHARDS else []

    @property
    def shard_reader(self) -> ShardReader:
        return ShardReader(self.encoding, self.image_column, self.caption_column, self.trigger_word)

    @property
    def is_photo_folder(self) -> bool:
        """With a `.txt` beside each photo, if it has captions."""
        return Layout.of(self.name) is Layout.PHOTOS

    @property
    def is_dataset(self) -> bool:
        """On the Hub, a local copy of such a repository, or what `save_to_disk` wrote."""
        return Layout.of(self.name) is Layout.DATASET

    def unused_flags(self) -> list[str]:
        """Those that were given, and that mean nothing for this layout or these files."""
        flag_values = {
            "--images": self.images,
            "--annotations": self.annotations,
            "--split": self.split,
            "--dataset-config": self.config,
            "--image-column": self.image_column,
            "--caption-column": self.caption_column,
            "--rows": self.rows,
            "--sheet": self.sheet,
            "--where": self.where,
            "--encoding": self.encoding,
            "--header": self.header,
            "--no-quoting": not self.quoting,
            "--one-caption-per-line": self.one_caption_per_line,
        }
        layout = Layout.of(self.name)
        used = layout.flags(self.name)
        if self.split and layout is Layout.TABLES and self._has_splits():
            used.add("--split")
        return [flag for flag, value in flag_values.items() if value and flag not in used]

    def notify(self, message: str, about: str | None = None) -> None:
        """Say it, unless that or anything else `about` the same has been said."""
        if (about or message) not in self._noticed:
            self._noticed.add(about or message)
            logger.warning("%s", message)

    def dataset(self) -> Any:
        """Memory-mapped, with its photos undecoded."""
        import datasets

        with loading("dataset", self.name):
            rows = self._saved_dataset() if is_saved_dataset(Path(self.name)) else self._hub_dataset()
        for column in [name for name, kind in rows.features.items() if isinstance(kind, datasets.Image)]:
            rows = rows.cast_column(column, datasets.Image(decode=False))
        return rows

    def records(self, name: str | Path, rows: Rows, root: Path) -> Iterator[Record]:
        """Of rows that all have the same columns. Relative paths in them start at `root`, unless `images` is set."""
        rows = iter(rows)
        first = list(islice(rows, 1))
        columns = self._columns.settled(name, (row for _, row in first))
        yield from self._read(name, columns, self._finder(name, root), chain(first, rows))

    def _hub_dataset(self) -> Any:
        import datasets

        files = {"data_files": "*.parquet"} if any(Path(self.name).glob("*_stats.json")) else {}  # img2dataset's
        return datasets.load_dataset(str(self.name), self.config, split=self.split or "train", **files)

    def _saved_dataset(self) -> Any:
        import datasets

        saved = datasets.load_from_disk(str(self.name))
        if isinstance(saved, datasets.DatasetDict):
            if (split := self.split or "train") not in saved:
                raise InputError(f"{self.name} has no split '{split}'. Name one of {list(saved)} with --split.")
            saved = saved[split]
        return saved.with_format(None)  # It may have been saved to give tensors, or only some of its columns.

    @property
    def _columns(self) -> Columns:
        return Columns(self.image_column, self.caption_column)

    @property
    def _tables(self) -> list[Path]:
        return self._tables_of_split() or tables_in(Path(self.name))

    def _tables_of_split(self) -> list[Path]:
        path = Path(self.name)
        split = self.split or self.default_split
        return [table for table in tables_in(path) if split and table.parent == path / split]

    def _has_splits(self) -> bool:
        if self._tables_of_split():
            return True
        for table in self._tables:
            read, _ = self._rows_of(table)
            if _has_split_column(read()):
                return True
        return False

    def _table(self, path: Path) -> Iterator[Record]:
        read, splits = self._rows_of(path)
        sample = read() if path.suffix.lower() in (".json", ".jsonl") else islice(read(), 1)
        columns = self._columns.settled(path, (row for _, row in sample))
        rows = read()
        if splits and not self._tables_of_split() and _has_split_column(read()):
            rows = Condition("split", splits).rows(path, rows, self.notify)
        yield from self._read(path, columns, self._finder(path, photo_folder(path)), rows)

    def _rows_of(self, path: Path) -> tuple[Callable[[], Rows], tuple[str, ...]]:
        """A function that reads them, and the values of their `split` column that are asked for."""
        splits: tuple[str, ...] = (self.split,) if self.split else ()
        if path.suffix.lower() != ".json":
            dialect = Dialect(self.encoding, self.header, self.quoting, self.image_column, self.sheet)
            return partial(read_rows, path, dialect), splits
        name_of = self._finder(path, photo_folder(path)).name_of
        document = read_document(path, self.encoding, self.rows, self._columns.caption_in, name_of)
        if document.is_karpathy and (split := self.split or self.default_split):
            splits = KARPATHY_SPLITS.get(split, (split,))
        return partial(enumerate, document.rows, 1), splits

    def _own_records(self, rows: Iterable[Row], root: Path) -> Iterator[Record]:
        """For the layouts that fix both the columns and the photos' folder."""
        photos = PhotoFinder(root, self.notify)
        return self._read(Path(self.name), Columns("image", "caption"), photos, enumerate(rows, 1))

    def _read(self, name: str | Path, columns: Columns, photos: PhotoFinder, rows: Rows) -> Iterator[Record]:
        reader = RowReader(name, columns, photos, self._lines, self.trigger_word)
        for condition in map(Condition.parse, self.where or ()):
            rows = condition.rows(name, rows, self.notify)
        return (record for number, row in rows for record in reader.records(number, row))

    def _finder(self, name: str | Path, root: Path) -> PhotoFinder:
        if name not in self._finders:
            names = None
            if self.annotations:
                names = names_by_id(Path(self.annotations), self.encoding)
                root = photo_folder(Path(self.annotations))
            root = Path(self.images or root)
            self._finders[name] = PhotoFinder(root, self.notify, bool(self.images), self.fetch_urls, names)
        return self._finders[name]

    def _lines(self, cell: str) -> list[str]:
        """The captions in a table's cell. It is one, unless the user says otherwise."""
        if "\n" not in cell or self.one_caption_per_file:
            return [cell]
        lines = _answer_lines(cell)
        if len(lines) < 2:
            return [cell]
        if self.one_caption_per_line:
            return lines
        if "\n\n" in cell.strip():  # Paragraphs are plainly one description.
            return [cell]
        self.notify(
            f"A caption in {self.name} has {len(lines)} lines, and is read as one text. If each line is a caption, "
            "pass --one-caption-per-line.",
            about="lines",
        )
        return [cell]

    def _photos_with_texts(self, root: Path) -> Iterator[Row]:
        families, _ = families_in(root)
        derived = [photo.with_name(name) for photo, names in families.items() for name in names if is_photo(name)]
        if derived:
            self.notify(f"Pictures such as {root / derived[0]} are taken for photos' side files: {len(derived):,}.")
        for photo in families:
            text = text_beside(root / photo, self.encoding)
            lines = _answer_lines(text)
            if self.one_caption_per_file:
                lines = ["\n".join(_filled_lines(text))] if lines else []
            elif len(lines) > 1 and not self.one_caption_per_line:
                self.notify(
                    f"The text beside {root / photo} has {len(lines)} lines, and each is read as a caption. If a file "
                    "holds one description, pass --one-caption-per-file.",
                    about=f"lines in {root}",
                )
            yield {"image": photo.as_posix(), "caption": lines}


SourceLike = str | Path | Source


def _has_split_column(rows: Rows) -> bool:
    return any(find_column(row, "split") for _, row in islice(rows, 1000))


def _filled_lines(text: str) -> list[str]:
    return [line for line in text.splitlines() if line.strip()]


def _answer_lines(text: str) -> list[str]:
    """The lines of the answer, unless each line is an answer with reasoning of its own."""
    lines = _filled_lines(text)
    answers = list(map(without_hidden_text, lines))
    if all(line_answer not in ("", line) for line_answer, line in zip(answers, lines, strict=True)):
        return answers
    return [line for line in without_hidden_text(text).splitlines() if answer(line).strip()]
