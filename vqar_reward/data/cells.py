"""A row's cells by name, however deep they lie: `answer.choices.0.text`."""

import ast
import json
import math
import re
from collections.abc import Iterator
from contextlib import suppress
from itertools import islice
from typing import Any

from vqar_reward.data.tables import find_column

_SHOWN_PATHS = 20  # in a message, which a wide table would otherwise flood
_QUOTED = r"""'(?:[^'\\\n]|\\['"\\nrtxuU])*'|"(?:[^"\\\n]|\\['"\\nrtxuU])*\""""
_PRINTED_LIST = re.compile(rf"\[\s*(?:(?:{_QUOTED})[\s,]*)+\]")


def places(value: Any, path: str, into_text: bool = True) -> Iterator[tuple[Any, str | int]]:
    """Each object or list that `path` leads to, with the key of the cell in it.

    A number picks a list's item, and any other step goes through all of them. A name may hold dots itself. With
    `into_text`, a path goes on into JSON that is kept as text, as it is in CSV.
    """
    value = _parsed(value) if into_text else value
    steps = path.split(".")
    if _takes_every_item(value, steps):
        for item in value:
            yield from places(item, path, into_text)
    elif first := _first_step(value, steps):
        key, rest = first
        if rest:
            yield from places(value[key], ".".join(rest), into_text)
        else:
            yield value, key


def _parsed(value: Any) -> Any:
    """The list or object that a text holds as JSON. Anything else stays as it is."""
    if isinstance(value, str) and value.lstrip().startswith(("[", "{")):
        with suppress(ValueError):
            return json.loads(value)
    return value


def _takes_every_item(value: Any, steps: list[str]) -> bool:
    return isinstance(value, list) and not re.fullmatch(r"-?\d+", steps[0])


def _first_step(value: Any, steps: list[str]) -> tuple[str | int, list[str]] | None:
    """The key in `value` that the path starts with, and the steps that are left. The longest name wins."""
    if isinstance(value, list):
        index = int(steps[0])
        return (index, steps[1:]) if -len(value) <= index < len(value) else None
    if not isinstance(value, dict):
        return None
    for end in range(len(steps), 0, -1):
        name = ".".join(steps[:end])
        key = name if name in value else find_column(value, name)
        if key is not None:
            return key, steps[end:]
    return None


def has_cell(row: Any, path: str) -> bool:
    return any(places(row, path))


def cell_at(row: dict[str, Any], path: str) -> Any:
    """None where there is no such cell, and a list where `path` leads to several."""
    if path in row:
        return row[path]
    cells = [holder[key] for holder, key in places(row, path)]
    return cells[0] if len(cells) == 1 else cells or None


def cells_by_item(row: dict[str, Any], path: str) -> list[list[Any]]:
    """For each item of the first list that `path` goes through or ends at, the plain cells that it leads to there.

    An item that lacks them keeps its place, so two paths through one list stay in step. No list counts as one item.
    """
    value: Any = row
    steps = path.split(".")
    while steps:
        if _takes_every_item(value, steps):
            return [_plain_cells_at(item, ".".join(steps)) for item in value]
        if not (first := _first_step(value, steps)):
            return [[]]
        key, steps = first
        value = unpacked(_parsed(value[key]))
    items = value if isinstance(value, list) else [value]
    return [_plain(item) for item in items]


def _plain_cells_at(item: Any, path: str) -> list[Any]:
    return _plain([holder[key] for holder, key in places(item, path)])


def _plain(cell: Any) -> list[Any]:
    return [inner for item in cell for inner in _plain(item)] if isinstance(cell, list) else [cell]


def paths_in(value: Any, start: str = "") -> list[str]:
    """For messages: the first of the names that reach a plain cell."""
    return [path[:80] for path in islice(_paths(value, start), _SHOWN_PATHS)]


def _paths(value: Any, path: str) -> Iterator[str]:
    if isinstance(value, list) and value and isinstance(value[0], dict):
        value = {"0": value[0]}
    if not (isinstance(value, dict) and value):
        yield path
        return
    for name, cell in value.items():
        yield from _paths(cell, f"{path}.{name}" if path else name)


def as_text(cell: Any) -> str:
    """Empty for a missing cell, which pandas writes as NaN."""
    return "" if cell is None or (isinstance(cell, float) and math.isnan(cell)) else str(cell).strip()


def unpacked(cell: Any) -> Any:
    """A list of texts that was printed into one cell, by JSON, Python or NumPy, is a list again."""
    if not (isinstance(cell, str) and cell.startswith("[")):
        return cell
    with suppress(ValueError):
        if (items := json.loads(cell)) and all(isinstance(item, str) for item in items):
            return items
    with suppress(ValueError, SyntaxError):
        if _PRINTED_LIST.fullmatch(cell):  # NumPy leaves out the commas, and Python would join its items.
            return [ast.literal_eval(item) for item in re.findall(_QUOTED, cell)]
    return cell
