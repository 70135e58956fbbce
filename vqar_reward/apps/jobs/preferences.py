"""A better and a worse caption of each photo, as the rows that TRL's `DPOTrainer` takes."""

from collections.abc import Iterator
from pathlib import Path

import datasets
import pyarrow
import pyarrow.parquet

from vqar_reward.apps.jobs.scoring import Job, Scored
from vqar_reward.errors import InputError
from vqar_reward.files import whole_output
from vqar_reward.runtime import batched

_TURNS = datasets.List({"role": datasets.Value("string"), "content": datasets.Value("string")})
FEATURES = datasets.Features(
    images=datasets.List(datasets.Image()),
    prompt=_TURNS,
    chosen=_TURNS,
    rejected=_TURNS,
    margin=datasets.Value("float32"),
)


def write_preferences(job: Job, prompt: str, margin: float, path: Path) -> tuple[int, int]:
    """Each photo's best and worst caption, if their grades differ by `margin`. Returns the pairs and the photos."""
    ends: dict[int, tuple[tuple[float, int], tuple[float, int]]] = {}  # by photo: (grade, place) of both
    for at, row in enumerate(job):
        if not row.error:
            best, worst = ends.get(row.record.photo_id, [(row.grade, -at)] * 2)
            ends[row.record.photo_id] = max(best, (row.grade, -at)), min(worst, (row.grade, -at))
    wanted = {
        -at for best, worst in ends.values() if best[0] - worst[0] >= max(margin, 1e-6) for _, at in (best, worst)
    }
    if not wanted:
        raise InputError(f"No photo has two captions whose grades differ by {margin}. Add more, or lower --margin.")

    def pairs() -> Iterator[dict]:
        waiting: dict[int, Scored] = {}
        for row in (row for at, row in enumerate(job) if at in wanted):
            if (other := waiting.setdefault(row.record.photo_id, row)) is not row:
                worse, better = sorted([waiting.pop(row.record.photo_id), row], key=lambda one: one.grade)
                texts = {"prompt": prompt, "chosen": better.record.caption, "rejected": worse.record.caption}
                turns = {
                    k: [{"role": "user" if k == "prompt" else "assistant", "content": t}] for k, t in texts.items()
                }
                photo = {"bytes": job.photo(other.record).content(), "path": None}
                yield {"images": [photo], **turns, "margin": better.grade - worse.grade}

    # The schema's metadata tells `datasets` that the bytes are photos.
    with whole_output(path) as draft, pyarrow.parquet.ParquetWriter(draft, FEATURES.arrow_schema) as writer:
        for rows in batched(pairs(), 100):
            writer.write_table(pyarrow.Table.from_pylist(rows, FEATURES.arrow_schema))
    return len(wanted) // 2, len(ends)
