"""A finished job's rows, as a table or as a folder of photos with their text files."""

import logging
import shutil
from collections.abc import Callable, Iterable, Iterator, Sequence
from itertools import groupby
from pathlib import Path

import numpy as np
import pyarrow
import pyarrow.parquet

from vqar_reward.apps.jobs.scoring import Scored
from vqar_reward.data.folders import families_in, text_beside, text_file
from vqar_reward.data.shards import Copy
from vqar_reward.data.sources import Source
from vqar_reward.data.tables import Row
from vqar_reward.data.writing import write_rows
from vqar_reward.errors import InputError
from vqar_reward.files import new_folder, reserve, whole_output

logger = logging.getLogger(__name__)

MARK = ".vqar-reward"  # the subfolder in which a job on shards keeps its journal
TYPES = {
    **dict.fromkeys(("grade", "score"), pyarrow.float64()),
    **dict.fromkeys(("pruned", "route", "review_reason", "review_photo", "error"), pyarrow.string()),
}


def write_table(
    source: Source,
    rows: Callable[[], Iterable[Scored]],
    path: Path,
    columns: Sequence[str] = ("score",),
    kept: np.ndarray | None = None,
    more_cells: Callable[[Scored], Row] = lambda _: {},
) -> None:
    """The `kept` rows in their order, with `columns`, and with `error` if any of them failed.

    `more_cells` gives those of the columns that a row's result does not hold.
    """

    def chosen() -> Iterator[Scored]:
        return (row for index, row in enumerate(rows()) if kept is None or kept[index])

    added = [*columns, "error"] if any(row.error for row in chosen()) else list(columns)
    first = next(iter(rows()))
    for name in set(added).intersection(first.record.cells):
        logger.warning("The input's `%s` column is kept as `%s`.", name, _free_name(name, first.record.cells))
    # Text needs no declared type, and a list of captions has become text.
    text_columns = [name for name, cell in first.record.cells.items() if isinstance(cell, str)]
    untyped = {*added, *text_columns}
    types = [field for field in _source_types(source) if field.name not in untyped]
    types += [pyarrow.field(name, TYPES[name]) for name in added]

    def written(row: Scored) -> Row:
        return as_row(row, added, **more_cells(row))

    with whole_output(path) as draft:
        write_rows(draft, lambda: map(written, chosen()), written(first), types, last=added)


def as_row(scored: Scored, added: Sequence[str], **more: str | None) -> Row:
    """Its cells, and then the `added` ones of `grade`, `score`, `pruned`, `error` and `more`."""
    cells = scored.record.cells
    results = {"grade": scored.result.grade, "score": scored.score, "pruned": scored.pruned, "error": scored.error}
    added_cells = results | more
    row = {_free_name(name, cells) if name in added else name: cell for name, cell in cells.items()}
    return row | {name: added_cells[name] for name in added}


def pruned_copy(row: Scored) -> Copy:
    """A caption that loses nothing keeps its bytes, and one that loses everything is dropped."""
    return Copy(bool(row.pruned), row.pruned if row.is_pruned else None)


def reserve_folder(folder: Path, inputs: list[Path], resumes: bool) -> None:
    """It must be new or empty, unless the job `resumes` in a folder that it marked."""
    for source in inputs:
        if folder.resolve().is_relative_to(source.resolve()):
            raise InputError(f"{folder} would be read as part of the input. Write it outside {source}.")
    is_free = not folder.exists() or (folder.is_dir() and not any(folder.iterdir()))
    reserve([folder], inputs, lambda _: True)
    can_resume = resumes and (folder / MARK).is_dir()
    if not (is_free or can_resume):
        raise InputError(f"{folder} is not empty. Choose a new --output folder.")


def write_folder(source: Source, copies: Iterable[tuple[Scored, Copy]], folder: Path) -> None:
    """Copy each photo that keeps a row, with its side files. Only a text that changes is written anew."""
    root = Path(source.name)
    families, strays = families_in(root)
    if strays:
        source.notify(f"Files such as {root / strays[0]} belong to no photo, and are not copied: {len(strays):,}.")
    with new_folder(folder) as draft:
        for image, group in groupby(copies, lambda item: item[0].record.image):
            rows = list(group)
            photo = image.relative_to(root)
            kept_captions = [copy.caption or row.record.cells["caption"] for row, copy in rows if copy.is_kept]
            if not kept_captions:
                continue
            (draft / photo).parent.mkdir(parents=True, exist_ok=True)
            for name in (photo.name, *families[photo]):
                path = photo.with_name(name)
                # A dead link cannot be followed, so it is copied as a link.
                shutil.copy2(root / path, draft / path, follow_symlinks=(root / path).exists())
            if not any(kept_captions):
                continue
            is_changed = " ".join(kept_captions).split() != text_beside(image, source.encoding).split()
            if is_changed and (caption_file := text_file(draft / photo)):
                caption_file.unlink()  # The copy of a read-only file is read-only too.
                text = "".join(f"{caption}\n" for caption in kept_captions)
                caption_file.write_text(text, encoding=source.encoding or "utf-8")


def _free_name(name: str, row: Row) -> str:
    return _free_name(f"previous_{name}", row) if name in row else name


def _source_types(source: Source) -> list[pyarrow.Field]:
    path = Path(source.name)
    if source.is_dataset:
        return list(source.dataset().data.schema)
    return list(pyarrow.parquet.read_schema(path)) if path.suffix.lower() == ".parquet" else []
