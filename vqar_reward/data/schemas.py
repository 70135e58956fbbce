"""One Parquet type for each column, whatever its cells hold."""

from collections import defaultdict
from collections.abc import Iterable

import pyarrow

from vqar_reward.data.tables import Row
from vqar_reward.runtime import batched

TEXT = pyarrow.string()  # A column of mixed types becomes this, with JSON for each cell that is not text.
_CHUNK_ROWS = 1024  # It bounds the rows that are in memory at once.


def schema_of(rows: Iterable[Row]) -> pyarrow.Schema:
    """Every column that any of them has, in the order of their first cells."""
    return joined(map(_schema_of_chunk, batched(rows, _CHUNK_ROWS)))


def joined(schemas: Iterable[pyarrow.Schema]) -> pyarrow.Schema:
    """One that holds the rows of each."""
    types: dict[str, pyarrow.DataType] = defaultdict(pyarrow.null)
    for schema in schemas:
        for field in schema:
            both = [pyarrow.schema([field.with_type(types[field.name])]), pyarrow.schema([field])]
            try:
                types[field.name] = pyarrow.unify_schemas(both, promote_options="permissive").types[0]
            except pyarrow.ArrowException:
                types[field.name] = TEXT
    return pyarrow.schema(types.items())


def storable(schema: pyarrow.Schema) -> pyarrow.Schema:
    """Parquet has no type for an object that never has a field."""
    return pyarrow.schema(field.with_type(TEXT) if _has_empty_object(field.type) else field for field in schema)


def _schema_of_chunk(rows: list[Row]) -> pyarrow.Schema:
    names = dict.fromkeys(name for row in rows for name in row)
    types = {name: _type_of([row.get(name) for row in rows]) for name in names}
    return pyarrow.schema(types.items())


def _type_of(cells: list) -> pyarrow.DataType:
    try:
        return pyarrow.array(cells).type
    except (pyarrow.ArrowException, OverflowError, UnicodeEncodeError):
        return TEXT


def _has_empty_object(kind: pyarrow.DataType) -> bool:
    inner = [kind.field(index).type for index in range(kind.num_fields)]
    return any(map(_has_empty_object, inner)) if inner else pyarrow.types.is_struct(kind)
