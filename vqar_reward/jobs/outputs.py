"""A finished job's rows, as a table or as a folder of photos with their text files."""

import logging
import shutil
from collections import defaultdict
from collections.abc import Callable, Iterable, Iterator
from functools import lru_cache
from itertools import groupby
from pathlib import Path

import numpy as np
import pyarrow
import pyarrow.parquet
from scipy.special import expit

from vqar_reward.data.folders import TEXT_SUFFIXES
from vqar_reward.data.images import PHOTO_SUFFIXES
from vqar_reward.data.sources import Source
from vqar_reward.data.tables import Row
from vqar_reward.data.writing import write_rows
from vqar_reward.errors import InputError
from vqar_reward.files import claim, new_folder
from vqar_reward.jobs.scoring import Scored

logger = logging.getLogger(__name__)

MARK = ".vqar-reward"  # the subfolder in which a job on shards keeps its results
_TYPES = {"score": pyarrow.float64(), "pruned": pyarrow.string()}


def write_table(
    source: Source,
    rows: Callable[[], Iterable[Scored]],
    path: Path,
    column: str = "score",
    kept: np.ndarray | None = None,
) -> None:
    """The `kept` rows in their order, with `column`, and with `error` if any of them failed."""

    def chosen() -> Iterator[Scored]:
        return (row for at, row in enumerate(rows()) if kept is None or kept[at])

    added = [column, "error"] if any(row.error for row in chosen()) else [column]

    def as_row(scored: Scored) -> Row:
        cells = scored.record.cells
        row = {_free_name(name, cells) if name in added else name: cell for name, cell in cells.items()}
        value = (
            None if scored.error else scored.pruned if column == "pruned" else float(expit(np.float32(scored.logit)))
        )
        return row | dict(zip(added, (value, scored.error), strict=False))

    if (first := next(iter(rows()), None)) is None:
        return write_rows(path, list, {column: None})
    for name in set(added).intersection(first.record.cells):
        logger.warning("The input's `%s` column is kept as `%s`.", name, _free_name(name, first.record.cells))
    # Text needs no declared type, and a list of captions has become text.
    untyped = {*added, *(name for name, cell in first.record.cells.items() if isinstance(cell, str))}
    types = [field for field in _source_types(source) if field.name not in untyped]
    write_rows(path, lambda: map(as_row, chosen()), as_row(first), [*types, pyarrow.field(column, _TYPES[column])])


def claim_folder(folder: Path, inputs: list[Path], resumes: bool) -> None:
    """It must be new or empty, unless the job `resumes` in a folder that it marked."""
    for source in inputs:
        if folder.resolve().is_relative_to(source.resolve()):
            raise InputError(f"{folder} would be read as part of the input. Write it outside {source}.")
    is_free = not folder.exists() or (folder.is_dir() and not any(folder.iterdir()))
    claim([folder], inputs, lambda _: True)
    if not (is_free or (resumes and (folder / MARK).is_dir())):
        raise InputError(f"{folder} is not empty. Choose a new --output folder.")


def write_folder(source: Source, captions: Iterable[tuple[Scored, str | None]], folder: Path) -> None:
    """Copy each photo that keeps a caption, with the files that share its name. Only a changed text is written anew."""
    root, listing = Path(source.name), lru_cache(1)(_by_stem)
    with new_folder(folder) as draft:
        for photo, group in groupby(captions, lambda item: item[0].record.image):
            rows, texts = zip(*group, strict=True)
            if not any(texts):
                continue
            target, beside = draft / photo.relative_to(root), listing(photo.parent)
            target.parent.mkdir(parents=True, exist_ok=True)
            for path in (photo, *beside[photo.stem], *beside[photo.name]):
                shutil.copy2(path, target.with_name(path.name))
            if list(texts) != [row.record.caption for row in rows]:
                text = next(path for path in map(target.with_suffix, TEXT_SUFFIXES) if path.exists())
                text.write_text("".join(f"{line}\n" for line in texts if line), encoding=source.encoding or "utf-8")


def _by_stem(folder: Path) -> dict[str, list[Path]]:
    """The files that are not photos."""
    found = defaultdict(list)
    for path in folder.iterdir():
        if path.is_file() and path.suffix.lower() not in PHOTO_SUFFIXES:
            found[path.stem].append(path)
    return found


def _free_name(name: str, row: Row) -> str:
    return _free_name(f"previous_{name}", row) if name in row else name


def _source_types(source: Source) -> list[pyarrow.Field]:
    path = Path(source.name)
    if source.is_dataset:
        return list(source.dataset().data.schema)
    return list(pyarrow.parquet.read_schema(path)) if path.suffix.lower() == ".parquet" else []
