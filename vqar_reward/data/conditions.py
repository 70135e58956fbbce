"""Choosing rows by what a column holds."""

import re
import unicodedata
from collections.abc import Callable, Iterable, Iterator
from pathlib import Path
from typing import NamedTuple

from vqar_reward.data.cells import as_text, cell_at, has_cell, paths_in
from vqar_reward.data.tables import Row
from vqar_reward.errors import InputError

_SHOWN_VALUES = 10  # in a message: enough to show how the column is spelt


class Condition(NamedTuple):
    """That a column holds one of `values`, whatever their case, or that it holds none of them."""

    column: str
    values: tuple[str, ...]
    holds: bool = True

    @classmethod
    def parse(cls, text: str) -> "Condition":
        if not (parts := re.fullmatch(r"(.+?)(!?=)=?(.*)", text)):
            raise InputError(f"--where is '{text}'. Write it as COLUMN=VALUE or COLUMN!=VALUE.")
        column, sign, value = map(str.strip, parts.groups())
        return cls(column, (value,), sign == "=")

    def __str__(self) -> str:
        return f"`{self.column}` is {'' if self.holds else 'not '}{' or '.join(map(repr, self.values))}"

    def rows(
        self, name: str | Path, rows: Iterable[tuple[int, Row]], notify: Callable[[str], None]
    ) -> Iterator[tuple[int, Row]]:
        """Those that meet it. A misspelt column or value shows once all have been read."""
        wanted = set(map(_plain, self.values))
        seen: set[str] = set()
        kept = 0
        total = 0
        has_column = False
        for number, row in rows:
            value = as_text(cell_at(row, self.column))
            total += 1
            has_column = has_column or has_cell(row, self.column)
            if len(seen) < _SHOWN_VALUES:
                seen.add(value[:40])
            if (_plain(value) in wanted) == self.holds:
                kept += 1
                yield number, row
        if total and not has_column:
            raise InputError(f"{name} has no '{self.column}' column; its columns are {paths_in(row)}. Check --where.")
        if total and not kept:
            raise InputError(f"{name} has no row whose {self}. The column holds {sorted(seen)}.")
        if kept < total:
            notify(f"Read the {kept:,} of {total:,} rows of {name} whose {self}.")
        elif not self.holds:
            notify(f"No row of {name} is left out: in all of them {self}. The column holds {sorted(seen)}.")


def _plain(value: str) -> str:
    """Without what typing adds: case, wide letters, a full stop, or the `.0` of a whole number."""
    return re.sub(r"(?<=\d)\.0$|\.$", "", unicodedata.normalize("NFKC", value).casefold())
