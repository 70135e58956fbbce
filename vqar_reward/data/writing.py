"""The one writer of tables. A file appears whole or not at all."""

import base64
import csv
import json
import math
from collections.abc import Callable, Iterable, Sequence
from pathlib import Path
from typing import Any
from urllib.parse import quote

import pyarrow
import pyarrow.parquet

from vqar_reward.data.schemas import TEXT, schema_of, storable
from vqar_reward.data.tables import FORMULA, Row
from vqar_reward.errors import InputError
from vqar_reward.files import Inputs, reserve_output, whole_file
from vqar_reward.runtime import batched

Rows = Callable[[], Iterable[Row]]  # called twice: for the columns, and then to write

_CHUNK_ROWS = 1024  # It bounds the rows that are in memory at once.
_SUFFIXES = (".csv", ".tsv", ".jsonl", ".parquet")


def reserve_table(path: Path, inputs: Inputs) -> None:
    """Fail before the work. Write the table through `whole_output`, so that a later run may replace it."""
    if path.suffix.lower() not in _SUFFIXES or path.is_dir():
        raise InputError(f"Cannot tell the format of {path}. Name a file ending in .csv, .tsv, .jsonl or .parquet.")
    reserve_output(path, inputs)


def write_rows(
    path: Path, rows: Rows, template: Row, types: Iterable[pyarrow.Field] = (), last: Sequence[str] = ()
) -> None:
    """`template` gives a table with no rows its columns, and those in `last` come after all others.

    In Parquet, `types` win over those that the cells suggest.
    """
    kind = path.suffix.lower()
    if kind == ".parquet":
        seen = schema_of(rows()) or schema_of([template])
        fields = {field.name: field for field in (*seen, *types) if field.name in seen.names}
        names = _in_order({name: None for name in (*template, *fields) if name in fields}, last)
        return write_parquet(path, rows(), pyarrow.schema(fields[name] for name in names))
    with whole_file(path) as draft, draft.open("w", encoding="utf-8", errors="backslashreplace", newline="") as file:
        if kind == ".jsonl":
            file.writelines(_json(_with_data_urls(row)) + "\n" for row in rows())
        else:
            columns = _in_order({column: None for row in rows() for column in row} or template, last)
            separator = "\t" if kind == ".tsv" else ","
            plain = csv.writer(file, delimiter=separator)
            quoted = csv.writer(file, delimiter=separator, quoting=csv.QUOTE_ALL)
            plain.writerow(map(_inert, columns))
            for row in rows():
                cells = [_inert(row.get(column)) for column in columns]
                # The reader drops leading spaces outside quotes.
                needs_quotes = any(isinstance(cell, str) and cell.startswith(" ") for cell in cells)
                (quoted if needs_quotes else plain).writerow(cells)


def write_parquet(path: Path, rows: Iterable[Row], schema: pyarrow.Schema) -> None:
    """With exactly these columns, so that several files can be read as one."""
    schema = storable(schema)
    text_columns = [field.name for field in schema if field.type == TEXT]
    try:
        with whole_file(path) as draft, pyarrow.parquet.ParquetWriter(draft, schema) as writer:
            for chunk in batched(rows, _CHUNK_ROWS):
                chunk = [row | {name: _as_text(row.get(name)) for name in text_columns} for row in chunk]
                writer.write_table(pyarrow.Table.from_pylist(chunk, schema))
    except (pyarrow.ArrowException, OverflowError, UnicodeEncodeError) as error:
        raise InputError(f"Parquet cannot store a cell of {path.name} ({error}). Write .jsonl instead.") from None


def _in_order(columns: Iterable[str], last: Sequence[str]) -> list[str]:
    return sorted(columns, key=lambda name: last.index(name) if name in last else -1)


def _with_data_urls(row: Row) -> Row:
    """A `datasets` photo that is embedded becomes a data URL, which the readers take as a photo again."""

    def as_url(cell: Any) -> Any:
        if not (isinstance(cell, dict) and isinstance(cell.get("bytes"), bytes) and cell.keys() <= {"bytes", "path"}):
            return cell
        name = f";name={quote(cell['path'])}" if cell.get("path") else ""
        return f"data:{name};base64,{base64.b64encode(cell['bytes']).decode()}"

    return {name: as_url(cell) for name, cell in row.items()}


def _json(value: Any) -> str:
    def as_text(cell: Any) -> str:
        if isinstance(cell, bytes):
            raise InputError("The rows hold embedded photos or other bytes, which this format cannot. Write .parquet.")
        return str(cell)

    return json.dumps(_finite(value), ensure_ascii=False, default=as_text)


def _finite(value: Any) -> Any:
    """JSON has no NaN and no infinity."""
    if isinstance(value, dict):
        return {name: _finite(cell) for name, cell in value.items()}
    if isinstance(value, list | tuple):
        return list(map(_finite, value))
    return None if isinstance(value, float) and not math.isfinite(value) else value


def _as_text(cell: Any) -> str | None:
    """Half of a character is written as its escape, as in the other formats."""
    if (cell := _finite(cell)) is None:
        return None
    return (cell if isinstance(cell, str) else _json(cell)).encode(errors="backslashreplace").decode()


def _inert(cell: Any) -> Any:
    """A leading apostrophe stops a spreadsheet from running text as a formula."""
    if isinstance(cell, dict | list | bytes):
        return _json(cell)
    return f"'{cell}" if isinstance(cell, str) and FORMULA.match(cell) else cell
