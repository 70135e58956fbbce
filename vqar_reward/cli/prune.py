"""`vqar-reward prune`"""

import sys
from functools import partial
from pathlib import Path
from typing import Annotated

from typer import Option

from vqar_reward.cli import rows


@rows.with_reading
def prune(
    pairs: rows.Pairs,
    *,
    output: rows.Dataset,
    threshold: Annotated[float, Option(min=0, max=1, help="Drop the claims that score below this.")] = 0.5,
    reading: rows.Reading,
) -> None:
    """Drop each caption's unsupported claims, and leave the rest word for word. It uses the strict reward."""
    from vqar_reward.jobs.outputs import write_folder, write_table
    from vqar_reward.jobs.scoring import Task

    reading.model, task = reading.model or "strict", partial(Task.pruning, threshold=threshold)

    if shards := rows.shard_job(pairs, output, ".tar", reading):
        reward, processes = rows.start(reading)
        return rows.say_written(shards.prune(task(reward), processes), output, processes)

    rows.check_outputs(pairs, output, column="pruned")
    with rows.scored({pairs: rows.journal_of(output)}, reading, task) as ((job,), _):
        changes = [row.pruned != row.record.caption and not row.error for row in job.reported()]
        if rows.is_folder(output):
            write_folder(job.source, ((row, row.pruned) for row in job), Path(output))
        else:
            write_table(job.source, job.__iter__, Path(output), "pruned")
    print(f"Pruned {sum(changes):,} of {len(changes):,} captions, and wrote {output}", file=sys.stderr)
