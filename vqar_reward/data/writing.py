"""The one writer of tables. A file appears whole or not at all."""

import csv
import json
import re
from collections.abc import Callable, Iterable
from pathlib import Path
from typing import Any

import pyarrow
import pyarrow.parquet

from vqar_reward.data.tables import Row, is_table
from vqar_reward.errors import InputError
from vqar_reward.runtime import batched

Rows = Callable[[], Iterable[Row]]  # called twice: for the columns, and then to write

_CHUNK_ROWS = 1024
_FORMULA = re.compile(r"(?![-+]?\d+([.,]\d+)?([eE][-+]?\d+)?\Z)(\s*[-+=@]|[\t\r])")


def check_output(path: Path) -> None:
    if not is_table(path) or path.is_dir():
        raise InputError(f"Cannot tell the format of {path}. Name a file ending in .csv, .tsv, .jsonl or .parquet.")


def write_rows(path: Path, rows: Rows, template: Row, types: Iterable[pyarrow.Field] = ()) -> None:
    """`template` gives a table with no rows its columns. In Parquet, `types` win over those that the cells suggest."""
    path.parent.mkdir(parents=True, exist_ok=True)
    partial, kind = path.with_name(f".{path.name}.writing"), path.suffix.lower()
    try:
        if kind == ".parquet":
            _parquet(partial, rows, template, types)
        else:
            with partial.open("w", encoding="utf-8", errors="backslashreplace", newline="") as file:
                if kind == ".jsonl":
                    file.writelines(_json(row) + "\n" for row in rows())
                else:
                    columns = list({column: None for row in rows() for column in row} or template)
                    writer = csv.writer(file, delimiter="\t" if kind == ".tsv" else ",")
                    writer.writerow(map(_inert, columns))
                    writer.writerows([_inert(row.get(column)) for column in columns] for row in rows())
        partial.replace(path)
    finally:
        partial.unlink(missing_ok=True)


def _json(value: Any) -> str:
    def as_text(cell: Any) -> str:
        if isinstance(cell, bytes):
            raise InputError("The rows hold embedded photos or other bytes, which only .parquet can store. Write that.")
        return str(cell)

    return json.dumps(value, ensure_ascii=False, default=as_text)


def _inert(cell: Any) -> Any:
    """A leading apostrophe stops a spreadsheet from running text as a formula."""
    if isinstance(cell, dict | list | bytes):
        return _json(cell)
    return f"'{cell}" if isinstance(cell, str) and _FORMULA.match(cell) else cell


def _parquet(path: Path, rows: Rows, template: Row, types: Iterable[pyarrow.Field]) -> None:
    try:
        seen = [pyarrow.schema(pyarrow.array(chunk).type) for chunk in batched(rows(), _CHUNK_ROWS)]
        schema = pyarrow.unify_schemas(
            seen or [pyarrow.schema(pyarrow.array([template]).type)], promote_options="permissive"
        )
        known = {field.name: field for field in types}
        schema = pyarrow.schema([known.get(field.name, field) for field in schema])
        with pyarrow.parquet.ParquetWriter(path, schema) as writer:
            for chunk in batched(rows(), _CHUNK_ROWS):
                writer.write_table(pyarrow.Table.from_pylist(chunk, schema))
    except (pyarrow.ArrowException, OverflowError) as error:
        raise InputError(f"Parquet needs one type for each column ({error}). Write .jsonl instead.") from None
