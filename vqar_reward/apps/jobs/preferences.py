"""A better and a worse caption of each photo, as the rows that TRL's `DPOTrainer` takes."""

from collections.abc import Iterator
from pathlib import Path
from typing import NamedTuple

import datasets
import pyarrow
import pyarrow.parquet

from vqar_reward.apps.jobs.scoring import Job, Scored
from vqar_reward.errors import InputError
from vqar_reward.files import whole_output
from vqar_reward.runtime import batched

_SMALLEST_MARGIN = 1e-6  # Even with no margin, two captions that tie are no pair.
_ROWS_AT_ONCE = 100  # Each holds a photo, so this bounds the memory.
_MESSAGES = datasets.List({"role": datasets.Value("string"), "content": datasets.Value("string")})
FEATURES = datasets.Features(
    images=datasets.List(datasets.Image()),
    prompt=_MESSAGES,
    chosen=_MESSAGES,
    rejected=_MESSAGES,
    margin=datasets.Value("float32"),
)


class _Ranked(NamedTuple):
    grade: float
    position: int  # among the job's rows


def write_preferences(job: Job, prompt: str, margin: float, path: Path) -> tuple[int, int]:
    """Each photo's best and worst caption, if their grades differ by `margin`. Returns the pairs and the photos."""
    extremes = _best_and_worst(job)
    wanted: set[int] = set()
    for best, worst in extremes.values():
        if best.grade - worst.grade >= max(margin, _SMALLEST_MARGIN):
            wanted |= {best.position, worst.position}
    if not wanted:
        raise InputError(f"No photo has two captions whose grades differ by {margin}. Add more, or lower --margin.")

    def pairs() -> Iterator[dict]:
        waiting: dict[int, Scored] = {}  # by photo, the first of its two rows
        for position, row in enumerate(job):
            if position not in wanted:
                continue
            if row.record.photo_id not in waiting:
                waiting[row.record.photo_id] = row
                continue
            first = waiting.pop(row.record.photo_id)
            worse, better = sorted([first, row], key=lambda scored: scored.grade)
            yield {
                "images": [{"bytes": job.photo(first.record).content(), "path": None}],
                "prompt": [{"role": "user", "content": prompt}],
                "chosen": [{"role": "assistant", "content": better.record.caption}],
                "rejected": [{"role": "assistant", "content": worse.record.caption}],
                "margin": better.grade - worse.grade,
            }

    # The schema's metadata tells `datasets` that the bytes are photos.
    with whole_output(path) as draft, pyarrow.parquet.ParquetWriter(draft, FEATURES.arrow_schema) as writer:
        for rows in batched(pairs(), _ROWS_AT_ONCE):
            writer.write_table(pyarrow.Table.from_pylist(rows, FEATURES.arrow_schema))
    return len(wanted) // 2, len(extremes)


def _best_and_worst(job: Job) -> dict[int, tuple[_Ranked, _Ranked]]:
    """By photo. Among equal grades, the earliest row is the best and the latest is the worst."""
    extremes: dict[int, tuple[_Ranked, _Ranked]] = {}
    for position, row in enumerate(job):
        if row.error:
            continue
        ranked = _Ranked(row.grade, position)
        best, worst = extremes.get(row.record.photo_id, (ranked, ranked))
        if ranked.grade > best.grade:
            best = ranked
        if ranked.grade <= worst.grade:
            worst = ranked
        extremes[row.record.photo_id] = best, worst
    return extremes
