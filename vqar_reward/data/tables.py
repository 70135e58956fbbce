"""The one reader of tables. Cells come back as written: `007` and `None` stay text."""

import codecs
import csv
import json
import re
from collections.abc import Callable, Iterable, Iterator
from contextlib import contextmanager
from itertools import chain, islice, zip_longest
from pathlib import Path
from typing import Any, NamedTuple, TextIO

import pandas as pd

from vqar_reward.data.images import PHOTO_SUFFIXES
from vqar_reward.errors import InputError, import_extra, loading
from vqar_reward.text.words import visible

Row = dict[str, Any]
IMAGE_COLUMNS = ("image", "file_name", "images", "image_name", "filename", "image_path", "image_file", "image_id")
PHOTO_BYTES = ("jpg", "png", "webp")  # img2dataset's columns for the photo itself
CAPTION_COLUMNS = ("caption", "captions", "text", "comment", "conversations", "messages", "description")
# What a spreadsheet would run. The writer puts an apostrophe before it, and the reader takes one off.
FORMULA = re.compile(r"'*(?![-+]?\d+([.,]\d+)?([eE][-+]?\d+)?\Z)(\s*[-+=@]|[\t\r])")

_CHUNK_ROWS = 4096  # It bounds the rows of a Parquet file that are in memory at once.
_TITLE_LINES = 20  # The header is looked for among this many.
_LARGEST_CELL = 1 << 27  # characters. The default limit of `csv` is too small for a photo in base64.
_LATER_PHOTO = re.compile(rf"[\r\n].*({'|'.join(map(re.escape, sorted(PHOTO_SUFFIXES)))})\b", re.IGNORECASE)


class Dialect(NamedTuple):
    """What a table cannot say about itself."""

    encoding: str | None = None  # UTF-8
    header: str | None = None  # the columns' names between commas, for a table that has none
    quoting: bool = True
    image_column: str | None = None  # It marks the header below a title, as the usual names do.
    sheet: str | None = None  # of a workbook that has several


def is_table(path: Path) -> bool:
    return path.suffix.lower() in _READERS


def read_rows(path: Path, dialect: Dialect | None = None) -> Iterator[tuple[int, Row]]:
    """Stream a table's rows, each with its number as a spreadsheet shows it. Blank rows are passed over.

    So is a title above the header. The separator is found from the header, and may be a semicolon.
    """
    if not path.is_file():
        raise InputError(f"There is no table at {path}. Check the path.")
    if not is_table(path):
        raise InputError(f"Cannot tell the format of {path}. Name it with one of: {', '.join(_READERS)}.")
    yield from _READERS[path.suffix.lower()](path, dialect or Dialect())


@contextmanager
def open_text(path: Path, encoding: str | None) -> Iterator[TextIO]:
    fix = "Name its encoding, such as --encoding cp1252 or --encoding utf-16."
    with _decoding(encoding, path, fix) as codec, path.open(encoding=codec, newline="") as file:
        yield file


def decoded(content: bytes, encoding: str | None, name: object) -> str:
    """One of the many texts of a folder or a shard. To name this one's encoding would garble the others."""
    fix = "Save it as UTF-8. --encoding is only for texts that all have the same one."
    with _decoding(encoding, name, fix) as codec:
        return content.decode(codec)


@contextmanager
def _decoding(encoding: str | None, source: object, fix: str) -> Iterator[str]:
    """The one way that a user's text is decoded."""
    try:
        name = codecs.lookup(encoding or "utf-8").name
    except LookupError:
        raise InputError(f"There is no encoding '{encoding}'. Pass --encoding with one such as cp1252.") from None
    try:
        yield "utf-8-sig" if name == "utf-8" else name
    except UnicodeError:
        raise InputError(f"{source} is not {name.upper()} text. {fix}") from None


def find_column(columns: Iterable[str], *names: str) -> str | None:
    """The column that has the first of `names` to occur, whatever its case or surrounding spaces."""
    by_name = {visible(column).strip().lower(): column for column in columns}
    return next((by_name[name.lower()] for name in names if name.lower() in by_name), None)


def require_column(source: str | Path, columns: Iterable[str], *names: str, fix: str = "Rename it.") -> str:
    columns = list(columns)
    column = find_column(columns, *names)
    if column is None:
        shown = [name[:40] for name in columns]
        raise InputError(f"{source} has no '{names[0]}' column; its columns are {shown}. {fix}")
    return column


def _delimited(path: Path, dialect: Dialect) -> Iterator[tuple[int, Row]]:
    csv.field_size_limit(max(csv.field_size_limit(), _LARGEST_CELL))
    with open_text(path, dialect.encoding) as file:
        first_lines = [line for line in islice(file, _TITLE_LINES) if line.strip()]
        first_line = first_lines[0] if first_lines else ""
        header = next((line for line in first_lines if _is_header(re.split(r'[,;\t|"]', line), dialect)), first_line)
        separator = "\t" if path.suffix.lower() == ".tsv" and "\t" in header else max(",;\t|", key=header.count)

        def lines(quoting: bool) -> Iterator[list[str]]:
            file.seek(0)
            return _split(file, path, separator, quoting)

        # Programs write tabs and bars both with and without quoting, so a quote that breaks its rules is plain text.
        quoting = dialect.quoting and (separator in ",;" or _can_be_read(lines(True)))
        yield from _named(path, lines(quoting), dialect)


def _split(file: TextIO, path: Path, separator: str, quoting: bool) -> Iterator[list[str]]:
    style: Any = csv.QUOTE_MINIMAL if quoting else csv.QUOTE_NONE
    number = 1  # of the row that is being read
    try:
        for cells in csv.reader(file, delimiter=separator, quoting=style, skipinitialspace=True, strict=True):
            if any(separator in cell and _LATER_PHOTO.search(cell) for cell in cells if "\n" in cell or "\r" in cell):
                raise csv.Error("it runs on into the next rows")
            yield [cell[1:] if cell[:1] == "'" and FORMULA.match(cell) else cell for cell in cells]
            number += 1
    except csv.Error as error:
        raise InputError(
            f"{path}, row {number}: a double quote is out of place ({error}). Write it twice within a quoted cell, "
            "or pass --no-quoting if the table's quotes are plain text."
        ) from None


def _can_be_read(lines: Iterator[list[str]]) -> bool:
    try:
        for _ in lines:
            pass
    except InputError:
        return False
    return True


def _excel(path: Path, dialect: Dialect) -> Iterator[tuple[int, Row]]:
    import_extra("openpyxl", "excel", "An Excel file")
    with loading("workbook", path):
        sheets = pd.read_excel(path, sheet_name=None, header=None, dtype=str, keep_default_na=False)
    sheet = _chosen_sheet(path, sheets, dialect.sheet).fillna("#N/A")  # its errors
    return _named(path, map(list, sheet.itertuples(index=False)), dialect)


def _chosen_sheet(path: Path, sheets: dict[str, pd.DataFrame], wanted: str | None) -> pd.DataFrame:
    """The one that is named, or else the only one that is not empty."""
    filled = [name for name, sheet in sheets.items() if not sheet.empty]
    if wanted:
        if (name := find_column(sheets, wanted.strip())) is None:
            raise InputError(f"{path} has no sheet '{wanted}'; its sheets are {list(sheets)}. Check --sheet.")
        return sheets[name]
    if len(filled) > 1:
        raise InputError(f"{path} has the sheets {filled}. Name one with --sheet, or save it as a file of its own.")
    return sheets[filled[0]] if filled else pd.DataFrame()


def _named(path: Path, lines: Iterable[list[str]], dialect: Dialect) -> Iterator[tuple[int, Row]]:
    """Cells under their columns' names. A cell that a short row lacks is None."""
    rows = ((number, cells) for number, cells in enumerate(lines, start=1) if "".join(cells).strip())
    first_rows = list(islice(rows, _TITLE_LINES))
    if dialect.header:
        header = _distinct([name.strip() for name in dialect.header.split(",")], path)
    else:
        header_index = next((index for index, (_, cells) in enumerate(first_rows) if _is_header(cells, dialect)), 0)
        header = _distinct(first_rows[header_index][1] if first_rows else [], path)
        first_rows = first_rows[header_index + 1 :]
    for number, cells in chain(first_rows, rows):
        if "".join(cells[len(header) :]).strip():
            raise InputError(
                f"{path}, row {number} has {len(cells)} cells and the header has {len(header)}. "
                "A cell that holds the separator must be in double quotes."
            )
        yield number, dict(zip_longest(header, cells[: len(header)]))


def _is_header(cells: Iterable[str], dialect: Dialect) -> bool:
    names = [dialect.image_column] if dialect.image_column else list(IMAGE_COLUMNS)
    return find_column(cells, *names) is not None


def _distinct(header: list[str], path: Path) -> list[str]:
    """The first column with no name stays so, as pandas' index does, and any others are named by their place."""
    names = [name.strip().lower() for name in header if name.strip()]
    if repeated := {name for name in names if names.count(name) > 1}:
        raise InputError(f"{path} has more than one column named '{min(repeated)}'. Rename or remove one.")
    return [f"column {index + 1}" if name in header[:index] else name for index, name in enumerate(header)]


def _json_lines(path: Path, dialect: Dialect) -> Iterator[tuple[int, Row]]:
    with open_text(path, dialect.encoding) as lines:
        for number, line in enumerate(lines, start=1):
            if not line.strip():
                continue
            try:
                row = json.loads(line)
            except json.JSONDecodeError as error:
                raise InputError(f"{path}, row {number}: {error.msg}. Write one JSON object on each line.") from None
            if not isinstance(row, dict):
                raise InputError(f"{path}, row {number} is not an object. Write one JSON object on each line.")
            yield number, row


def _parquet(path: Path, _: Dialect) -> Iterator[tuple[int, Row]]:
    import pyarrow.parquet

    try:
        batches = pyarrow.parquet.ParquetFile(path).iter_batches(_CHUNK_ROWS)
        yield from enumerate((row for batch in batches for row in batch.to_pylist()), start=1)
    except pyarrow.ArrowInvalid as error:
        raise InputError(f"{path} is not a whole Parquet file ({error}). Write it again.") from None


_READERS: dict[str, Callable[[Path, Dialect], Iterator[tuple[int, Row]]]] = {
    ".csv": _delimited,
    ".tsv": _delimited,
    ".txt": _delimited,
    ".xlsx": _excel,
    ".jsonl": _json_lines,
    ".parquet": _parquet,
}
