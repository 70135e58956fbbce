"""The one reader of tables. Cells come back as written: `007` and `None` stay text."""

import csv
import json
from collections.abc import Callable, Iterable, Iterator
from pathlib import Path
from typing import Any

import pandas as pd

from vqar_reward.errors import InputError

Row = dict[str, Any]
_CHUNK_ROWS = 4096


def is_table(path: Path) -> bool:
    return path.suffix.lower() in _READERS


def read_rows(path: Path) -> Iterator[tuple[int, Row]]:
    """Stream a table's rows, each with its number as an editor shows it. Blank rows are passed over."""
    if not path.is_file():
        raise InputError(f"There is no table at {path}. Check the path.")
    if not is_table(path):
        raise InputError(f"Cannot tell the format of {path}. Name it with one of: {', '.join(_READERS)}.")
    try:
        yield from _READERS[path.suffix.lower()](path)
    except UnicodeDecodeError:
        raise InputError(f"{path} is not UTF-8 text. Save it again as UTF-8.") from None


def find_column(columns: Iterable[str], *names: str) -> str | None:
    """The column that has the first of `names` to occur, whatever its case or surrounding spaces."""
    by_name = {column.strip().lower(): column for column in columns}
    return next((by_name[name.lower()] for name in names if name.lower() in by_name), None)


def require_column(source: str | Path, columns: Iterable[str], *names: str) -> str:
    columns = list(columns)
    column = find_column(columns, *names)
    if column is None:
        raise InputError(
            f"{source} has no '{names[0]}' column; its columns are {columns}. "
            "Rename the column, and remove any lines above the header."
        )
    return column


def _delimited(path: Path) -> Iterator[tuple[int, Row]]:
    header: list[str] | None = None
    with path.open(encoding="utf-8-sig") as file:
        separator = max(",;\t|", key=file.readline().count)  # Left to itself, pandas splits a lone `image` at the m.
    try:
        # With header=None a row with too many cells is an error. Otherwise pandas shifts the columns silently.
        with pd.read_csv(
            path,
            dtype=str,
            keep_default_na=False,
            skip_blank_lines=False,
            sep=separator,
            engine="python",
            encoding="utf-8-sig",
            header=None,
            chunksize=_CHUNK_ROWS,
        ) as chunks:
            for chunk in chunks:
                for index, *cells in chunk.fillna("").itertuples():
                    if not "".join(cells).strip():
                        continue
                    if separator == "\t" and any("\t" in cell and "\n" in cell for cell in cells):
                        raise csv.Error(f"a double quote in row {index + 1} runs on into the next row")
                    if header is None:
                        header = _distinct(cells, path)
                    else:
                        yield index + 1, dict(zip(header, cells, strict=True))
    except (pd.errors.ParserError, pd.errors.EmptyDataError, csv.Error) as error:
        raise InputError(
            f"{path} is not a regular table ({error}). The first line must be the header, "
            "and a cell that holds the separator or a quote must be in double quotes."
        ) from None


def _distinct(header: list[str], path: Path) -> list[str]:
    names = [name.strip().lower() for name in header if name.strip()]
    if repeated := {name for name in names if names.count(name) > 1}:
        raise InputError(f"{path} has more than one column named '{min(repeated)}'. Rename or remove one.")
    return header


def _json_lines(path: Path) -> Iterator[tuple[int, Row]]:
    with path.open(encoding="utf-8-sig") as lines:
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


def _parquet(path: Path) -> Iterator[tuple[int, Row]]:
    import pyarrow.parquet

    try:
        batches = pyarrow.parquet.ParquetFile(path).iter_batches(_CHUNK_ROWS)
        yield from enumerate((row for batch in batches for row in batch.to_pylist()), start=1)
    except pyarrow.ArrowInvalid as error:
        raise InputError(f"{path} is not a whole Parquet file ({error}). Write it again.") from None


_READERS: dict[str, Callable[[Path], Iterator[tuple[int, Row]]]] = {
    ".csv": _delimited,
    ".tsv": _delimited,
    ".jsonl": _json_lines,
    ".parquet": _parquet,
}
