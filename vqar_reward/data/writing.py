"""The one writer of tables. A file appears whole or not at all."""

import csv
import json
from collections.abc import Callable, Iterable
from itertools import islice
from pathlib import Path
from typing import Any

import pyarrow
import pyarrow.parquet

from vqar_reward.data.tables import FORMULA, Row, read_rows
from vqar_reward.errors import InputError
from vqar_reward.files import Inputs, claim, whole_file
from vqar_reward.runtime import batched

Rows = Callable[[], Iterable[Row]]  # called twice: for the columns, and then to write

_CHUNK_ROWS = 1024
_SUFFIXES = (".csv", ".tsv", ".jsonl", ".parquet")


def claim_table(path: Path, inputs: Inputs, is_ours: Callable[[Row], bool]) -> None:
    """Fail before the work. A table that is there may be replaced if it has no rows, or if its first row `is_ours`."""
    if path.suffix.lower() not in _SUFFIXES or path.is_dir():
        raise InputError(f"Cannot tell the format of {path}. Name a file ending in .csv, .tsv, .jsonl or .parquet.")

    def starts_as_ours(table: Path) -> bool:
        try:
            return all(is_ours(row) for _, row in islice(read_rows(table), 1))
        except InputError:
            return False

    claim([path], inputs, starts_as_ours)


def write_rows(path: Path, rows: Rows, template: Row, types: Iterable[pyarrow.Field] = ()) -> None:
    """`template` gives a table with no rows its columns. In Parquet, `types` win over those that the cells suggest."""
    kind = path.suffix.lower()
    with whole_file(path) as partial:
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
    return f"'{cell}" if isinstance(cell, str) and FORMULA.match(cell) else cell


def _parquet(path: Path, rows: Rows, template: Row, types: Iterable[pyarrow.Field]) -> None:
    try:
        seen = [pyarrow.schema(pyarrow.array(chunk).type) for chunk in batched(rows(), _CHUNK_ROWS)]
        schema = pyarrow.unify_schemas(
            seen or [pyarrow.schema(pyarrow.array([template]).type)], promote_options="permissive"
        )
        known = {field.name: field for field in types}
        names = dict.fromkeys([*(name for name in template if name in schema.names), *schema.names])  # in their order
        schema = pyarrow.schema([known.get(name, schema.field(name)) for name in names])
        with pyarrow.parquet.ParquetWriter(path, schema) as writer:
            for chunk in batched(rows(), _CHUNK_ROWS):
                writer.write_table(pyarrow.Table.from_pylist(chunk, schema))
    except UnicodeEncodeError:
        raise InputError("Parquet cannot store a cell that holds half of a character. Write .jsonl instead.") from None
    except (pyarrow.ArrowException, OverflowError) as error:
        raise InputError(f"Parquet needs one type for each column ({error}). Write .jsonl instead.") from None
