"""A finished job's table and gallery."""

import logging
from collections.abc import Iterator
from itertools import compress
from pathlib import Path

import numpy as np
import pyarrow
import pyarrow.parquet
from scipy.special import expit

from vqar_reward.data.tables import Row
from vqar_reward.data.writing import write_rows
from vqar_reward.jobs.scoring import Job, Scored
from vqar_reward.scorers.base import Scorer

logger = logging.getLogger(__name__)

_GALLERY_PAIRS = 12


def write_table(job: Job, logits: np.ndarray, kept: np.ndarray, path: Path) -> None:
    """The kept rows in their order, with `score`, and with `error` if any of them failed."""
    added = ["score", "error"] if np.isnan(logits[kept]).any() else ["score"]

    def as_row(scored: Scored) -> Row:
        cells = scored.record.cells
        row = {_free_name(name, cells) if name in added else name: cell for name, cell in cells.items()}
        values = {"score": None if scored.error else float(expit(np.float32(scored.logit))), "error": scored.error}
        return row | {name: values[name] for name in added}

    def rows() -> Iterator[Row]:
        return map(as_row, compress(job, kept))

    first = next(iter(job))
    for name in set(added).intersection(first.record.cells):
        logger.warning("The input's `%s` column is kept as `%s`.", name, _free_name(name, first.record.cells))
    # Text needs no declared type, and a list of captions has become text.
    untyped = {*added, *(name for name, cell in first.record.cells.items() if isinstance(cell, str))}
    types = [field for field in _source_types(job) if field.name not in untyped]
    write_rows(path, rows, as_row(first), [*types, pyarrow.field("score", pyarrow.float64())])


def write_gallery(job: Job, logits: np.ndarray, reward: Scorer, path: Path) -> None:
    from vqar_reward.report.document import Card, Report, marked  # Only a report needs matplotlib.

    order = np.argsort(-logits, kind="stable")[: np.isfinite(logits).sum()].tolist()
    count = min(_GALLERY_PAIRS, (len(order) + 1) // 2)
    ends = {"Best pairs": order[:count], "Worst pairs": order[count:][::-1][:count]}
    records = {at: row.record for at, row in enumerate(job) if any(at in rows for rows in ends.values())}

    def card(at: int) -> Card:
        photo, caption = job.photo(records[at]), records[at].caption
        words = reward.ability("explain")(photo, caption)["words"] if reward.can("explain") else []
        doubted = {word["word"] for word in words if not word["supported"]}
        where = records[at].where.rpartition(", ")[2]
        return Card(photo, [(f"Score {expit(logits[at]):.3f}, {where}", marked(caption, doubted))])

    report = Report("Caption scores")
    report.paragraph(
        f"{len(order):,} pairs from {job.source.name}, with a mean score of {np.nanmean(expit(logits)):.3f}. "
        f"Reward: {reward.description}. Marked words are those that the photo does not seem to support."
    )
    for title, rows in ends.items():
        if rows:
            report.heading(title)
            report.gallery(map(card, rows))
    report.write(path)


def _free_name(name: str, row: Row) -> str:
    return _free_name(f"previous_{name}", row) if name in row else name


def _source_types(job: Job) -> list[pyarrow.Field]:
    path = Path(job.source.name)
    if job.source.is_dataset:
        return list(job.source.dataset().data.schema)
    return list(pyarrow.parquet.read_schema(path)) if path.suffix.lower() == ".parquet" else []
